"""Chooses the kernel of each of a block's text linear layers on a GPU, by timing the candidates there."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from compile.backends.kernels import float8, linear, stored, unpacking
from compile.formats import fp8
from compile.formats.integers import Integers
from compile.formats.packed import Packed, Reordered
from compile.models.matrix import Dense, Matrix
from compile.models.operators import Norm, Operators
from compile.timing import seconds_per_call
from compile.tracing.blocks import Block, empty
from compile.tracing.buckets import FEW_ROWS, SOME_ROWS

# Weights. Every layer's matrix is below it, and every head above, which is then expanded in slices.
_MOST_EXPANDED = 128 << 20


class Layer(NamedTuple):
    """All that a kernel's speed depends on."""

    rows: int
    dtype: torch.dtype
    kind: str
    group: int
    stored: tuple[int, ...]
    inputs: int
    normed: bool
    gated: bool
    added: bool


class _FewRows(Operators):
    """Sends each layer that the fused kernel can take to `fused`."""

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if self.rows(x) > FEW_ROWS or not isinstance(matrix, (Dense, Packed, Reordered)):
            return super().project(x, matrix, norm, gated, residual)
        if isinstance(matrix, Reordered):  # A norm's scale is the same in any order.
            norm = norm and Norm(norm.weight.index_select(0, matrix.order), norm.eps)
            return self.project(x.index_select(1, matrix.order), matrix.inner, norm, gated, residual)
        weight, _, kind, group = weights = _stored(matrix)
        flags = (norm is not None, gated, residual is not None)
        layer = Layer(self.rows(x), x.dtype, kind, group, tuple(weight.shape), matrix.inputs, *flags)
        return self.fused(layer, x.contiguous(), *weights, *(norm or (None, 0.0)), gated, residual)

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError


class _Listing(_FewRows):
    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.layers: set[Layer] = set()

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        self.layers.add(layer)
        return x.new_empty(x.shape[0], layer.stored[0] // (1 + layer.gated))


class LinearOperators(_FewRows):
    """A few rows take one fused kernel. More take cuBLAS, for which a packed matrix is expanded.

    FP8 is not if it has tensor cores, and integers are not up to `SOME_ROWS`.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block.rows)
        self.multiprocessors = torch.cuda.get_device_properties("cuda").multi_processor_count
        block.function(listing := _Listing(block.rows))(*(empty(spec, "meta") for spec in block.uses[-1]))
        self._tilings = {layer: _fastest_tiling(layer) for layer in listing.layers}
        self.remark = "; ".join(f"{layer.kind} {layer.stored}: {tiling}" for layer, tiling in self._tilings.items())
        rounds = any(isinstance(part, fp8.Float8) and part.rounds(block.rows) for part in block.owner.modules())
        self._cublas = rounds and all(use[0].shape[0] % 4 == 0 for use in block.uses) and _has_block_scaled_cublas()

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        out: Tensor = linear.linear(x, *arguments, self._tilings[layer])
        return out

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if gated or not self._rounds(x, matrix):
            return super().project(x, matrix, norm, gated, residual)
        y = self._in_float8(x, matrix, norm)
        return y if residual is None else residual + y

    def feed_forward(self, x: Tensor, norm: Norm, gate_up: Matrix, down: Matrix) -> Tensor:
        if not self._rounds(x, down):
            return super().feed_forward(x, norm, gate_up, down)
        return x + self._in_float8(self.project(x, gate_up, norm), down, gated=True)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._rounds(x, matrix):
            return self._in_float8(x, matrix)
        if isinstance(matrix, Packed):
            codes, scales, kind, group = _stored(matrix)
            assert scales is not None
            if isinstance(matrix, Integers) and self.rows(x) <= SOME_ROWS and matrix.unpacks(x.dtype):
                return unpacking.multiply(unpacking.sums, x, codes, scales, kind, group, self.multiprocessors)
            band = matrix.outputs // scales.shape[0]  # The outputs that share a row of scales.
            parts = [
                functional.linear(
                    x, stored.expand(codes[rows], scales[rows.start // band : rows.stop // band], kind, group, x.dtype)
                )
                for rows in (
                    matrix.slices() if matrix.outputs * matrix.inputs > _MOST_EXPANDED else [slice(0, matrix.outputs)]
                )
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return super().multiply(x, matrix)

    def _rounds(self, x: Tensor, matrix: Matrix) -> bool:
        return isinstance(matrix, fp8.Float8) and matrix.rounds(self.rows(x))

    def _in_float8(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False) -> Tensor:
        """Here the norm and the gate both come before the product."""
        assert isinstance(matrix, fp8.Float8)
        codes, scales = float8.round_float8(x.contiguous(), *(norm or (None, 0.0)), gated)
        aligned = matrix.inputs % (4 * fp8.BLOCK) == 0
        kernel: Callable[..., Tensor] = float8.cublas if self._cublas and aligned else float8.float8
        return kernel(codes, scales, matrix.codes.view(codes.dtype), matrix.scales, x.dtype)


def _stored(matrix: Dense | Packed) -> tuple[Tensor, Tensor | None, str, int]:
    if isinstance(matrix, Dense):
        return matrix.weight, None, "plain", 1
    kind = "fp8" if isinstance(matrix, fp8.Float8) else f"int{matrix.scheme.bits}"
    return matrix.codes, matrix.scales, kind, matrix.scheme.group


def _has_block_scaled_cublas() -> bool:
    x, scales = torch.zeros(512, 512, device="cuda").to(torch.float8_e4m3fn), torch.ones(4, 512, device="cuda")
    with suppress(RuntimeError, NotImplementedError, ValueError):
        float8.cublas(x, scales, x, scales[:, :4].contiguous(), torch.float16)
        return True
    return False


def _fastest_tiling(layer: Layer) -> list[int]:
    """Timed on copies of the weight that take turns, as in a model no layer finds its own in the cache."""
    candidates = linear.tilings(layer.rows, layer.inputs, layer.kind, layer.group, layer.dtype)
    if len(candidates) == 1:
        return candidates[0]
    # Every bit pattern takes the same time, so the memory is left as it comes.
    weights = [torch.empty(layer.stored, dtype=layer.dtype if layer.kind == "plain" else torch.uint8, device="cuda")]
    copies = min(48, 2 * torch.cuda.get_device_properties("cuda").L2_cache_size // weights[0].nbytes + 1)
    weights += [torch.empty_like(weights[0]) for _ in range(copies - 1)]
    words = torch.float32 if layer.kind == "fp8" else torch.int32
    scales = torch.zeros(layer.stored[0], layer.inputs // max(layer.group, 32), dtype=words, device="cuda")
    x, residual = (torch.ones(layer.rows, n, dtype=layer.dtype, device="cuda") for n in (layer.inputs, layer.stored[0]))
    rest = (x[0] if layer.normed else None, 1e-6, layer.gated, residual if layer.added else None)
    turns = itertools.cycle(weights)

    def run(tiling: list[int]) -> None:
        linear.launch(lambda kernel: kernel, x, next(turns), scales, layer.kind, layer.group, *rest, tiling)

    def timed(tilings: list[list[int]]) -> Iterator[tuple[float, list[int]]]:
        for tiling in tilings:
            with suppress(Exception):  # Too much shared memory, or a tile that an older Triton refuses.
                yield seconds_per_call(functools.partial(run, tiling), "cuda", 0.05, max(copies, 4)), tiling

    ranked = sorted(timed(candidates))
    ranked += timed(linear.fetching_ahead([tiling for _, tiling in ranked[:3]]))
    return min(ranked, default=(0.0, candidates[-1]))[1]
