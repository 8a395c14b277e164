"""transformers' own `generate`, one reply at a time, with the package's sampling."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from compile.bench.baseline import Baseline, baseline_notes, open_frame
from compile.bench.generation.load import drive
from compile.bench.generation.requests import Chat
from compile.bench.generation.results import Measured
from compile.bench.generation.trial import Trial
from compile.bench.meters import Meter, gpu_gauge
from compile.bench.streams import Stream

# Its pace hardly changes along a reply, and on a GPU a whole one would take longer than all of Stillframe's.
_MOST_TOKENS = 32


class _Streamer:
    """`generate` gives it the prompt, and then each token once that has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        return


class Generating:
    def __init__(self, trial: Trial, checkpoint: Path, compiled: bool) -> None:
        library: Any = transformers
        self._baseline = Baseline(trial.package, checkpoint, compiled=False)
        model, sampling = self._baseline.model, dict(trial.package.manifest.model.sampling)
        if sampling.get("temperature"):
            sampling |= {"do_sample": True, "top_k": max(0, int(sampling.get("top_k", 0)))}  # Its own default is 50.
        else:
            sampling = {"repetition_penalty": sampling.get("repetition_penalty", 1.0)}
        model.generation_config = library.GenerationConfig(**sampling)  # With no end token, replies run to the limit.
        self._options: dict[str, Any] = {}
        if compiled:
            settings = library.CompileConfig()
            settings._compile_all_devices = True  # It would leave a CPU's model as it is.
            # One cache for all replies: another would be at new addresses, and need a new CUDA graph.
            cache = library.StaticCache(config=model.config, max_cache_len=trial.reference.tokens + trial.new_tokens)
            self._options = {"past_key_values": cache, "compile_config": settings}

    def __call__(self, chats: Sequence[Chat], tokens: int) -> list[Stream]:
        (chat,), streamer, start = chats, _Streamer(), time.perf_counter()
        image = open_frame(chat.frame) if chat.frame else None
        inputs = self._baseline.prepare(chat.messages(lambda _: {"type": "image"}), image)
        if self._options:
            self._options["past_key_values"].reset()
        self._baseline.model.generate(**inputs, max_new_tokens=tokens, streamer=streamer, **self._options)
        return [Stream(start, streamer.times[1:], inputs["input_ids"].shape[1])]


def measure(trial: Trial, checkpoint: Path, compiled: bool, started: float) -> Measured:
    trial = replace(trial, new_tokens=min(trial.new_tokens, _MOST_TOKENS), batches=[1])
    with gpu_gauge(trial.package.manifest.device) as free, Meter(os.getpid(), free, free()) as meter:
        measured = drive(trial, Generating(trial, checkpoint, compiled), meter, started, follows_up=False)
    measured.notes += baseline_notes(trial.package)
    return measured
