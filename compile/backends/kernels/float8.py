"""A product on FP8 tensor cores, with a scale for each 128 inputs of a token and each 128 × 128 of the weight.

It needs SM 8.9. cuBLAS has a faster one for SM 9.0 alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.formats import fp8

_TOKENS, _GROUPS = 64, 16
LARGEST = tl.constexpr(fp8.LARGEST)
BLOCK, TOKENS = tl.constexpr(fp8.BLOCK), tl.constexpr(_TOKENS)


@triton.jit
def round_row(  # type: ignore[no-untyped-def]
    x, norm, codes, scales, rows,
    K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Rounds a token's values, after the norm or the gate that comes before the layer. A norm needs the whole row."""
    token, groups = tl.program_id(0), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inputs = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    row, real = x + token.to(tl.int64) * (2 * K if GATED else K) + inputs, inputs < K
    values = tl.load(row, real, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(row + K, real, 0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values) / K + EPS) * tl.load(norm + inputs, real, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / LARGEST
    tl.store(codes + token * K + inputs, (values * (1 / scale)[:, None]).to(tl.float8e4nv), real)
    tl.store(scales + groups * rows + token, scale, groups < K // BLOCK)


@triton_op("stillframe::round_float8", mutates_args=())
def round_float8(x: Tensor, norm: Tensor | None, eps: float, gated: bool) -> tuple[Tensor, Tensor]:
    """The codes, and their scales as [K / 128, rows]."""
    rows, k = x.shape[0], x.shape[1] // (1 + gated)
    codes = torch.empty((rows, k), dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty((k // fp8.BLOCK, rows), dtype=torch.float32, device=x.device)
    groups = _GROUPS if norm is None else triton.next_power_of_2(k // fp8.BLOCK)
    wrap_triton(round_row)[rows, -(-k // (groups * fp8.BLOCK))](
        x, x if norm is None else norm, codes, scales, rows,
        K=k, EPS=eps, NORM=norm is not None, GATED=gated, GROUPS=groups,
    )  # fmt: skip
    return codes, scales


@triton.jit
def product(x, x_scales, weight, scales, out, rows, N: tl.constexpr, K: tl.constexpr):  # type: ignore[no-untyped-def]
    tokens, within = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, BLOCK)
    outputs, read = tl.program_id(1) * BLOCK + within, tl.minimum(tokens, rows - 1)
    y = tl.zeros((TOKENS, BLOCK), tl.float32)
    for block in tl.range(0, K // BLOCK):
        values = tl.load(x + read[:, None] * K + block * BLOCK + within[None, :])
        tile = tl.load(weight + outputs[None, :] * K + block * BLOCK + within[:, None])
        scale = tl.load(x_scales + block * rows + read) * tl.load(scales + tl.program_id(1) * (K // BLOCK) + block)
        y += tl.dot(values, tile) * scale[:, None]
    tl.store(out + tokens[:, None] * N + outputs[None, :], y.to(out.dtype.element_ty), tokens[:, None] < rows)


def launch(function: Any, x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`x_scales` is [K / 128, rows]."""
    rows, (n, k) = x.shape[0], weight.shape
    out = torch.empty((rows, n), dtype=dtype, device=x.device)
    function[(rows + _TOKENS - 1) // _TOKENS, n // fp8.BLOCK](x, x_scales, weight, scales, out, rows, N=n, K=k)
    return out


@triton_op("stillframe::float8", mutates_args=())
def float8(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return launch(wrap_triton(product), x, x_scales, weight, scales, dtype)


def cublas(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x, weight.t(), x_scales.t(), scales.t(), out_dtype=dtype)
