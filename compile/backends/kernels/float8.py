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

_TOKENS = 64
BLOCK, TOKENS = tl.constexpr(fp8.BLOCK), tl.constexpr(_TOKENS)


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
