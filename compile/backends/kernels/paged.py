"""Attention over the paged KV cache, from the raw output of the QKV projection.

These kernels also apply QK-norm and RoPE, and write the cache. Their work follows the tokens present, not the bucket.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels import eager_options
from compile.backends.kernels.kv_cache import read_entries, write_entry
from compile.backends.kernels.overlap import begin, has_hopper, wait
from compile.backends.kernels.paged_mma import attend_pages
from compile.config.buckets import FEW_ROWS
from runtime.package import columns

Tilings = tuple[list[int], list[int]]
"""`launch`'s `prefill` and `decode`."""

PAGE, CACHE_SLOT, TOKEN_COLUMNS = (
    tl.constexpr(columns.PAGE),
    tl.constexpr(columns.CACHE_SLOT),
    tl.constexpr(columns.TOKEN_COLUMNS),
)
START, COUNT = tl.constexpr(columns.START), tl.constexpr(columns.COUNT)
LENGTH, PAGES = tl.constexpr(columns.LENGTH), tl.constexpr(columns.PAGES)


@triton.jit
def _norm_and_rotate(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, token, head, members,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """The GROUP queries of one KV head and then its key, a row each, after QK-norm and RoPE."""
    dims = tl.arange(0, WIDTH)[None, :]
    heads = tl.where(members < GROUP, head * GROUP + members, HEADS * GROUP + head)[:, None] * D
    valid = (members[:, None] <= GROUP) & (dims < D)
    other = tl.where(dims < D // 2, dims + D // 2, dims - D // 2)
    source = qkv + token * (HEADS * (GROUP + 2) * D) + heads
    x, partner = tl.load(source + dims, valid, 0.0).to(tl.float32), tl.load(source + other, valid, 0.0).to(tl.float32)
    angle = token * (D // 2) + dims % (D // 2)
    along, across = tl.load(cos + angle), tl.load(sin + angle) * tl.where(dims < D // 2, -1.0, 1.0)
    if NORM:
        gain, partner_gain = tl.load(norm + heads + dims, valid, 0.0), tl.load(norm + heads + other, valid, 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + EPS)[:, None]
        x, partner = x * scale * gain.to(tl.float32), partner * scale * partner_gain.to(tl.float32)
    return (x * along + partner * across).to(qkv.dtype.element_ty)


@triton.jit
def _write_kv(  # type: ignore[no-untyped-def]
    qkv, cache, tokens, rotated, token, head, members,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Stores a token's key and value, and returns them with the cache's rounding. The value of padding is 0."""
    dims = tl.arange(0, WIDTH)
    slot = tl.load(tokens + token * TOKEN_COLUMNS + CACHE_SLOT).to(tl.int64)
    valid = (slot >= 0) & (dims < D)
    key = tl.sum(tl.where(members[:, None] == GROUP, rotated.to(tl.float32), 0.0), 0)
    value = tl.load(qkv + (token * HEADS * (GROUP + 2) + HEADS * (GROUP + 1) + head) * D + dims, dims < D, 0.0)
    key = write_entry(cache, slot, head, key, HEADS, D, WIDTH)
    return key, tl.where(valid, write_entry(cache, slot, HEADS + head, value.to(tl.float32), HEADS, D, WIDTH), 0.0)


@triton.jit
def _attend_keys(  # type: ignore[no-untyped-def]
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
def decode_attention(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, sequences, splits, lses,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, STRIDE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, MIXED: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Split-KV decoding. Tiles of cached keys go round-robin to all splits but the last, which has the new token.

    Tiles of one page go to `paged_mma`. In a MIXED step, this takes the sequences that have one token.
    """
    begin(HOPPER)
    head, split, n = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, dims, row, token = tl.arange(0, ROWS), tl.arange(0, WIDTH), sequences + n * STRIDE, n
    cached, first = tl.load(row + LENGTH) - 1, (n * HEADS + head) * GROUP * SPLITS + split
    if MIXED:
        token = tl.load(row + START)
        if tl.load(row + COUNT) != 1:
            return
    if (KEYS == PAGE) & (split < SPLITS - 1):
        if KEYS == PAGE:
            attend_pages(
                qkv + (token * HEADS * (GROUP + 2) + head * GROUP) * D, norm + head * GROUP * D, cos + token * (D // 2),
                sin + token * (D // 2), cache, head, row + PAGES, split, cached, splits + first * D, lses + first,
                HEADS, GROUP, D, NORM, EPS, SCALE, SPLITS, HOPPER,
            )  # fmt: skip
    else:
        wait(HOPPER)
        q = _norm_and_rotate(qkv, norm, cos, sin, token, head, members, HEADS, GROUP, D, WIDTH, NORM, EPS)
        acc, lse = tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), -1e30, tl.float32)
        if (KEYS == PAGE) | (split == SPLITS - 1):
            key, value = _write_kv(qkv, cache, tokens, q, token, head, members, HEADS, GROUP, D, WIDTH)
            acc += value[None, :]
            lse = tl.sum(q.to(tl.float32) * key[None, :], 1) * SCALE
        elif KEYS != PAGE:
            acc, row_sum, row_max = _attend_keys(
                acc, tl.zeros((ROWS,), tl.float32), lse, q, members * 0 + cached - 1, cache, head, row + PAGES,
                split * KEYS, cached, (SPLITS - 1) * KEYS, HEADS, D, WIDTH, KEYS, SCALE, True, HOPPER,
            )  # fmt: skip
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
            acc, lse = acc / row_sum[:, None], row_max + tl.log2(row_sum)
        at = first + members * SPLITS
        tl.store(lses + at, lse, members < GROUP)
        tl.store(splits + at[:, None] * WIDTH + dims[None, :], acc, members[:, None] < GROUP)


@triton.jit
def merge_splits(  # type: ignore[no-untyped-def]
    splits, lses, sequences, out, QUERIES: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    SPLITS: tl.constexpr, DIMS: tl.constexpr, MIXED: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program takes DIMS of a query head's dimensions."""
    begin(HOPPER)
    head, dims, n = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS), tl.program_id(2)
    at, token = (n * QUERIES + head) * SPLITS + tl.arange(0, SPLITS), n
    if MIXED:
        token = tl.load(sequences + n * STRIDE + START)
        if tl.load(sequences + n * STRIDE + COUNT) != 1:
            return
    wait(HOPPER)
    values, lse = tl.load(splits + at[:, None] * WIDTH + dims[None, :]), tl.load(lses + at)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * QUERIES + head) * D + dims, merged.to(out.dtype.element_ty), dims < D)


@triton.jit
def write_kv_cache(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, queries,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    rotated = _norm_and_rotate(qkv, norm, cos, sin, token, head, members, HEADS, GROUP, D, WIDTH, NORM, EPS)
    _write_kv(qkv, cache, tokens, rotated, token, head, members, HEADS, GROUP, D, WIDTH)
    at = queries + ((token * HEADS + head) * GROUP + members[:, None]) * D + dims
    tl.store(at, rotated, (members[:, None] < GROUP) & (dims < D))


@triton.jit
def prefill_attention(  # type: ignore[no-untyped-def]
    queries, cache, sequences, out, size,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    SCALE: tl.constexpr, BATCH: tl.constexpr, SEARCH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SINGLES: tl.constexpr, NATIVE: tl.constexpr, REGISTERS: tl.constexpr,
):  # fmt: skip
    """Chunked prefill. A tile's rows are tokens × one KV head's queries. It leaves out sequences of one token, unless
    it takes SINGLES too.
    """
    span: tl.constexpr = ROWS // GROUP
    # A prompt's last rows take longest, so they go first.
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    if SINGLES:  # They lie first and are bound by memory, so they take turns with the prompts, which are not.
        tile = tl.where(
            tl.program_id(1) % 2 == 0, tl.num_programs(1) - 1 - tl.program_id(1) // 2, tl.program_id(1) // 2
        )
    # Sequence n's tiles begin at START // span + n, which leaves enough for every sequence.
    every = tl.arange(0, SEARCH)
    firsts = tl.load(sequences + every * STRIDE + START, every < BATCH, 0) // span + every
    n = tl.sum(((firsts <= tile) & (every < BATCH)).to(tl.int32)) - 1
    row = sequences + n * STRIDE
    start, count, length = tl.load(row + START), tl.load(row + COUNT), tl.load(row + LENGTH)
    first = (tile - start // span - n) * span
    if (n < BATCH - 1) & ((first >= count) | ((count == 1) & (not SINGLES))):
        return
    members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    own = first + members // GROUP
    at = (((start + own) * HEADS + head) * GROUP + members % GROUP)[:, None] * D + dims
    inside = (members[:, None] < span * GROUP) & (dims < D)
    valid = inside & (own[:, None] < count)

    q = tl.load(queries + at, valid, 0.0)
    cached = length - count
    stop = tl.where(first < count, tl.minimum(cached + first + span, length), 0)
    full_end = tl.minimum(cached + first + 1, stop) // KEYS * KEYS
    acc, row_sum = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    row_max, pages, last_key = tl.full((ROWS,), -1e30, tl.float32), row + PAGES, cached + own
    acc, row_sum, row_max = _attend_keys(
        acc, row_sum, row_max, q, last_key, cache, head, pages, 0, full_end, KEYS,
        HEADS, D, WIDTH, KEYS, SCALE, False, NATIVE,
    )  # fmt: skip
    acc, row_sum, row_max = _attend_keys(
        acc, row_sum, row_max, q, last_key, cache, head, pages, full_end, stop, KEYS,
        HEADS, D, WIDTH, KEYS, SCALE, True, NATIVE,
    )  # fmt: skip
    attended = tl.where(valid, acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None], 0.0)
    last = tl.where(n == BATCH - 1, size - start, count)  # The last sequence also zeroes the padding.
    tl.store(out + at, attended.to(q.dtype), inside & (own[:, None] < last))


def launch(
    wrap: Callable[[Any], Any], qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor,
    tokens: Tensor, sequences: Tensor, prefill: list[int], decode: list[int],
) -> Tensor:  # fmt: skip
    """`prefill` is a tile's rows and keys, the warps, the stages, and a thread's most registers or 0. `decode` is the
    splits, a tile's keys, the warps and the stages. Either may be empty. With both, each takes its own sequences.
    """
    size, batch, heads, width = qkv.shape[0], sequences.shape[0], cache.shape[2], 2 * cos.shape[1]
    group, padded = qkv.shape[1] // (heads * width) - 2, max(16, triton.next_power_of_2(width))
    shape = {"HEADS": heads, "GROUP": group, "D": width, "WIDTH": padded}
    table = {"STRIDE": sequences.shape[1], "SCALE": math.log2(math.e) / math.sqrt(width)}
    rotary = {"NORM": norm is not None, "EPS": eps}
    inputs = (qkv, qkv if norm is None else norm, cos, sin, cache, tokens)
    members = triton.next_power_of_2(group + 1)
    out = torch.empty((size, heads * group * width), dtype=qkv.dtype, device=qkv.device)
    if prefill:
        rows, keys, warps, stages, registers = prefill
        queries = torch.empty_like(out)
        wrap(write_kv_cache)[size, heads](*inputs, queries, **shape, **rotary, ROWS=members, num_warps=1)
        kernel = wrap(prefill_attention)
        kernel[heads, size // (rows // group) + batch](
            queries, cache, sequences, out, size, **shape, **table, BATCH=batch,
            SEARCH=max(2, triton.next_power_of_2(batch)), ROWS=rows, KEYS=keys, SINGLES=not decode,
            NATIVE=has_hopper(qkv), REGISTERS=registers, num_warps=warps, num_stages=stages,
            **eager_options(kernel, maxnreg=registers),
        )  # fmt: skip
    if decode:
        splits, keys, warps, stages = decode
        mode = {"SPLITS": splits, "MIXED": bool(prefill), "HOPPER": has_hopper(qkv)}
        values = torch.empty((batch, heads * group, splits, padded), dtype=torch.float32, device=qkv.device)
        lses = torch.empty((batch, heads * group, splits), dtype=torch.float32, device=qkv.device)
        wrap(decode_attention)[heads, splits, batch](
            *inputs, sequences, values, lses, **shape, **rotary, **table, **mode,
            ROWS=members if keys == columns.PAGE else max(16, members), KEYS=keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        dims = min(padded, max(16, 1024 // splits))
        wrap(merge_splits)[heads * group, padded // dims, batch](
            values, lses, sequences, out, QUERIES=heads * group, D=width, WIDTH=padded, STRIDE=sequences.shape[1],
            DIMS=dims, **mode, num_warps=1,
        )  # fmt: skip
    return out


@triton_op("stillframe::paged", mutates_args=("cache",))
def paged(
    qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor, tokens: Tensor,
    sequences: Tensor, prefill: list[int], decode: list[int],
) -> Tensor:  # fmt: skip
    return launch(wrap_triton, qkv, norm, eps, cos, sin, cache, tokens, sequences, prefill, decode)


def tilings(qkv: Tensor, cache: Tensor, width: int, batch: int, decodes: bool, multiprocessors: int) -> list[Tilings]:
    """The candidates for autotuning. The last one runs on every supported GPU and version of Triton."""
    heads, fp8, wide = cache.shape[2], cache.dtype == torch.uint8, qkv.dtype == torch.float32
    group = qkv.shape[1] // (heads * width) - 2

    def splits(programs: int, most: int) -> int:
        """Enough to give every multiprocessor so many programs."""
        return min(most, 1 << (programs * multiprocessors // (heads * batch) | 2).bit_length() - 1)

    decode = [splits(4, 16), *([32, 4, 2] if wide else [64, 4, 3])]
    # A lane of `paged_mma` reads 16 aligned bytes at a time, and a slot of FP8 has two scales for each head.
    if (
        qkv.dtype == torch.float16
        and group <= 8
        and width in ((128,) if fp8 else (64, 128))
        and not (fp8 and heads % 2)
    ):
        decode = [max(splits(12, 32), 4), columns.PAGE, 1, 1]
    if decodes:
        return [([], decode)]
    if wide:
        return [([32, 32, 4, 2, 0], [])]
    # In a large batch, fewer registers let more programs read the cache at once. An FP8 cache prefers `paged_mma`.
    large: list[Tilings] = [([64, 32, 4, 3, 128], []), ([64, 64, 4, 2, 168], decode)]
    return [*(large if batch > FEW_ROWS else ()), ([64, 64, 4, 3, 0], [])]
