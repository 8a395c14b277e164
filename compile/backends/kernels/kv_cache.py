"""Reads and writes the entries of the KV cache.

A slot has an entry for each head's key, then one for each value, in either layout of `runtime.device.operators`. An
Orin has no FP8 instructions, so integer operations convert FP8 unless the GPU has NATIVE ones.
"""

import triton
import triton.language as tl

from runtime.device import operators as layout
from runtime.package import columns

PAGE = tl.constexpr(columns.PAGE)
SCALE_BYTES, PEAK_CODE = tl.constexpr(layout.SCALE_BYTES), tl.constexpr(layout.PEAK_CODE)
SMALLEST_PEAK, EXPONENT = tl.constexpr(layout.SMALLEST_PEAK), tl.constexpr(layout.EXPONENT)


@triton.jit
def _fp8_to_fp16(codes):  # type: ignore[no-untyped-def]
    """An E4M3 code is an FP16 with a shorter exponent. Returns its value divided by 256."""
    return ((codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)


@triton.jit
def _scales(cache, slots, entry, HEADS: tl.constexpr, D: tl.constexpr):  # type: ignore[no-untyped-def]
    words = cache.to(tl.pointer_type(tl.float32))
    return words + slots * (HEADS * (D + SCALE_BYTES) // 2) + HEADS * D // 2 + entry


@triton.jit
def write_entries(  # type: ignore[no-untyped-def]
    cache, slot, entries, wanted, x, HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Stores the wanted rows of x [entries, WIDTH], and returns it in FP32 with the cache's rounding."""
    dims, entry = tl.arange(0, WIDTH)[None, :], entries[:, None]
    valid = wanted[:, None] & (dims < D)
    if cache.dtype.element_ty == tl.uint8:
        # On the bits, so that a NaN is not skipped.
        exponent = tl.max(x.to(tl.int32, bitcast=True) & EXPONENT, 1, keep_dims=True)
        scale = tl.maximum(exponent.to(tl.float32, bitcast=True), SMALLEST_PEAK) / PEAK_CODE
        # With E4M3's bias, a code is the float32's leading bits, subnormals included. Ties round to even.
        bits = (tl.abs(x) / scale * 2.0**-120).to(tl.int32, bitcast=True)
        codes = (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 & 127) | tl.where(x < 0, 128, 0)).to(tl.uint8)
        tl.store(cache + slot * (2 * HEADS * (D + SCALE_BYTES)) + entry * D + dims, codes, valid)
        tl.store(_scales(cache, slot, entry, HEADS, D), scale, wanted[:, None])
        x = _fp8_to_fp16(codes).to(tl.float32) * (256 * scale)
    else:
        tl.store(cache + (slot * 2 * HEADS + entry) * D + dims, x.to(cache.dtype.element_ty), valid)
    return x


@triton.jit
def read_entries(  # type: ignore[no-untyped-def]
    cache, slots, entry, wanted, dtype: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """A tile [slots, WIDTH], and each row's scale if the cache is FP8. With EDGE, rows that are not wanted are 0."""
    SCALED: tl.constexpr = cache.dtype.element_ty == tl.uint8
    dims = tl.arange(0, WIDTH)[None, :]
    at = cache + slots[:, None] * (2 * HEADS * (D + SCALE_BYTES * SCALED)) + entry * D + dims
    tile = tl.load(at, wanted[:, None] & (dims < D), 0) if EDGE or D != WIDTH else tl.load(at)
    scales = 1.0
    if SCALED:
        scales = tl.load(_scales(cache, slots, entry, HEADS, D), wanted, 0.0)
        if NATIVE:
            tile = tile.to(tl.float8e4nv, bitcast=True).to(dtype)
        else:
            tile, scales = _fp8_to_fp16(tile).to(dtype), scales * 256
    return tile, scales
