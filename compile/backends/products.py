"""The kernels that can compute a linear layer on a GPU, among which `tuning` chooses."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from compile.backends.kernels import fp8, gemv, int_matmul, linear, matmul, persistent, quantized
from compile.config.buckets import SOME_ROWS
from compile.config.hardware import multiprocessors
from compile.graph.operators import Dense, Norm, swiglu
from compile.weights.matrices import FP8_BLOCK, Fp8Matrix, QuantizedMatrix


class Stored(NamedTuple):
    """A matrix as the kernels take it."""

    weight: Tensor
    scales: Tensor | None = None
    kind: str = "plain"
    group: int = 1


def stored_as(matrix: Dense | QuantizedMatrix) -> Stored:
    if isinstance(matrix, Dense):
        return Stored(matrix.weight)
    kind = "fp8" if isinstance(matrix, Fp8Matrix) else f"int{matrix.scheme.bits}"
    return Stored(matrix.codes, matrix.scales, kind + "_rows" * matrix.scheme.by_row, matrix.scheme.group)


class Product(NamedTuple):
    """residual + activation(norm(x) × matrixᵀ + bias)"""

    x: Tensor
    matrix: Stored
    dtype: torch.dtype
    """The result's."""
    norm: Norm | None = None
    bias: Tensor | None = None
    activation: str = "none"
    residual: Tensor | None = None
    x_scales: Tensor | None = None
    """With these, x is in FP8. The result of SwiGLU then is too, and comes with its scales."""
    few: int = 0
    """The block's most rows, if they are few enough for a fused kernel. Only that takes a norm, but no bias."""

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def fp32(self) -> bool:
        return self.dtype == torch.float32

    def key(self) -> tuple[object, ...]:
        """All that its best kernel depends on, within a block."""
        fused = (part is not None for part in (self.norm, self.bias, self.residual))
        form = (tuple(self.matrix.weight.shape), self.matrix.kind, self.matrix.group, self.x.dtype, self.dtype)
        return self.few, *form, self.activation, *fused

    def title(self) -> str:
        return f"{self.matrix.kind} {tuple(self.matrix.weight.shape)}"


ProductKernel = Callable[[Product], Any]


def candidates(product: Product, libraries: bool, aligned: bool) -> dict[str, ProductKernel]:
    """By name. The last one runs on every supported GPU and version of Triton.

    `aligned` is whether every length of the block is a multiple of 4, as cuBLAS's block scales need.
    """
    x, (weight, _, kind, group), gated = product.x, product.matrix, product.gated
    (rows, inputs), outputs, library = x.shape, len(weight), dict[str, ProductKernel]()
    if product.few:
        general = linear.tilings(product.few, inputs, kind, group, x.dtype)
        normed = product.norm is not None
        special = gemv.tilings(x, weight, kind, group, normed, multiprocessors()) if product.few == 1 else []
        return _tiled(_gemv, special) | _tiled(_linear, general[-1:] if special and kind != "plain" else general)
    if product.x_scales is not None:
        if libraries and aligned and kind == "fp8" and inputs % (4 * FP8_BLOCK) == 0 and has_block_scaled_cublas():
            library = {"cuBLAS": _cublas_fp8}
        return library | _tiled(_fp8, fp8.tilings(outputs, gated, multiprocessors()))
    general = matmul.tilings(rows, kind, group, x.dtype)
    if special := int_matmul.tilings(x, outputs, kind, group, gated, multiprocessors()):
        if libraries and rows > SOME_ROWS and not product.fp32:
            library = {"dequantized for cuBLAS": _cublas_dequantized}
        return _tiled(_int_matmul, special) | library | _tiled(_matmul, general[-1:])
    if kind == "plain" and not product.fp32 and (special := persistent.tilings(x, multiprocessors())):
        return _tiled(_persistent, special) | _tiled(_matmul, general[-3:])  # The large tiles are slower without TMA.
    return _tiled(_matmul, general)


def _tiled(kernel: Callable[[list[int], Product], Any], tilings: Iterable[list[int]]) -> dict[str, ProductKernel]:
    return {f"{kernel.__name__.lstrip('_')} {tiling}": functools.partial(kernel, tiling) for tiling in tilings}


def _gemv(tiling: list[int], p: Product) -> Any:
    return gemv.gemv(p.x, *p.matrix, *(p.norm or (None, 0.0)), p.gated, p.residual, tiling, p.fp32)


def _linear(tiling: list[int], p: Product) -> Any:
    return linear.linear(p.x, *p.matrix, *(p.norm or (None, 0.0)), p.gated, p.residual, tiling, p.fp32)


def _matmul(tiling: list[int], p: Product) -> Any:
    return matmul.matmul(p.x, *p.matrix, p.bias, p.activation, p.residual, tiling, p.fp32)


def _persistent(tiling: list[int], p: Product) -> Any:
    return persistent.matmul(p.x, p.matrix.weight, p.bias, p.activation, p.residual, tiling)


def _int_matmul(tiling: list[int], p: Product) -> Any:
    return int_matmul.matmul(p.x, *p.matrix, p.gated, p.residual, tiling, p.fp32)


def _fp8(tiling: list[int], p: Product) -> Any:
    weight = p.matrix.weight.view(p.x.dtype)
    y, scales = fp8.matmul(p.x, p.x_scales, weight, p.matrix.scales, p.gated, p.residual, p.dtype, tiling)
    return (y, scales) if p.gated else y


def _cublas_fp8(p: Product) -> Any:
    assert p.x_scales is not None and p.matrix.scales is not None
    y = fp8.matmul_cublas(p.x, p.x_scales, p.matrix.weight.view(p.x.dtype), p.matrix.scales, p.dtype)
    return fp8.quantize(y, None, 0.0, True) if p.gated else y if p.residual is None else p.residual + y


def _cublas_dequantized(p: Product) -> Any:
    y = functional.linear(p.x, quantized.dequantize(*p.matrix, p.dtype))
    return swiglu(y) if p.gated else y if p.residual is None else p.residual + y


@functools.cache
def has_block_scaled_cublas() -> bool:
    x, scales = torch.zeros(512, 512, device="cuda").to(torch.float8_e4m3fn), torch.ones(4, 512, device="cuda")
    with suppress(RuntimeError, NotImplementedError, ValueError):
        fp8.matmul_cublas(x, scales, x, scales[:, :4].contiguous(), torch.float16)
        return True
    return False
