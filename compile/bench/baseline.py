"""transformers as its users run it: its own processor and model, one request at a time."""

import io
import os
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer

from compile.assemble import read_built_settings
from compile.bench.flops import count_weights
from compile.bench.load import repeat, warm_up
from compile.bench.meters import Meter, gpu_gauge
from compile.bench.requests import user_turn
from compile.bench.results import Measured
from compile.bench.trial import Trial
from compile.checkpoints import random
from compile.checkpoints.description import read_config
from compile.checkpoints.source import fetch_description, fetch_weights
from compile.hardware import check_disk
from runtime.errors import StillframeError
from runtime.inputs.layouts.smolvlm import SmolVLMLayout
from runtime.inputs.layouts.text import TextLayout
from runtime.package.folder import Package

# What a manifest calls the weights that `quantize` made.
_ROUNDED = ("Int8", "Int4")


def find_checkpoint(package: Package, spare: Path) -> Path:
    """The one that the package was built from. Random weights are seeded, and are written again, to `spare`."""
    if published := [title for title in package.manifest.packed if title not in _ROUNDED]:
        raise StillframeError(
            f"transformers needs other libraries to run {' and '.join(published)} weights. "
            "To compare with it, measure a package of the 16-bit original."
        )
    model = read_built_settings(package)["model"]
    size = 2 * count_weights(package)
    if not package.manifest.model.random_weights:
        return fetch_weights(model["source"], size).absolute()
    check_disk(spare.parent, size)
    random.write_description(model["geometry"] or read_config(fetch_description(model["source"])), spare)
    random.write_weights(spare)
    return spare


def baseline_notes(package: Package) -> list[str]:
    packed = " and ".join(package.manifest.packed)
    return [f"transformers ran the original weights in {package.manifest.dtype}, not {packed} ones."] if packed else []


def open_frame(frame: bytes) -> Image.Image:
    return Image.open(io.BytesIO(frame)).convert("RGB")


class Baseline:
    def __init__(self, package: Package, checkpoint: Path, compiled: bool) -> None:
        manifest, layout = package.manifest, package.manifest.model.layout
        self._device, self._dtype = manifest.device, getattr(torch, manifest.dtype)
        loaders: tuple[Any, Any] = AutoProcessor, AutoModelForImageTextToText
        if isinstance(layout, TextLayout):
            loaders = AutoTokenizer, AutoModelForCausalLM
        elif isinstance(layout, SmolVLMLayout):
            self._size = {"longest_edge": layout.tiles * layout.tile}
        else:
            self._size = {"shortest_edge": layout.min_pixels, "longest_edge": layout.max_pixels}
        self._processor = loaders[0].from_pretrained(checkpoint, trust_remote_code=False)
        self.model = loaders[1].from_pretrained(
            checkpoint, dtype=self._dtype, device_map=self._device, trust_remote_code=False
        )
        if compiled:
            for module in self.model.modules():
                if isinstance(module, GradientCheckpointingLayer):  # The base of both towers' blocks.
                    module.compile(dynamic=False)

    def prepare(self, messages: list[dict[str, Any]], image: Image.Image | None) -> dict[str, torch.Tensor]:
        """The model's inputs, on its device."""
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media = {"images": [image], "size": self._size} if image else {"return_token_type_ids": False}
        inputs = self._processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        return {key: x.to(self._device, self._dtype if x.is_floating_point() else None) for key, x in inputs.items()}

    @torch.no_grad()
    def answer(self, frame: bytes, question: str) -> tuple[int, int, dict[str, float]]:
        """The next token, the prompt's length, and the seconds of each stage."""
        start = time.perf_counter()
        image = open_frame(frame)
        decoded = time.perf_counter()
        moved = self.prepare(user_turn({"type": "image"}, question), image)
        if self._device == "cuda":
            torch.cuda.synchronize()
        prepared = time.perf_counter()
        self.model.model.rope_deltas = None  # Qwen3-VL keeps the last call's, for generation.
        token = int(self.model(**moved, use_cache=False, logits_to_keep=1).logits[0, -1].argmax())
        stages = {"decode": decoded - start, "prepare": prepared - decoded, "device": time.perf_counter() - prepared}
        return token, moved["input_ids"].shape[1], stages


def measure(trial: Trial, checkpoint: Path, compiled: bool, started: float) -> Measured:
    """`started` is `time.monotonic()` just before this process was."""
    requests = trial.requests
    with gpu_gauge(trial.package.manifest.device) as free, Meter(os.getpid(), free, free()) as meter:
        baseline = Baseline(trial.package, checkpoint, compiled)

        def ask(n: int) -> dict[str, float]:
            _, length, stages = baseline.answer(requests.frame(n), requests.question())
            requests.check(length, 0)
            return stages

        ask(0)
        startup = time.monotonic() - started
        warm_up(ask)
        run = repeat(ask, trial.duration)
        return Measured(startup, run, run, meter.read(), notes=baseline_notes(trial.package))
