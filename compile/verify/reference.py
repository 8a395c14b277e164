"""The reference: transformers' own model, fed our ids and pixels.

accelerate streams its large weights in a layer at a time, so a build never holds a second copy of the model. The
embedding and the head, each as large as six layers, are read in slices.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from compile.config.hardware import enter
from compile.config.plan import Plan, Scheme
from compile.models.families import VisionFamily, build_model
from compile.verify.embeddings import embedding_cases
from compile.verify.key_frames import against_key_frame
from compile.verify.probes import Probe, ask_about, make_probes
from compile.verify.verdict import TOP, Case, Cost, EmbeddingCost, Peak, Position, ReferenceOutputs, distance
from compile.weights.adapter import open_weights
from compile.weights.formats import find_format
from compile.weights.matrices import FP8_DTYPE, QuantizedMatrix, Stacked, fake_quantize_fp8
from compile.weights.quantization import quantized_model
from compile.weights.tensor_parallel import join, shares_by_stem
from compile.weights.tensors import Tensors
from runtime.core.protocol import Job, Prompt, Query, Tile
from runtime.device import operators as cache
from runtime.errors import StillframeError
from runtime.frontend.choices import Scores, decide
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package


class DequantizedWeights:
    """The plain weights that a quantized model's codes stand for, under the checkpoint's own names.

    A quantized checkpoint is read from its own files, so that a fault in the package's layout shows. With `original`,
    the weights that `quantize` rounded are read as they were before.
    """

    def __init__(self, plan: Plan, original: bool = False) -> None:
        self.tensors, self._plan, self._model = open_weights(plan), plan, quantized_model(plan.blueprint)
        self.schemes: dict[str, Scheme] = {}
        self._parts: dict[str, tuple[str, int]] = {}
        for path, schemes in plan.quantization.items():
            stems = self._model.text.sources(path, self._model.TEXT_ROOT)
            for n, (stem, scheme) in enumerate(zip(stems, schemes, strict=True)):
                if scheme and not (original and scheme.source == "rounding"):
                    self.schemes[stem], self._parts[stem] = scheme, (path, n)
        self._converted = [Tensors(plan.package, plan.weight_files(rank)) for rank in range(plan.ranks)]
        whole = build_model(plan.config, plan.processor_config, plan.dtype)
        self._shares = [shares_by_stem(whole, plan.ranks, rank) for rank in range(plan.ranks)]

    def read(self, name: str) -> Tensor:
        stem, device = name.removesuffix(".weight"), self._plan.device
        if not (scheme := self.schemes.get(stem)):
            return self.tensors.read(name).to(device)
        if scheme.source != "rounding":
            weight: Tensor = find_format(scheme.method).dequantize(self.tensors, stem, scheme, device)
            return weight
        return torch.cat(list(self._rounded(stem, scheme)))

    def read_slices(self, name: str) -> Iterator[Tensor]:
        """A matrix's rows in order, a slice at a time, on any device."""
        if not (scheme := self.schemes.get(stem := name.removesuffix(".weight"))):
            return self.tensors.read_slices(name)
        return self._rounded(stem, scheme) if scheme.source == "rounding" else iter([self.read(name)])

    def _rounded(self, stem: str, scheme: Scheme) -> Iterator[Tensor]:
        parts = [self._rounded_share(converted, stem, scheme) for converted in self._converted]
        return join([shares[stem] for shares in self._shares], parts)

    def _rounded_share(self, converted: Tensors, stem: str, scheme: Scheme) -> Iterator[Tensor]:
        (path, n), device = self._parts[stem], self._plan.device
        shaped: Any = self._model.text.get_submodule(path)
        if isinstance(shaped, Stacked):
            path, n, shaped = f"{path}.part.{n}", 0, shaped.part[n]
        assert isinstance(shaped, QuantizedMatrix)
        matrix = type(shaped)(shaped.inputs, shaped.parts, scheme)
        held = {key: converted.raw(f"text.{path}.{key}").to(device) for key in matrix.state_dict()}
        matrix.load_state_dict(held, assign=True)
        first, end = sum(matrix.parts[:n]), sum(matrix.parts[: n + 1])
        for rows in matrix.slices():
            if rows.start < end and rows.stop > first:
                yield matrix.dequantize(rows)[max(0, first - rows.start) : end - rows.start]


