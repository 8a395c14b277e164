"""Decides how each matrix of the text model is quantized, and implements the `quantize` key.

That is round-to-nearest quantization, which needs no calibration data and so cannot be tuned to any.
"""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from compile.config.plan import Blueprint, Quantization, Scheme
from compile.config.settings import Settings
from compile.graph.operators import Dense, Matrix
from compile.models.families import Family, build_model
from compile.weights.formats import declared_scheme, find_format
from compile.weights.matrices import (
    CPU_INT4_BLOCK,
    FP8_BLOCK,
    FP8_DTYPE,
    Codes,
    CpuInt4Matrix,
    Fp8Matrix,
    IntMatrix,
    Reordered,
    Stacked,
)
from compile.weights.tensor_parallel import split_model
from compile.weights.tensors import Tensors
from runtime.errors import StillframeError

# Group sizes by bits. The largest that divides the inputs is used. In Int4, a scale for each 64 adds half a bit a
# weight.
_GROUPS = {8: (128, 64, 32), 4: (64, 32)}
# Clipping ratios to try for each group's range. Clipping an outlier gives the other weights finer steps.
_CLIPS = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}
_CHUNK = 1 << 20
_FINEST = 2.0**-24


def choose_quantization(
    model: Family, config: dict[str, Any], settings: Settings, device: str, tensors: Tensors | None = None
) -> Quantization:
    """Reads the checkpoint's tensors if they are given, and otherwise predicts from its config."""
    declared, quantization = declared_scheme(config), {}
    head = "embedding" if model.text.head is None else "head"
    for path, matrix in model.text.named_modules():
        if not isinstance(matrix, Dense) or (path == "embedding" != head):
            continue
        schemes = []
        for stem, outputs in zip(model.text.sources(path, model.TEXT_ROOT), matrix.parts, strict=True):
            scheme = None
            if declared and tensors and path != "embedding":
                scheme = find_format(declared.method).read_scheme(tensors, stem, declared, matrix.inputs, outputs)
            elif declared and path != head:
                scheme = find_format(declared.method).predict_scheme(declared, matrix.inputs, outputs)
            if not scheme and settings.quantize != "none" and (path == head or not declared):
                scheme = rounding_scheme(int(settings.quantize.removeprefix("int")), matrix.inputs)
            schemes.append(scheme and replace(scheme, activations=_activations(scheme, outputs, settings, device)))
        if any(schemes):
            quantization[path] = tuple(schemes)
    return quantization


def _activations(scheme: Scheme, outputs: int, settings: Settings, device: str) -> str:
    """The dtype that the fastest kernel rounds activations to. `dtype=float32` asks for no such rounding."""
    if settings.dtype == "float32":
        return ""
    if device == "cpu":
        return "bfloat16" if scheme.bits == 4 and outputs % CPU_INT4_BLOCK == 0 else ""
    fast = torch.cuda.get_device_capability() >= (8, 9) and settings.backends["language"] != "eager"
    whole_blocks = scheme.group == FP8_BLOCK and outputs % FP8_BLOCK == 0
    return FP8_DTYPE if scheme.source == "fp8" and whole_blocks and fast else ""


def quantized_model(blueprint: Blueprint, rank: int = 0) -> Family:
    model = build_model(blueprint.config, blueprint.processor_config, blueprint.dtype, blueprint.vision_dtype)
    return apply_quantization(split_model(model, blueprint.ranks, rank), blueprint.quantization)


def apply_quantization(model: Family, quantization: Quantization) -> Family:
    """Replaces the model's matrices with quantized ones, in place."""
    for path, schemes in quantization.items():
        dense: Any = model.text.get_submodule(path)
        with torch.device("meta"):
            if len(set(schemes)) == 1:
                matrix = _matrix(dense, dense.parts, schemes[0])
            else:
                matrix = Stacked([_matrix(dense, [size], s) for size, s in zip(dense.parts, schemes, strict=True)])
        model.text.set_submodule(path, matrix)
    return model


def _matrix(dense: Dense, parts: Sequence[int], scheme: Scheme | None) -> Matrix:
    if scheme is None:
        return Dense(dense.inputs, *parts).to(dense.weight.dtype).requires_grad_(False)
    if scheme.order:
        return Reordered(_matrix(dense, parts, replace(scheme, order="")))
    kind = Fp8Matrix if scheme.source == "fp8" else CpuInt4Matrix if scheme.activations else IntMatrix
    # The format does not change a kernel, so it stays out of the kernel cache's key.
    return kind(dense.inputs, parts, replace(scheme, source="", declared_group=0))


def rounding_scheme(bits: int, inputs: int) -> Scheme:
    for group in _GROUPS[bits]:
        if inputs % group == 0:
            return Scheme("rounding", bits, group)
    raise StillframeError(f"quantize needs widths that are multiples of 32, and this model has {inputs}. Leave it out.")


def round_to_nearest(tensors: Tensors, stem: str, scheme: Scheme, device: str) -> Codes:
    weight = tensors.read(f"{stem}.weight")
    if weight.dim() != 2:
        raise StillframeError(f"The checkpoint's {stem} is not a matrix. Download it again.")
    rows = max(1, _CHUNK * (1 if device == "cpu" else 16) // weight.shape[1])
    return Codes.join([_round(part.to(device), scheme) for part in weight.split(rows)])


def _round(weight: Tensor, scheme: Scheme) -> Codes:
    """Each group takes the range with the least squared error. Scales are BF16, which every layout holds exactly."""
    groups, top = torch.unflatten(weight.float(), 1, (-1, scheme.group)), 2**scheme.bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)

    def codes(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(0, top)

    tried = []
    for clip in _CLIPS[scheme.bits]:
        # Never rounded down, which would clip the extremes. On FP16's grid too, which the GPU's kernels multiply in.
        scales = ((high - low) * clip / top * (1 + 2.0**-8)).bfloat16().float()
        scales = ((scales / _FINEST).ceil().clamp(min=1) * _FINEST).half().float()
        zeros = (-low * clip / scales).round().clamp(0, top)
        errors = codes(scales, zeros).sub_(zeros).mul_(scales).sub_(groups).square_().sum(2, keepdim=True)
        tried.append((errors, scales, zeros))
    errors, scales, zeros = (torch.stack(each) for each in zip(*tried, strict=True))
    best = errors.argmin(0, keepdim=True)
    scales, zeros = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    return Codes(codes(scales, zeros).flatten(1).byte().cpu(), scales[..., 0].cpu(), zeros[..., 0].int().cpu())
