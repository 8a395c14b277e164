"""Attention over the paged cache, from the raw output of the QKV projection.

These kernels also norm and rotate queries and keys, and write the cache. Their work follows the tokens present.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.entries import read_entries, write_entry
from runtime.generation import columns

PAGE, PLACE, TOKEN_COLUMNS = (
    tl.constexpr(columns.PAGE),
    tl.constexpr(columns.PLACE),
    tl.constexpr(columns.TOKEN_COLUMNS),
)
START, COUNT = tl.constexpr(columns.START), tl.constexpr(columns.COUNT)
LENGTH, PAGES = tl.constexpr(columns.LENGTH), tl.constexpr(columns.PAGES)


@triton.jit
def _turned(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, token, head, members,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """A key head's queries and then its key, one in each row, normed and rotated."""
    dims = tl.arange(0, WIDTH)[None, :]
    heads = tl.where(members < GROUP, head * GROUP + members, HEADS * GROUP + head)[:, None] * D
    real = (members[:, None] <= GROUP) & (dims < D)
    other = tl.where(dims < D // 2, dims + D // 2, dims - D // 2)
    source = qkv + token * (HEADS * (GROUP + 2) * D) + heads
    x, partner = tl.load(source + dims, real, 0.0).to(tl.float32), tl.load(source + other, real, 0.0).to(tl.float32)
    angle = token * (D // 2) + dims % (D // 2)
    along, across = tl.load(cos + angle), tl.load(sin + angle) * tl.where(dims < D // 2, -1.0, 1.0)
    if NORM:
        gain, partner_gain = tl.load(norm + heads + dims, real, 0.0), tl.load(norm + heads + other, real, 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + EPS)[:, None]
        x, partner = x * scale * gain.to(tl.float32), partner * scale * partner_gain.to(tl.float32)
    return (x * along + partner * across).to(qkv.dtype.element_ty)


@triton.jit
def _write(  # type: ignore[no-untyped-def]
    qkv, cache, tokens, turned, token, head, members,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Puts a token's key and value in the cache, and returns them as it holds them. Padding's value is 0."""
    dims = tl.arange(0, WIDTH)
    place = tl.load(tokens + token * TOKEN_COLUMNS + PLACE).to(tl.int64)
    real = (place >= 0) & (dims < D)
    key = tl.sum(tl.where(members[:, None] == GROUP, turned.to(tl.float32), 0.0), 0)
    value = tl.load(qkv + (token * HEADS * (GROUP + 2) + HEADS * (GROUP + 1) + head) * D + dims, dims < D, 0.0)
    key = write_entry(cache, place, head, key, HEADS, D, WIDTH)
    return key, tl.where(real, write_entry(cache, place, HEADS + head, value.to(tl.float32), HEADS, D, WIDTH), 0.0)


@triton.jit
def _fold(  # type: ignore[no-untyped-def]
    acc, total, peak, q, sees, cache, head, pages, start, stop, step,
    HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    SCALE: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Folds tiles of keys into a running softmax. With EDGE, a tile may pass `stop`, or a row's last key in `sees`."""
    SCALED: tl.constexpr = cache.dtype.element_ty == tl.uint8
    for first in tl.range(start, stop, step):
        keys = first + tl.arange(0, KEYS)
        page = tl.load(pages + keys // PAGE, keys < stop, 0).to(tl.int64)
        places = page * PAGE + keys % PAGE
        # What lies past the end is another request's, and may hold a NaN.
        k, k_scales = read_entries(cache, places, head, keys < stop, q.dtype, HEADS, D, WIDTH, EDGE)
        v, v_scales = read_entries(cache, places, HEADS + head, keys < stop, q.dtype, HEADS, D, WIDTH, EDGE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SCALED:
            scores *= k_scales[None, :]
        if EDGE:
            scores = tl.where(keys[None, :] <= sees[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        if SCALED:
            weights *= v_scales[None, :]
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        peak = higher
    return acc, total, peak


@triton.jit
def attend_parts(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, sequences, parts, masses,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
    STRIDE: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """One new token a sequence. Its earlier keys are dealt out in tiles to all parts but the last, which is its own."""
    part, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    earlier = tl.load(sequences + token * STRIDE + LENGTH) - 1
    q = _turned(qkv, norm, cos, sin, token, head, members, HEADS, GROUP, D, WIDTH, NORM, EPS)
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    if part == PARTS - 1:
        key, value = _write(qkv, cache, tokens, q, token, head, members, HEADS, GROUP, D, WIDTH)
        acc += value[None, :]
        mass = tl.sum(q.to(tl.float32) * key[None, :], 1) * SCALE
    else:
        acc, total, peak = _fold(
            acc, tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), -1e30, tl.float32), q, members * 0 + earlier - 1,
            cache, head, sequences + token * STRIDE + PAGES, part * KEYS, earlier, (PARTS - 1) * KEYS,
            HEADS, D, WIDTH, KEYS, SCALE, True,
        )  # fmt: skip
        total = tl.where(total == 0, 1.0, total)
        acc, mass = acc / total[:, None], peak + tl.log2(total)
    at = ((token * HEADS + head) * GROUP + members) * PARTS + part
    tl.store(masses + at, mass, members < GROUP)
    tl.store(parts + at[:, None] * WIDTH + dims[None, :], acc, members[:, None] < GROUP)


@triton.jit
def join_parts(parts, masses, out, D: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):  # type: ignore[no-untyped-def]
    at, dims = tl.program_id(0) * PARTS + tl.arange(0, PARTS), tl.arange(0, WIDTH)
    values, mass = tl.load(parts + at[:, None] * WIDTH + dims[None, :]), tl.load(masses + at[:, None])
    weights = tl.exp2(mass - tl.max(mass))
    joined = tl.sum(values * weights, 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * D + dims, joined.to(out.dtype.element_ty), dims < D)


@triton.jit
def write_keys(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, queries,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    turned = _turned(qkv, norm, cos, sin, token, head, members, HEADS, GROUP, D, WIDTH, NORM, EPS)
    _write(qkv, cache, tokens, turned, token, head, members, HEADS, GROUP, D, WIDTH)
    at = queries + ((token * HEADS + head) * GROUP + members[:, None]) * D + dims
    tl.store(at, turned, (members[:, None] < GROUP) & (dims < D))


@triton.jit
def attend_runs(  # type: ignore[no-untyped-def]
    queries, cache, sequences, out, size,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    SCALE: tl.constexpr, BATCH: tl.constexpr, SEARCH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Any number of new tokens a sequence. A tile's rows are a few of its tokens by all the queries of a key head."""
    span: tl.constexpr = ROWS // GROUP
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)  # The last rows take longest.
    # Sequence n's tiles begin at START // span + n, which leaves each enough.
    every = tl.arange(0, SEARCH)
    firsts = tl.load(sequences + every * STRIDE + START, every < BATCH, 0) // span + every
    n = tl.sum(((firsts <= tile) & (every < BATCH)).to(tl.int32)) - 1
    row = sequences + n * STRIDE
    start, count, length = tl.load(row + START), tl.load(row + COUNT), tl.load(row + LENGTH)
    first = (tile - start // span - n) * span
    members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    own = first + members // GROUP
    at = (((start + own) * HEADS + head) * GROUP + members % GROUP)[:, None] * D + dims
    inside = (members[:, None] < span * GROUP) & (dims < D)
    real = inside & (own[:, None] < count)

    q = tl.load(queries + at, real, 0.0)
    earlier = length - count
    stop = tl.where(first < count, tl.minimum(earlier + first + span, length), 0)
    whole = tl.minimum(earlier + first + 1, stop) // KEYS * KEYS
    acc, total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    peak, pages, sees = tl.full((ROWS,), -1e30, tl.float32), row + PAGES, earlier + own
    acc, total, peak = _fold(
        acc, total, peak, q, sees, cache, head, pages, 0, whole, KEYS, HEADS, D, WIDTH, KEYS, SCALE, False
    )
    acc, total, peak = _fold(
        acc, total, peak, q, sees, cache, head, pages, whole, stop, KEYS, HEADS, D, WIDTH, KEYS, SCALE, True
    )
    attended = tl.where(real, acc / tl.where(total == 0, 1.0, total)[:, None], 0.0)
    last = tl.where(n == BATCH - 1, size - start, count)  # The last sequence clears the padding.
    tl.store(out + at, attended.to(q.dtype), inside & (own[:, None] < last))


def launch(
    wrap: Callable[[Any], Any], qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor,
    tokens: Tensor, sequences: Tensor, parts: int, tiling: list[int],
) -> Tensor:  # fmt: skip
    """With `parts`, each sequence has one token. `tiling` is the rows and keys in a tile, the warps and the stages."""
    rows, keys, warps, stages = tiling
    size, heads, width = qkv.shape[0], cache.shape[2], 2 * cos.shape[1]
    group, padded = qkv.shape[1] // (heads * width) - 2, max(16, triton.next_power_of_2(width))
    shape = {"HEADS": heads, "GROUP": group, "D": width, "WIDTH": padded}
    fold = {"STRIDE": sequences.shape[1], "SCALE": math.log2(math.e) / math.sqrt(width), "KEYS": keys}
    fold |= {"num_warps": warps, "num_stages": stages}
    turn = {"NORM": norm is not None, "EPS": eps}
    inputs = (qkv, qkv if norm is None else norm, cos, sin, cache, tokens)
    members = triton.next_power_of_2(group + 1)
    out = torch.empty((size, heads * group * width), dtype=qkv.dtype, device=qkv.device)
    if parts:
        values = torch.empty((size, heads * group, parts, padded), dtype=torch.float32, device=qkv.device)
        masses = torch.empty((size, heads * group, parts), dtype=torch.float32, device=qkv.device)
        wrap(attend_parts)[parts, heads, size](
            *inputs, sequences, values, masses, **shape, **turn, **fold, ROWS=max(rows, members), PARTS=parts
        )
        wrap(join_parts)[(size * heads * group,)](values, masses, out, D=width, WIDTH=padded, PARTS=parts)
        return out
    queries, batch = torch.empty_like(out), sequences.shape[0]
    wrap(write_keys)[size, heads](*inputs, queries, **shape, **turn, ROWS=members, num_warps=1)
    wrap(attend_runs)[heads, size // (rows // group) + batch](
        queries, cache, sequences, out, size, **shape, **fold,
        BATCH=batch, SEARCH=max(2, triton.next_power_of_2(batch)), ROWS=rows,
    )  # fmt: skip
    return out


@triton_op("stillframe::paged", mutates_args=("cache",))
def paged(
    qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor, tokens: Tensor,
    sequences: Tensor, parts: int, tiling: list[int],
) -> Tensor:  # fmt: skip
    return launch(wrap_triton, qkv, norm, eps, cos, sin, cache, tokens, sequences, parts, tiling)