class _Weights:
    """One module's weights, read when accelerate asks for them."""

    def __init__(self, dequantized: DequantizedWeights, module: str) -> None:
        self._twin, self._module = dequantized, module

    def __getitem__(self, name: str) -> Tensor:
        return self._twin.read(f"{self._module}.{name}")


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Rounds once, as BF16 hardware does. A CPU without it would emulate BF16 up to a hundred times more slowly."""
    return nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _linear_on_cpu(module: nn.Linear, x: Tensor) -> Tensor:
    return _linear_in_float32(x, module.weight, module.bias)


def _head_in_slices(slices: Callable[[], Iterator[Tensor]], x: Tensor) -> Tensor:
    return torch.cat([_linear_in_float32(x, rows.to(x.device).to(x.dtype)) for rows in slices()], -1)


def _embed_in_slices(slices: Callable[[], Iterator[Tensor]], module: nn.Embedding, ids: Tensor) -> Tensor:
    embedded, first = torch.zeros(*ids.shape, module.embedding_dim, dtype=module.weight.dtype, device=ids.device), 0
    for rows in slices():
        within = (ids >= first) & (ids < first + len(rows))
        embedded[within] = rows[(ids[within] - first).to(rows.device)].to(embedded)
        first += len(rows)
    return embedded


class _Fp8Cache(transformers.DynamicCache):
    """Rounds keys and values as an FP8 KV cache does, and stores nothing."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        entries = torch.stack([keys[0], values[0]]).permute(2, 0, 1, 3)
        rounded = cache.decode(cache.encode(entries, torch.uint8), keys.dtype).permute(1, 2, 0, 3)
        return rounded[:1], rounded[1:]


