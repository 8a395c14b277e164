"""Reads a matrix as a package stores it: plain, or in one of the layouts of `compile.formats`.

Codes become numbers through their bits alone. A GPU converts integers to floats slowly, and an Orin has no FP8.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.formats import integers

KINDS = ("plain", "int8", "int4", "fp8")
PLAIN, INT8, INT4, FP8 = map(tl.constexpr, range(len(KINDS)))
ZERO_MASK = tl.constexpr(integers.ZERO_MASK)
_WORDS = 256


@triton.jit
def read_scale(  # type: ignore[no-untyped-def]
    scales, outputs, inputs, real, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr
):  # fmt: skip
    """And the zero point."""
    if KIND == FP8:
        scale, zero = tl.load(scales + outputs // GROUP * (K // GROUP) + inputs // GROUP, real, 0.0), 0.0
    else:
        word = tl.load(scales + outputs * (K // GROUP) + inputs // GROUP, real, 0)
        scale = (word & (-1 - ZERO_MASK)).to(tl.float32, bitcast=True)
        zero = ((word & ZERO_MASK) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return scale, zero


@triton.jit
def decode(codes, scale, zero, KIND: tl.constexpr, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """From int16 codes. An FP8 one is an FP16 with a shorter exponent, and a whole one goes under FP16's 1024."""
    if KIND == FP8:
        values, scale = (((codes & 127) << 7) | ((codes & 128) << 8)).to(tl.float16, bitcast=True), scale * 256
    else:
        values = (codes | 0x6400).to(tl.float16, bitcast=True) - (zero + 1024).to(tl.float16)
    return values * scale.to(tl.float16) if dtype == tl.float16 else (values.to(tl.float32) * scale).to(dtype)


@triton.jit
def expand_words(  # type: ignore[no-untyped-def]
    codes, scales, out, N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr
):  # fmt: skip
    SPAN: tl.constexpr = 16 if KIND == INT4 else 8
    words = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[:, None]
    within, real = tl.arange(0, SPAN)[None, :], words < N * (K // SPAN)
    word = tl.load(codes.to(tl.pointer_type(tl.int64)) + words, real, 0, eviction_policy="evict_first")
    half = (word >> (within % 8 // 4 * 32).to(tl.int64)).to(tl.int32) >> (within // 8 * 4)
    values = ((half >> (within % 4 * 8)) & (15 if KIND == INT4 else 255)).to(tl.int16)
    scale, zero = read_scale(scales, words // (K // SPAN), words % (K // SPAN) * SPAN, real, K, KIND, GROUP)
    tl.store(out + words * SPAN + within, decode(values, scale, zero, KIND, out.dtype.element_ty), real)


def launch(function: Any, codes: Tensor, scales: Tensor, kind: str, group: int, dtype: torch.dtype) -> Tensor:
    n, k = codes.shape[0], codes.shape[1] * (2 if kind == "int4" else 1)
    out = torch.empty((n, k), dtype=dtype, device=codes.device)
    grid = (-(-codes.numel() // (8 * _WORDS)),)
    function[grid](codes, scales, out, N=n, K=k, KIND=KINDS.index(kind), GROUP=group, WORDS=_WORDS)
    return out


@triton_op("stillframe::expand", mutates_args=())
def expand(codes: Tensor, scales: Tensor, kind: str, group: int, dtype: torch.dtype) -> Tensor:
    """The whole matrix, for one product of many rows."""
    return launch(wrap_triton(expand_words), codes, scales, kind, group, dtype)
