"""Converts a checkpoint's weights to the layout that the blocks take, a tensor at a time."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from compile.config.hardware import check_disk
from compile.config.plan import WEIGHTS, Plan, Quantization, Scheme, rank_prefix
from compile.models.families import Family, build_model
from compile.weights.adapter import open_weights
from compile.weights.description import plain, read_config
from compile.weights.formats import find_format
from compile.weights.matrices import Codes, QuantizedMatrix, Reordered, Stacked
from compile.weights.quantization import quantized_model, round_to_nearest
from compile.weights.tensor_parallel import Share, rank_weight_bytes, shares_by_stem
from compile.weights.tensors import Tensors, write_shards
from runtime.errors import StillframeError, is_out_of_memory
from runtime.platform.memory import drop_page_cache
from runtime.platform.system import is_jetson


def convert_weights(plan: Plan) -> Plan:
    """Writes the package's weights, and returns the plan with a checkpoint for the reference model.

    That has the same weights, under a config that every supported version of transformers reads alike.
    """
    tensors = open_weights(plan)
    check_disk(plan.package, sum(rank_weight_bytes(quantized_model(plan.blueprint), plan.ranks)))
    (plan.package / WEIGHTS).mkdir()
    for rank in range(plan.ranks):
        model, shares = quantized_model(plan.blueprint, rank), {}
        if plan.ranks > 1:
            shares = shares_by_stem(build_model(plan.config, plan.processor_config, plan.dtype), plan.ranks, rank)
        weights = _weights(model, plan.quantization, _Source(tensors, shares, plan.device), "text." if rank else "")
        write_shards(_checked(model, weights), plan.package / WEIGHTS, rank_prefix(rank))

    reference = plan.package.with_name("reference")
    reference.mkdir()
    (reference / "config.json").write_text(json.dumps(plain(read_config(plan.checkpoint))))
    tensors.write_index(reference)
    return replace(plan, checkpoint=reference)


def release_weights(plan: Plan) -> None:
    """Evicts the checkpoint from the page cache, once it has been read for the last time.

    On a Jetson the package's own weights go too, or they would be in memory twice as they load.
    """
    gc.collect()  # The reference may still map the files.
    open_weights(plan).drop_page_cache()
    for path in (plan.package / WEIGHTS).iterdir() if is_jetson() else ():
        drop_page_cache(path)


class _Source(NamedTuple):
    """Reads a checkpoint's matrices, or a rank's share of each."""

    tensors: Tensors
    shares: Mapping[str, Share]
    device: str

    def read(self, name: str) -> Tensor:
        tensor = self.tensors.read(name)
        if not (share := self.shares.get(name.removesuffix(".weight"))):
            return tensor
        if tensor.shape != share.whole:
            raise _mismatch(name, f"it is {list(tensor.shape)}, not {list(share.whole)}")
        return share.cut(tensor)

    def codes(self, stem: str, scheme: Scheme, shape: tuple[int, int]) -> Codes:
        rounds, share = scheme.source == "rounding", self.shares.get(stem)
        read = partial(round_to_nearest, device=self.device) if rounds else find_format(scheme.method).read
        codes: Codes = read(self.tensors, stem, scheme)
        if codes.codes.shape != (share.whole if share else shape):
            raise StillframeError(f"The checkpoint's {stem} does not match config.json. Take both from one save.")
        if not codes.scales.isfinite().all():
            raise StillframeError(f"The checkpoint's weights for {stem} are not finite. Download it again.")
        return share.cut_codes(codes) if share else codes


def _weights(model: Family, quantization: Quantization, source: _Source, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The parameters whose names begin with the prefix."""
    quantized = tuple(f"text.{path}." for path in quantization)
    for name, _ in model.named_parameters():
        try:
            if name.startswith(prefix) and not name.startswith(quantized):
                yield name, model.weight(name, source.read)
        except RuntimeError as error:  # Its parts cannot be concatenated.
            if is_out_of_memory(error):
                raise
            raise _mismatch(name, str(error)) from None
    for path, schemes in quantization.items():
        matrix, stems = model.text.get_submodule(path), model.text.sources(path, model.TEXT_ROOT)
        try:
            for name, tensor in _convert_matrix(matrix, stems, schemes, source):
                yield f"text.{path}.{name}", tensor
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise _mismatch(f"text.{path}", str(error)) from None


def _convert_matrix(
    matrix: Any, stems: Sequence[str], schemes: Sequence[Scheme | None], source: _Source
) -> Iterator[tuple[str, Tensor]]:
    """A matrix's parameters by name, from the checkpoint's tensors for its parts."""
    scheme = schemes[0]
    if isinstance(matrix, Stacked):
        for n, part in enumerate(matrix.part):
            own = _convert_matrix(part, stems[n : n + 1], schemes[n : n + 1], source)
            yield from ((f"part.{n}.{name}", tensor) for name, tensor in own)
    elif scheme is None:
        yield "weight", source.read(f"{stems[0]}.weight")
    elif isinstance(matrix, Reordered):
        yield "order", find_format(scheme.method).order(source.tensors, stems[0], scheme)
        own = _convert_matrix(matrix.inner, stems, schemes, source)
        yield from ((f"inner.{name}", tensor) for name, tensor in own)
    else:
        assert isinstance(matrix, QuantizedMatrix)
        sizes = zip(stems, matrix.parts, strict=True)
        parts = [source.codes(stem, scheme, (outputs, matrix.inputs)) for stem, outputs in sizes]
        yield from matrix.encode(Codes.join(parts)).items()


def _checked(model: Family, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        parameter = model.get_parameter(name)
        if tensor.shape != parameter.shape:
            raise _mismatch(name, f"it is {list(tensor.shape)}, not {list(parameter.shape)}")
        if parameter.is_floating_point():
            _check_range(name, tensor, parameter.dtype)
        yield name, tensor.to(parameter.dtype)


def _check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    peak = torch.stack(tensor.aminmax()).abs().max().float()
    if not peak.isfinite():
        raise StillframeError(f"The checkpoint's weights for {name} are not finite. Download or train it again.")
    if peak > torch.finfo(dtype).max:
        raise StillframeError(f"The weights for {name} reach {peak:.3g}, which overflows {dtype}. Use dtype=bfloat16.")


def _mismatch(name: str, cause: str) -> StillframeError:
    return StillframeError(
        f"The checkpoint's weights for {name} do not match its config.json: {cause}. Take both from the same save."
    )
