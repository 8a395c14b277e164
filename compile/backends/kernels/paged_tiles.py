"""What the paged attention kernels share: a step's own queries, keys and values, online softmax, and the result.

HEADS counts the KV heads, each of which has GROUP queries. WIDTH is a head's D, padded to a power of two.
"""

import triton
import triton.language as tl

from compile.backends.kernels.fp8 import round_groups
from compile.backends.kernels.kv_cache import PAGE, read_entries, write_entries
from runtime.package import columns

CACHE_SLOT, TOKEN_COLUMNS = tl.constexpr(columns.CACHE_SLOT), tl.constexpr(columns.TOKEN_COLUMNS)


@triton.jit
def norm_and_rotate(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, token, heads, wanted,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """Some of a token's heads, a row each, after QK-norm and RoPE. The keys' come after the queries'."""
    dims, rows = tl.arange(0, WIDTH)[None, :], heads[:, None] * D
    valid, other = wanted[:, None] & (dims < D), tl.where(dims < D // 2, dims + D // 2, dims - D // 2)
    source = qkv + token * (HEADS * (GROUP + 2) * D) + rows
    x, partner = tl.load(source + dims, valid, 0.0).to(tl.float32), tl.load(source + other, valid, 0.0).to(tl.float32)
    angle = token * (D // 2) + dims % (D // 2)
    along, across = tl.load(cos + angle), tl.load(sin + angle) * tl.where(dims < D // 2, -1.0, 1.0)
    if NORM:
        gain, partner_gain = tl.load(norm + rows + dims, valid, 0.0), tl.load(norm + rows + other, valid, 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + EPS)[:, None]
        x, partner = x * scale * gain.to(tl.float32), partner * scale * partner_gain.to(tl.float32)
    return (x * along + partner * across).to(qkv.dtype.element_ty)


@triton.jit
def write_token(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, token, heads,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """Stores these KV heads' keys and values, and returns them with the cache's rounding. The value of padding is 0."""
    dims, slot = tl.arange(0, WIDTH)[None, :], tl.load(tokens + token * TOKEN_COLUMNS + CACHE_SLOT).to(tl.int64)
    own, wanted = HEADS * GROUP + heads, heads < HEADS
    values = qkv + (token * HEADS * (GROUP + 2) + HEADS + own[:, None]) * D + dims
    value = tl.load(values, wanted[:, None] & (dims < D), 0.0)
    key = norm_and_rotate(qkv, norm, cos, sin, token, own, wanted, HEADS, GROUP, D, WIDTH, NORM, EPS)
    key = write_entries(cache, slot, heads, wanted & (slot >= 0), key.to(tl.float32), HEADS, D, WIDTH)
    value = write_entries(cache, slot, HEADS + heads, wanted & (slot >= 0), value.to(tl.float32), HEADS, D, WIDTH)
    return key, tl.where(slot >= 0, value, 0.0)


@triton.jit
def attend_keys(  # type: ignore[no-untyped-def]
    acc, row_sum, row_max, q, last_key, cache, head, pages, start, stop, step,
    HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    SCALE: tl.constexpr, EDGE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """Online softmax over tiles of cached keys. With EDGE, a tile may cross `stop` or a row's `last_key`."""
    SCALED: tl.constexpr = cache.dtype.element_ty == tl.uint8
    for first in tl.range(start, stop, step):
        keys = first + tl.arange(0, KEYS)
        page = tl.load(pages + keys // PAGE, keys < stop, 0).to(tl.int64)
        slots = page * PAGE + keys % PAGE
        # Slots past the end hold another request's data, which may be NaN.
        k, k_scales = read_entries(cache, slots, head, keys < stop, q.dtype, HEADS, D, WIDTH, EDGE, NATIVE)
        v, v_scales = read_entries(cache, slots, HEADS + head, keys < stop, q.dtype, HEADS, D, WIDTH, EDGE, NATIVE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SCALED:
            scores *= k_scales[None, :]
        if EDGE:
            scores = tl.where(keys[None, :] <= last_key[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        if SCALED:
            weights *= v_scales[None, :]
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_sum, row_max


@triton.jit
def merge(splits, rows, dims, WIDTH: tl.constexpr, SPLITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """[rows, dims]. Each row of `splits` has SPLITS partial results, each followed by its log-sum-exp in 16 bytes."""
    at = splits + (rows[None, :] * SPLITS + tl.arange(0, SPLITS)[:, None]) * (WIDTH + 4)
    values, lse = tl.load(at[:, :, None] + dims[None, None, :]), tl.load(at + WIDTH)
    weights = tl.exp2(lse - tl.max(lse, 0)[None, :])
    return tl.sum(values * (weights / tl.sum(weights, 0)[None, :])[:, :, None], 0)


@triton.jit
def store_heads(  # type: ignore[no-untyped-def]
    attended, out, scales, size, tokens, heads, dims, wanted, QUERIES: tl.constexpr, D: tl.constexpr
):  # fmt: skip
    """A row for each of these tokens' heads. In FP8, a head is one group of the next product's inputs."""
    if out.dtype.element_ty == tl.float8e4nv:
        attended, scale = round_groups(attended)
        tl.store(scales + heads * size + tokens, scale, wanted)
    at = out + (tokens * QUERIES + heads)[:, None] * D + dims[None, :]
    tl.store(at, attended.to(out.dtype.element_ty), wanted[:, None] & (dims[None, :] < D))
