"""The `triton` backend's operators: the GPU's, with our own kernels wherever those would call a library."""

import functools
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile.backends.gpu import TILINGS, GpuOperators, stored_as
from compile.backends.kernels import matmul, persistent, rowwise
from compile.backends.kernels.flash import flash
from compile.config.buckets import FEW_ROWS, SOME_ROWS
from compile.config.hardware import multiprocessors, seconds_per_call
from compile.graph.blocks import Block, empty, spec_of
from compile.graph.operators import Dense, Matrix, Norm, Operators, Tree
from compile.weights.matrices import Fp8Matrix, QuantizedMatrix
from runtime.package.manifest import Spec

_TIMED_LENGTHS = 2


class Product(NamedTuple):
    """The autotuning key of a matrix product."""

    weight: Spec
    scales: Spec | None
    kind: str
    group: int
    biased: bool
    activation: str
    added: bool


class _Products(Operators):
    """Sends each matrix product that would go to cuBLAS to `product`."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._matmul(x, (weight, None, "plain", 1), bias)

    def linear_residual(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return self._matmul(x, (weight, None, "plain", 1), bias, residual=residual)

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._matmul(x, (weight, None, "plain", 1), bias, "gelu")

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        rows = self.rows(x)
        rounds = isinstance(matrix, Fp8Matrix) and matrix.uses_fp8_activations(rows)
        has_kernel = rows <= FEW_ROWS or rounds or (rows <= SOME_ROWS and matrix.has_int_kernel(x.dtype))
        if has_kernel or not isinstance(matrix, (Dense, QuantizedMatrix)):
            return super().project(x, matrix, norm, gated, residual)
        x = x if norm is None else rowwise.rms_norm(x.contiguous(), *norm)
        return self._matmul(x, stored_as(matrix), None, "swiglu" if gated else "none", residual)

    def _matmul(
        self,
        x: Tensor,
        stored: tuple[Tensor, Tensor | None, str, int],
        bias: Tensor | None,
        activation: str = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        weight, scales, kind, group = stored
        flat = x.flatten(0, -2).contiguous()
        specs = spec_of(weight), None if scales is None else spec_of(scales)
        product = Product(*specs, kind, group, bias is not None, activation, residual is not None)
        added = None if residual is None else residual.contiguous()
        return torch.unflatten(self.product(product, flat, *stored, bias, activation, added), 0, x.shape[:-1])

    def product(self, product: Product, x: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError


class _ProductCollector(_Products):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Product, dict[Spec, None]] = {}

    def product(self, product: Product, x: Tensor, *arguments: Any) -> Tensor:
        self.inputs.setdefault(product, {})[spec_of(x)] = None
        return x.new_empty(x.shape[0], product.weight.shape[0] // (2 if product.activation == "swiglu" else 1))


class TritonOperators(_Products, GpuOperators):
    LIBRARIES = False

    def __init__(self, block: Block) -> None:
        GpuOperators.__init__(self, block)
        collector = _ProductCollector()
        typical = block.uses.index(block.typical())
        # One length alone may happen to suit a tile. The typical one may have too few rows for some products.
        for specs in (*block.uses[typical : typical + _TIMED_LENGTHS], block.uses[-1]):
            block.function(collector)(*(empty(spec, "meta") for spec in specs))
        self._products = {
            product: _fastest_tiling(product, *list(inputs)[:_TIMED_LENGTHS])
            for product, inputs in collector.inputs.items()
        }
        tuned = (f"{product.kind} {product.weight.shape}: {tiling}" for product, tiling in self._products.items())
        self.remark = "; ".join(filter(None, [self.remark, *tuned]))

    def product(self, product: Product, x: Tensor, *arguments: Any) -> Tensor:
        return _multiply(self._products[product], x, *arguments)

    def attend_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, tree: Tree | None) -> Tensor:
        mask = [] if tree is None else [tree.prefix_length, tree.end, tree.prefix_keys, tree.prefix_values]
        attended: Tensor = flash(q, k, v, mask, True, list(TILINGS[-1]), rows)
        return attended


def _multiply(
    tiling: list[int], x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, *epilogue: Any
) -> Tensor:
    """A persistent kernel's tiling ends with its number of programs."""
    out: Tensor = (
        persistent.matmul(x, weight, *epilogue, tiling)
        if len(tiling) == 6
        else matmul.matmul(x, weight, scales, kind, group, *epilogue, tiling, False)
    )
    return out


@functools.cache
def _fastest_tiling(product: Product, x: Spec, *longer: Spec) -> list[int]:
    """Times them on random values, as zeros draw less power and would leave the clocks higher."""
    candidates = matmul.tilings(x.shape[0], product.kind, product.group, getattr(torch, x.dtype))
    if product.kind == "plain" and (with_tma := persistent.tilings(empty(x, "meta"), multiprocessors())):
        candidates = with_tma + candidates[-3:]  # The others' large tiles are always slower than these.
    if len(candidates) == 1:
        return candidates[0]

    def random(spec: Spec) -> Tensor:
        tensor = empty(spec, "cuda")
        return tensor.normal_(std=0.05) if tensor.is_floating_point() else tensor.random_(120)

    outputs = product.weight.shape[0]
    stored: list[Any] = [random(product.weight), product.scales and random(product.scales), product.kind, product.group]
    bias = random(Spec(x.dtype, (outputs,))) if product.biased else None

    def seconds(tiling: list[int], x: Spec) -> float:
        residual = random(Spec(x.dtype, (x.shape[0], outputs))) if product.added else None
        arguments: list[Any] = [random(x), *stored, bias, product.activation, residual]
        return seconds_per_call(functools.partial(_multiply, tiling, *arguments), "cuda", 0.03)

    times = []
    for tiling in candidates:
        with suppress(Exception):  # Too much shared memory, or a tile that an older Triton refuses.
            times.append((sum(seconds(tiling, spec) / spec.shape[0] for spec in (x, *longer)), tiling))
    return min(times, default=(0.0, candidates[-1]))[1]
