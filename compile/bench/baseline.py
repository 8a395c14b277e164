"""transformers as its users run it: its own processor and model, one request at a time, or one batch to embed."""

import functools
import inspect
import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer

from compile.assemble import read_built_settings
from compile.bench.embedding import Batch
from compile.bench.engines import BASELINE_NEW_TOKENS, Scored, Workload, measure_here
from compile.bench.flops import count_weights
from compile.bench.requests import Chat, Stream
from compile.config.hardware import check_disk, confine_torch
from compile.weights import random
from compile.weights.description import read_config
from compile.weights.source import fetch_description, fetch_weights
from runtime.errors import StillframeError
from runtime.frontend.embeddings import DEFAULT_INSTRUCTION
from runtime.media import processor_of
from runtime.package.folder import Package

# The manifest's names for weights that the build itself quantized.
_QUANTIZED_IN_BUILD = ("Int8", "Int4")


def find_checkpoint(package: Package, spare: Path) -> Path:
    """The checkpoint that the package was built from. Random weights are seeded, so they are rewritten to `spare`."""
    if formats := [title for title in package.manifest.quantized if title not in _QUANTIZED_IN_BUILD]:
        raise StillframeError(
            f"transformers needs other libraries to run {' and '.join(formats)} weights. "
            "To compare with it, measure a package of the 16-bit original."
        )
    model = read_built_settings(package)["model"]
    if base := model.get("base"):
        raise StillframeError(
            f"transformers would run the adapter unmerged, which is slower. To compare with it, measure {base} alone."
        )
    size = 2 * count_weights(package)
    if not package.manifest.model.random_weights:
        return fetch_weights(model["source"], size).absolute()
    check_disk(spare.parent, size)
    random.write_description(model["geometry"] or read_config(fetch_description(model["source"])), spare)
    random.write_weights(spare)
    return spare


def measure(workload: Workload, checkpoint: Path, compiled: bool, started: float) -> Any:
    manifest = workload.package.manifest
    measured = measure_here(workload, functools.partial(Baseline, workload.package, checkpoint, compiled), started)
    if formats := " and ".join(manifest.quantized):
        measured.notes.append(f"transformers ran the original weights in {manifest.dtype}, not {formats} ones.")
    return measured


class Baseline:
    kind = "transformers"

    def __init__(self, package: Package, checkpoint: Path, compiled: bool) -> None:
        manifest, processor = package.manifest, processor_of(package.manifest.model)
        self._device, self._dtype, self._compiled = manifest.device, getattr(torch, manifest.dtype), compiled
        confine_torch(self._device)
        loaders: tuple[Any, Any] = AutoProcessor, AutoModelForImageTextToText
        if not processor.placeholders:
            loaders = AutoTokenizer, AutoModelForCausalLM
        self._size = processor.transformers_size
        self._processor = loaders[0].from_pretrained(checkpoint, trust_remote_code=False)
        self._model = loaders[1].from_pretrained(
            checkpoint, dtype=self._dtype, device_map=self._device, trust_remote_code=False
        )
        self._static: dict[str, Any] = {}
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # Within transformers 5.
        self._cache_key = "cache" if renamed else "past_key_values"
        if manifest.generates:
            self._model.generation_config = _generation_config(manifest.model.sampling)
        elif compiled:
            for module in self._model.modules():
                if isinstance(module, GradientCheckpointingLayer):  # The base class of both towers' blocks.
                    module.compile(dynamic=False)

    def prepare(self, chat: Chat, image: Image.Image | None) -> dict[str, torch.Tensor]:
        """The model's inputs, on its device."""
        messages = chat.messages({"type": "image"})
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media = {"images": [image], "size": self._size} if image else {"return_token_type_ids": False}
        inputs = self._processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        return {key: x.to(self._device, self._dtype if x.is_floating_point() else None) for key, x in inputs.items()}

    @torch.no_grad()
    def next_token(self, inputs: dict[str, torch.Tensor]) -> int:
        self._model.model.rope_deltas = None  # Qwen3-VL keeps the last call's, for generation.
        return int(self._model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1].argmax())

    def score(self, chat: Chat) -> Scored:
        start = time.perf_counter()
        image = decode(chat)
        decoded = time.perf_counter()
        inputs = self.prepare(chat, image)
        if self._device == "cuda":
            torch.cuda.synchronize()
        prepared = time.perf_counter()
        self.next_token(inputs)
        stages = {"decode": decoded - start, "prepare": prepared - decoded, "device": time.perf_counter() - prepared}
        return Scored(stages, inputs["input_ids"].shape[1], 0)

    @torch.no_grad()
    def embeddings(self, batch: Batch) -> tuple[torch.Tensor, int]:
        """One batch through the model without its head, and its tokens. No input is padded, as all have one length."""
        texts, options = list(batch.texts), {"return_token_type_ids": False}
        if self._size:
            system = {"role": "system", "content": [{"type": "text", "text": DEFAULT_INSTRUCTION}]}
            parts = [{"type": "text", "text": text} for text in texts] + [{"type": "image"}] * len(batch.frames)
            turns = [[system, {"role": "user", "content": [part]}] for part in parts]
            texts = self._processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        media = (
            {"images": [[decode(Chat(f, ""))] for f in batch.frames], "size": self._size} if batch.frames else options
        )
        inputs = self._processor(text=texts, return_tensors="pt", **media)
        moved = {key: x.to(self._device, self._dtype if x.is_floating_point() else None) for key, x in inputs.items()}
        self._model.model.rope_deltas = None
        hidden = self._model.model(**moved, use_cache=False).last_hidden_state[:, -1]
        return torch.nn.functional.normalize(hidden.float(), dim=1).cpu(), inputs["input_ids"].numel()

    def embed(self, batch: Batch) -> int:
        return self.embeddings(batch)[1]

    def generate(self, chats: Sequence[Chat], tokens: int) -> list[Stream]:
        (chat,), streamer, start = chats, _Streamer(), time.perf_counter()
        inputs = self.prepare(chat, decode(chat))
        length = inputs["input_ids"].shape[1]
        if self._compiled:
            self._reset_static_cache(length + BASELINE_NEW_TOKENS)
        self._model.generate(**inputs, max_new_tokens=tokens, streamer=streamer, **self._static)
        return [Stream(start, streamer.times[1:], length)]

    def _reset_static_cache(self, length: int) -> None:
        """All replies share one cache: another would be at new addresses, and need a new CUDA graph."""
        if not self._static:
            library: Any = transformers
            config = library.CompileConfig()
            config._compile_all_devices = True  # It would leave a model on a CPU uncompiled.
            cache = library.StaticCache(config=self._model.config, max_cache_len=length)
            self._static = {self._cache_key: cache, "compile_config": config}
        self._static[self._cache_key].reset()


def decode(chat: Chat) -> Image.Image | None:
    return Image.open(io.BytesIO(chat.frame.jpeg())).convert("RGB") if chat.frame else None


def _generation_config(sampling: dict[str, float]) -> Any:
    """The package's sampling defaults. With no end token, replies run to their limit."""
    if not sampling.get("temperature"):
        return transformers.GenerationConfig(repetition_penalty=sampling.get("repetition_penalty", 1.0))
    top_k = max(0, int(sampling.get("top_k", 0)))  # transformers' own default is 50.
    return transformers.GenerationConfig(**sampling | {"do_sample": True, "top_k": top_k})


class _Streamer:
    """`generate` gives it the prompt, and then each token once that has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        return
