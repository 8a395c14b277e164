"""Writes and reads the keys and values of a cache, in either layout of `runtime.backends.operators.cache`.

A place has an entry for each head's key, and then one for each value. FP8 goes through bits, as an Orin lacks it.
"""

import triton
import triton.language as tl

from runtime.backends.operators import cache as layout

SCALE_BYTES, PEAK_CODE = tl.constexpr(layout.SCALE_BYTES), tl.constexpr(layout.PEAK_CODE)
SMALLEST_PEAK, EXPONENT = tl.constexpr(layout.SMALLEST_PEAK), tl.constexpr(layout.EXPONENT)


@triton.jit
def _halves(codes):  # type: ignore[no-untyped-def]
    """An E4M3 code is an FP16 with a shorter exponent. This is its value over 256."""
    return ((codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)


@triton.jit
def _scales(cache, places, entry, HEADS: tl.constexpr, D: tl.constexpr):  # type: ignore[no-untyped-def]
    words = cache.to(tl.pointer_type(tl.float32))
    return words + places * (HEADS * (D + SCALE_BYTES) // 2) + HEADS * D // 2 + entry


@triton.jit
def write_entry(  # type: ignore[no-untyped-def]
    cache, place, entry, x, HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Returns x [WIDTH] as the cache holds it, in FP32. A negative place is not written."""
    dims = tl.arange(0, WIDTH)
    real = (place >= 0) & (dims < D)
    if cache.dtype.element_ty == tl.uint8:
        exponent = tl.max(x.to(tl.int32, bitcast=True) & EXPONENT)  # On the bits, so that a NaN is not skipped.
        scale = tl.maximum(exponent.to(tl.float32, bitcast=True), SMALLEST_PEAK) / PEAK_CODE
        # With E4M3's bias, a code is the float32's leading bits, subnormals included. Ties round to even.
        bits = (tl.abs(x) / scale * 2.0**-120).to(tl.int32, bitcast=True)
        codes = (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 & 127) | tl.where(x < 0, 128, 0)).to(tl.uint8)
        tl.store(cache + place * (2 * HEADS * (D + SCALE_BYTES)) + entry * D + dims, codes, real)
        tl.store(_scales(cache, place, entry, HEADS, D), scale, place >= 0)
        x = _halves(codes).to(tl.float32) * (256 * scale)
    else:
        tl.store(cache + (place * 2 * HEADS + entry) * D + dims, x.to(cache.dtype.element_ty), real)
    return x


@triton.jit
def read_entries(  # type: ignore[no-untyped-def]
    cache, places, entry, wanted, dtype: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """[places, WIDTH], and from an FP8 cache what to multiply each row by. With EDGE, rows not wanted are 0."""
    SCALED: tl.constexpr = cache.dtype.element_ty == tl.uint8
    dims = tl.arange(0, WIDTH)[None, :]
    at = cache + places[:, None] * (2 * HEADS * (D + SCALE_BYTES * SCALED)) + entry * D + dims
    tile = tl.load(at, wanted[:, None] & (dims < D), 0) if EDGE or D != WIDTH else tl.load(at)
    scales = 1.0
    if SCALED:
        tile, scales = _halves(tile).to(dtype), 256 * tl.load(_scales(cache, places, entry, HEADS, D), wanted, 0.0)
    return tile, scales
