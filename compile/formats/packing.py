"""Decides how each matrix of a text model is packed, and puts matrices of that kind in the model."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from compile.checkpoints.tensors import Tensors
from compile.formats import cpu_int4, fp8, gptq, rounding
from compile.formats.integers import Integers
from compile.formats.packed import Codes, Packed, Reordered, Stacked
from compile.formats.scheme import Packing, Scheme
from compile.models.family import Family
from compile.models.matrix import Dense, Matrix
from compile.settings import Settings
from runtime.errors import StillframeError

# The published ones, by `Scheme.source`. A checkpoint's `quant_method` names the one that recognises it.
FORMATS: dict[str, Any] = {"fp8": fp8, "gptq": gptq, "gptq_v2": gptq, "gptqmodel": gptq}
_METHODS = ("fp8", "gptq")
# The others are those of MLX and of early compressed-tensors.
_KEYS = ("quantization_config", "quantization", "compression_config")


def recognise(config: dict[str, Any]) -> Scheme | None:
    """The scheme that a checkpoint's config declares, if any."""
    sections = (config, config.get("text_config"))
    found = [section[key] for key in _KEYS for section in sections if isinstance(section, dict) and section.get(key)]
    if not found:
        return None
    declared = found[0] if isinstance(found[0], dict) else {"quant_method": f"the bare name {found[0]!r}"}
    try:
        if (method := str(declared.get("quant_method") or _unnamed(declared))).lower() not in _METHODS:
            raise ValueError(method)
        scheme: Scheme = FORMATS[method.lower()].recognise(declared)
    except ValueError as name:
        raise StillframeError(
            f"The checkpoint is quantized with {name}, which is not supported. Set model.source to a block FP8 or a "
            "GPTQ one, or to the 16-bit original with quantize=int8 or int4."
        ) from None
    return scheme


def _unnamed(declared: dict[str, Any]) -> str:
    if declared.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    return "MLX's scheme" if "group_size" in declared else "a scheme with no name"


def choose_packing(
    model: Family, config: dict[str, Any], settings: Settings, device: str, tensors: Tensors | None = None
) -> Packing:
    """From the checkpoint's tensors, or before those are at hand, from what its config promises."""
    declared, packing = recognise(config), {}
    head = "embedding" if model.text.head is None else "head"
    for path, matrix in model.text.named_modules():
        if not isinstance(matrix, Dense) or (path == "embedding" != head):
            continue
        schemes = []
        for stem, outputs in zip(model.text.sources(path, model.TEXT_ROOT), matrix.parts, strict=True):
            scheme = None
            if declared and tensors and path != "embedding":
                scheme = FORMATS[declared.source].inspect(tensors, stem, declared, matrix.inputs, outputs)
            elif declared and path != head:
                scheme = FORMATS[declared.source].promise(declared, matrix.inputs, outputs)
            if not scheme and settings.quantize != "none" and (path == head or not declared):
                scheme = rounding.scheme_for(int(settings.quantize.removeprefix("int")), matrix.inputs)
            schemes.append(scheme and replace(scheme, activations=_activations(scheme, outputs, settings, device)))
        if any(schemes):
            packing[path] = tuple(schemes)
    return packing


def _activations(scheme: Scheme, outputs: int, settings: Settings, device: str) -> str:
    """What the fastest kernel rounds its input to. `dtype=float32` asks for no such rounding."""
    if settings.dtype == "float32":
        return ""
    if device == "cpu":
        return "bfloat16" if scheme.bits == 4 and outputs % cpu_int4.BLOCK == 0 else ""
    fast = torch.cuda.get_device_capability() >= (8, 9) and settings.backends["language"] != "eager"
    return fp8.ROUNDED if scheme.source == "fp8" and fast else ""


def apply_packing(model: Family, packing: Packing) -> Family:
    """Changes the model in place."""
    for path, schemes in packing.items():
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
    kind = fp8.Float8 if scheme.source == "fp8" else cpu_int4.CpuInt4 if scheme.activations else Integers
    return kind(dense.inputs, parts, scheme)


def pack_matrix(
    matrix: Any, stems: Sequence[str], schemes: Sequence[Scheme | None], tensors: Tensors, device: str
) -> Iterator[tuple[str, Tensor]]:
    """A matrix's parameters by name, from the checkpoint's tensors for its parts."""
    scheme = schemes[0]
    if isinstance(matrix, Stacked):
        for n, part in enumerate(matrix.part):
            own = pack_matrix(part, stems[n : n + 1], schemes[n : n + 1], tensors, device)
            yield from ((f"part.{n}.{name}", tensor) for name, tensor in own)
    elif scheme is None:
        yield "weight", tensors.read(f"{stems[0]}.weight")
    elif isinstance(matrix, Reordered):
        yield "order", FORMATS[scheme.source].order(tensors, stems[0], scheme)
        own = pack_matrix(matrix.inner, stems, schemes, tensors, device)
        yield from ((f"inner.{name}", tensor) for name, tensor in own)
    else:
        assert isinstance(matrix, Packed)
        read = partial(rounding.read, device=device) if scheme.source == "rounding" else FORMATS[scheme.source].read
        parts: list[Codes] = [read(tensors, stem, scheme) for stem in stems]
        for stem, outputs, codes in zip(stems, matrix.parts, parts, strict=True):
            if codes.codes.shape != (outputs, matrix.inputs):
                raise StillframeError(f"The checkpoint's {stem} does not match config.json. Take both from one save.")
            if not codes.scales.isfinite().all():
                raise StillframeError(f"The checkpoint's weights for {stem} are not finite. Download it again.")
        yield from matrix.encode(Codes.join(parts)).items()
