"""Reads quantized weights, in the layouts of `compile.weights.matrices`, and dequantizes a whole matrix for cuBLAS.

Codes become numbers through bit operations alone, as a GPU converts integers to floats slowly and an Orin has no FP8
instructions.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.weights import matrices

# The last two have the same codes, so `KIND >= FP8` tests for either.
KINDS = ("plain", "int8", "int4", "fp8", "fp8_rows")
PLAIN, INT8, INT4, FP8, FP8_ROWS = map(tl.constexpr, range(len(KINDS)))
ZERO_MASK = tl.constexpr(matrices.ZERO_MASK)
_WORDS = 256


@triton.jit
def find_scale(scales, outputs, inputs, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    """The address of these weights' scale."""
    if KIND == FP8:
        at = outputs // GROUP * (K // GROUP) + inputs // GROUP
    elif KIND == FP8_ROWS:
        at = outputs + inputs * 0  # The inputs give it a mask's shape.
    else:
        at = outputs * (K // GROUP) + inputs // GROUP
    return scales + at


@triton.jit
def split_scale(word):  # type: ignore[no-untyped-def]
    """An integer group's scale and zero point."""
    scale = (word & (-1 - ZERO_MASK)).to(tl.float32, bitcast=True)
    return scale, ((word & ZERO_MASK) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def read_scale(  # type: ignore[no-untyped-def]
    scales, outputs, inputs, valid, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr
):  # fmt: skip
    """The scale and the zero point of these weights."""
    scale, zero = tl.load(find_scale(scales, outputs, inputs, K, KIND, GROUP), valid, 0), 0.0
    if KIND < FP8:
        scale, zero = split_scale(scale)
    return scale, zero


@triton.jit
def decode(codes, scale, zero, KIND: tl.constexpr, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """Dequantizes int16 codes. FP8 is an FP16 with a shorter exponent, and an integer becomes the mantissa of 1024."""
    if KIND >= FP8:
        values, scale = (((codes & 127) << 7) | ((codes & 128) << 8)).to(tl.float16, bitcast=True), scale * 256
    else:
        values = (codes | 0x6400).to(tl.float16, bitcast=True) - (zero + 1024).to(tl.float16)
    return values * scale.to(tl.float16) if dtype == tl.float16 else (values.to(tl.float32) * scale).to(dtype)


@triton.jit
def dequantize_kernel(  # type: ignore[no-untyped-def]
    codes, scales, out, N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr
):  # fmt: skip
    SPAN: tl.constexpr = 16 if KIND == INT4 else 8
    words = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[:, None]
    within, valid = tl.arange(0, SPAN)[None, :], words < N * (K // SPAN)
    word = tl.load(codes.to(tl.pointer_type(tl.int64)) + words, valid, 0, eviction_policy="evict_first")
    half = (word >> (within % 8 // 4 * 32).to(tl.int64)).to(tl.int32) >> (within // 8 * 4)
    values = ((half >> (within % 4 * 8)) & (15 if KIND == INT4 else 255)).to(tl.int16)
    scale, zero = read_scale(scales, words // (K // SPAN), words % (K // SPAN) * SPAN, valid, K, KIND, GROUP)
    tl.store(out + words * SPAN + within, decode(values, scale, zero, KIND, out.dtype.element_ty), valid)


def launch_dequantize(
    function: Any, codes: Tensor, scales: Tensor, kind: str, group: int, dtype: torch.dtype
) -> Tensor:
    n, k = codes.shape[0], codes.shape[1] * (2 if kind == "int4" else 1)
    out = torch.empty((n, k), dtype=dtype, device=codes.device)
    grid = (-(-codes.numel() // (8 * _WORDS)),)
    function[grid](codes, scales, out, N=n, K=k, KIND=KINDS.index(kind), GROUP=group, WORDS=_WORDS)
    return out


@triton_op("stillframe::expand", mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, kind: str, group: int, dtype: torch.dtype) -> Tensor:
    """The whole matrix in `dtype`, for one product of many rows."""
    return launch_dequantize(wrap_triton(dequantize_kernel), codes, scales, kind, group, dtype)