class Reference:
    def __init__(self, plan: Plan, dtype: torch.dtype, original: bool = False) -> None:
        """In BF16, it also rounds to FP8 wherever the package does. For `original`, see `DequantizedWeights`."""
        # A GPU would otherwise use TF32 in convolutions.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._device, self._dtype = enter(plan.placements["language"]), dtype
        self.embeds = plan.settings.embeds
        self._fp8_cache = bool(plan.cache) and dtype != torch.float32
        self._family = build_model(plan.config, plan.processor_config, "float32")
        with init_empty_weights(include_buffers=False):
            config = transformers.AutoConfig.from_pretrained(plan.checkpoint, trust_remote_code=False)
            loader = getattr(transformers, self._family.AUTO_CLASS)
            model = loader.from_config(config, dtype=dtype, attn_implementation="sdpa")
        self._model = model.eval()
        self._family.patch_reference(model)
        dequantized, embedding = DequantizedWeights(plan, original), model.get_input_embeddings()
        paths = {module: path for path, module in model.named_modules()}
        if self._family.text.head is None:
            paths[model.lm_head] = paths[embedding]
        for module, path in paths.items():
            weights = _Weights(dequantized, path)
            if (
                dtype != torch.float32
                and path in dequantized.schemes
                and dequantized.schemes[path].activations == FP8_DTYPE
            ):
                module.register_forward_pre_hook(lambda _, inputs: fake_quantize_fp8(inputs[0]))
            for name, _ in module.named_buffers(recurse=False):
                set_module_tensor_to_device(module, name, plan.device)
            # Small weights stay resident, as some of the model's code reads them outside their module's `forward`.
            streamed = isinstance(module, nn.Linear) or module is embedding
            for name, parameter in list(module.named_parameters(recurse=False)):
                value = parameter if streamed else weights[name]
                setattr(module, name, nn.Parameter(value.detach().to(dtype), requires_grad=False))
            slices = functools.partial(dequantized.read_slices, f"{path}.weight")
            if module is embedding:
                vars(module)["forward"] = functools.partial(_embed_in_slices, slices, module)
            elif module is model.lm_head:
                vars(module)["forward"] = nn.Identity() if self.embeds else functools.partial(_head_in_slices, slices)
            elif streamed:
                if plan.device == "cpu":
                    # A patch, for accelerate 1.0 to 1.16, whose hook must wrap the instance's own `forward`.
                    vars(module)["forward"] = functools.partial(_linear_on_cpu, module)
                add_hook_to_module(module, AlignDevicesHook(plan.device, offload=True, weights_map=weights))

    def watch_peaks(self, stages: Collection[str]) -> dict[str, float]:
        """From now on, notes the largest magnitude that enters or leaves each linear layer and norm of these stages.

        Those are the values that a package stores between its kernels. A norm's input is the residual stream.
        """
        peaks: dict[str, float] = {}

        def note(path: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            found = (float(torch.linalg.vector_norm(x, torch.inf)) for x in (*inputs[:1], output))
            peaks[path] = max(peaks.get(path, 0.0), *found)

        for path, module in self._model.named_modules():
            stage = "language" if path.startswith(self._family.TEXT_ROOT) else "vision"
            stored = isinstance(module, nn.Linear) or type(module).__name__.endswith("Norm")
            if stored and stage in stages and module is not self._model.lm_head:
                module.register_forward_hook(functools.partial(note, path))
        return peaks

    @torch.no_grad()
    def logprobs(
        self, tiles: Sequence[Tile], prompt: Prompt, rows: Sequence[int], key: Sequence[Tile] = ()
    ) -> np.ndarray:
        """The next token's log-probabilities after each of these positions: [rows, vocabulary].

        Under `workload=embed`, the last hidden state there, scaled so that an RMS error is a distance of unit vectors.
        """
        if key:
            run = functools.partial(self.logprobs, prompt=prompt, rows=rows)
            return against_key_frame(self._model, self._family.TEXT_ROOT, run, key, tiles, prompt)
        ids = torch.tensor(prompt.ids, dtype=torch.int64)[None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "logits_to_keep": torch.tensor(rows)}
        accepted = inspect.signature(self._model.forward).parameters
        if tiles and isinstance(self._family, VisionFamily):
            inputs |= {key: x for key, x in self._family.reference_inputs(prompt, tiles).items() if key in accepted}
        moved: dict[str, Any] = {
            key: x.to(self._device, self._dtype if x.is_floating_point() else None) for key, x in inputs.items()
        }
        if self._fp8_cache:
            moved["cache" if "cache" in accepted else "past_key_values"] = _Fp8Cache()  # transformers 5 renamed it.
        # Private API, transformers 4.57 to 5.27: Qwen3-VL keeps the last call's offsets, for generation.
        self._model.model.rope_deltas = None
        logits: Tensor = self._model(**moved, use_cache=False).logits[0]
        if self.embeds:
            return (nn.functional.normalize(logits.float(), dim=-1) * math.sqrt(logits.shape[-1])).cpu().numpy()
        return logits.float().log_softmax(-1).cpu().numpy()

    def score(self, job: Job) -> Scores:
        """Answers a job as a package does, with one pass for each sequence that is not a prefix of another."""
        sequences = [query.prompt.extended(query.extra) for query in job.queries]
        rows: dict[int, np.ndarray] = {}
        for longest in sorted(sequences, key=len, reverse=True):
            if within := [n for n, s in enumerate(sequences) if n not in rows and s.shared_length(longest) == len(s)]:
                found = self.logprobs(job.tiles, longest, [len(sequences[n]) - 1 for n in within])
                rows.update(zip(within, found, strict=True))
        return Scores([rows[n] if q.wanted is None else rows[n][list(q.wanted)] for n, q in enumerate(job.queries)])


def run_reference(plan: Plan, frames: Sequence[Path]) -> ReferenceOutputs:
    """Runs the probes and the user's frames through transformers."""
    prompter = Prompter(Package.open(plan.package))
    fp32 = Reference(plan, torch.float32)
    peaks = fp32.watch_peaks([stage for stage, placement in plan.placements.items() if placement.dtype == "float16"])
    answers = {frame: decide(prompter, fp32.score, *ask_about(frame, plan.settings.prompt))[0][0] for frame in frames}
    bf16 = None if plan.narrowest == "float32" else Reference(plan, torch.bfloat16)
    expect = functools.partial(_cases, fp32=fp32, bf16=bf16, generates=plan.settings.generates)
    if plan.settings.embeds:
        cases = list(embedding_cases(plan, prompter, expect))
    else:
        cases = [case for probe in make_probes(plan, prompter) for case in expect(probe)]
    cost = None if plan.settings.quantize == "none" else measure_cost(plan, prompter, fp32)
    peak = Peak(*max((value, path) for path, value in peaks.items())) if peaks else None
    return ReferenceOutputs(cases, answers, cost, peak)


def _cases(probe: Probe, fp32: Reference, bf16: Reference | None, generates: bool) -> Iterator[Case]:
    lengths = sorted({length for request in probe.requests for length in request.lengths})
    inputs = (probe.tiles, probe.prompt, [length - 1 for length in lengths], probe.key)
    truth = fp32.logprobs(*inputs)
    if not np.isfinite(truth).all():
        raise StillframeError("The checkpoint's logits are not finite even in transformers in FP32. Train it again.")
    rows = {}
    for length, row, rounded in zip(lengths, truth, bf16.logprobs(*inputs) if bf16 else truth, strict=True):
        tokens = np.argsort(-row)[: None if fp32.embeds else TOP].copy()
        rows[length] = Position(tokens, row[tokens], distance(rounded[tokens], row[tokens], fp32.embeds), fp32.embeds)
    for request in probe.requests:
        decoys = [request.decoy] if request.decoy else []
        queries = [
            Query(
                probe.prompt[: n - request.sampled],
                probe.prompt.ids[n - request.sampled : n].tolist(),
                rows[n].tokens.tolist() if decoys or generates or request.camera or request.together else None,
            )
            for n in request.lengths
        ]
        job = Job(probe.tiles, queries + decoys, request.camera)
        yield Case(job, [rows[n] for n in request.lengths], request.sampled > 0, request.cached)


_MAX_TOKENS = 512
# The text on which the cost of `quantize` is measured. It mixes prose, dialogue, arithmetic, code and data.
_TEXT = """\
The harbour was quiet when the first boat came in, a little after five in the morning. Its crew had been out for three
days, and the wind had turned against them twice. They tied up beside the ice house, washed the deck, and carried forty
boxes of fish to the market, where the buyers were already waiting with their coffee.

Water boils at a lower temperature on a mountain than at sea level, because the air above it presses less. That is why
rice takes longer to cook in a high village, and why a pressure cooker, which does the opposite, saves time. The same
rule lets engineers cool a machine with a liquid that boils at the temperature they want to keep.

"Is the front door locked?" she asked.
"I think so, but I didn't check. The parcel is still on the step, and the cat is sitting on top of it."
"Then bring them both inside before it starts to rain."

A train leaves at 9:15 and travels 180 kilometres at 90 kilometres an hour. The journey takes 180 / 90 = 2 hours, so it
arrives at 11:15. If it stops twice for ten minutes, it arrives at 11:35 instead.

def count_words(path):
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)

{"camera": "garden", "time": "2024-05-03T18:42:10", "objects": [{"label": "person", "score": 0.93},
{"label": "dog", "score": 0.88}], "summary": "A person walks a dog along the path and leaves through the gate."}

To make the soup, chop two onions and fry them gently in butter until they are soft. Add the carrots, a litre of stock
and a pinch of salt, and let it simmer for twenty minutes. Blend it until smooth, and serve it hot with fresh bread.
"""


def measure_cost(plan: Plan, prompter: Prompter, rounded: Reference) -> Cost | EmbeddingCost:
    """Compares the model that `quantize` rounded with the original, both in transformers in FP32."""
    prompt = prompter.place(prompter.tokenizer.encode_text(_TEXT)[:_MAX_TOKENS], None)
    original = Reference(plan, torch.float32, original=True)
    before, after = (model.logprobs((), prompt, range(len(prompt))) for model in (original, rounded))
    if plan.settings.embeds:
        return EmbeddingCost(len(prompt), float(np.mean(before * after)))
    divergences = [float(np.exp(p) @ (p - q)) for p, q in zip(before, after, strict=True)]
    return Cost(len(prompt), float(np.mean(divergences)), float(np.mean(before.argmax(1) == after.argmax(1))))
