"""Attention for a step of chunked prefill, in which running replies have a token each beside the prompts' chunks."""

import triton
import triton.language as tl

from compile.backends.kernels.flash import attend_contiguous
from compile.backends.kernels.paged_mma import attend_pages
from compile.backends.kernels.paged_tiles import attend_keys, merge, norm_and_rotate, store_heads, write_token
from runtime.package import columns

START, COUNT = tl.constexpr(columns.START), tl.constexpr(columns.COUNT)
LENGTH, PAGES = tl.constexpr(columns.LENGTH), tl.constexpr(columns.PAGES)
LANES = tl.constexpr(32)


@triton.jit
def write_kv_cache(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, rotated,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, KV_ROWS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Also writes the token's queries to `rotated`, after QK-norm and RoPE. It has the layout of qkv.

    FP8 is slow to widen for every tile of queries, so with such a cache its rounded keys and values go there too.
    """
    token, heads, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    wanted = heads < HEADS * GROUP
    q = norm_and_rotate(qkv, norm, cos, sin, token, heads, wanted, HEADS, GROUP, D, WIDTH, NORM, EPS)
    kv_heads, row = tl.arange(0, KV_ROWS), rotated + token * (HEADS * (GROUP + 2) * D) + dims
    key, value = write_token(qkv, norm, cos, sin, cache, tokens, token, kv_heads, HEADS, GROUP, D, WIDTH, NORM, EPS)
    tl.store(row + heads[:, None] * D, q, wanted[:, None] & (dims < D))
    if cache.dtype.element_ty == tl.uint8:
        at, valid = row + (HEADS * GROUP + kv_heads[:, None]) * D, (kv_heads[:, None] < HEADS) & (dims < D)
        tl.store(at, key.to(q.dtype), valid)
        tl.store(at + HEADS * D, value.to(q.dtype), valid)


@triton.jit
def _find_sequence(  # type: ignore[no-untyped-def]
    sequences, tile, first, APART: tl.constexpr, STRIDE: tl.constexpr, BATCH: tl.constexpr, SPAN: tl.constexpr
):  # fmt: skip
    """The last of LANES sequences, APART rows apart from `first` on, whose tiles begin at or before this one.

    A tile has SPAN tokens, and sequence n's begin at START // SPAN + n, which leaves enough for every sequence.
    """
    tl.static_assert(BATCH <= LANES * LANES)
    rows = first + tl.arange(0, LANES) * APART
    begins = tl.load(sequences + rows * STRIDE + START, rows < BATCH, 0) // SPAN + rows
    return first + (tl.sum(((begins <= tile) & (rows < BATCH)).to(tl.int32)) - 1) * APART


@triton.jit
def prefill_attention(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, rotated, sequences, splits, out, scales, size,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, STRIDE: tl.constexpr, SCALE: tl.constexpr,
    BATCH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPLITS: tl.constexpr, MEMBERS: tl.constexpr, HOPPER: tl.constexpr, REGISTERS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are tokens × one KV head's queries. One token would leave most of them empty, so with SPLITS, which
    is the number of warps, it goes to `paged_mma`.

    Single tokens lie first and are bound by memory, and prompts by arithmetic. So they take turns, and share each
    multiprocessor. A prompt's last rows take longest, so they go first.
    """
    span: tl.constexpr = ROWS // GROUP
    ROW: tl.constexpr = HEADS * (GROUP + 2) * D
    head, turn = tl.program_id(0), tl.program_id(1)
    tile = tl.where(turn % 2 == 0, tl.num_programs(1) - 1 - turn // 2, turn // 2)
    nearest = _find_sequence(sequences, tile, 0, LANES, STRIDE, BATCH, span) if BATCH > LANES else 0
    n = _find_sequence(sequences, tile, nearest, 1, STRIDE, BATCH, span)
    row = sequences + n * STRIDE
    start, count, length = tl.load(row + START), tl.load(row + COUNT), tl.load(row + LENGTH)
    first, dims = (tile - start // span - n) * span, tl.arange(0, WIDTH)
    if (n < BATCH - 1) & (first >= count):
        return
    if SPLITS:  # noqa: SIM102, as Triton leaves this branch out when it compiles.
        if (n < BATCH - 1) & (count == 1):
            top = (n * HEADS + head) * GROUP
            attend_pages(
                qkv, norm, cos, sin, cache, start, head, row + PAGES, 0, length, splits + top * SPLITS * (WIDTH + 4),
                HEADS, GROUP, D, NORM, EPS, SCALE, SPLITS, SPLITS, SPLITS, HOPPER,
            )  # fmt: skip
            tl.debug_barrier()
            group = tl.arange(0, MEMBERS)
            merged = merge(splits, top + group % GROUP, dims, WIDTH, SPLITS)
            store_heads(merged, out, scales, size, start, head * GROUP + group, dims, group < GROUP, HEADS * GROUP, D)
            return

    members = tl.arange(0, ROWS)
    own, heads, inside = first + members // GROUP, head * GROUP + members % GROUP, members < span * GROUP
    valid = (inside & (own < count))[:, None] & (dims[None, :] < D)
    chunk, cached, end = (
        rotated + start * ROW,
        length - count,
        tl.where(first < count, tl.minimum(first + span, count), 0),
    )
    q = tl.load(chunk + (own * ROW + heads * D)[:, None] + dims[None, :], valid, 0.0)
    acc, row_sum = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    row_max, pages = row_sum - 1e30, row + PAGES
    if cache.dtype.element_ty == tl.uint8:
        keys, full_end = chunk + (HEADS * GROUP + head) * D, tl.minimum(first + 1, end) // KEYS * KEYS
        acc, row_sum, row_max = attend_keys(
            acc, row_sum, row_max, q, members * 0 + cached - 1, cache, head, pages, 0, tl.where(end > 0, cached, 0),
            KEYS, HEADS, D, WIDTH, KEYS, SCALE, True, HOPPER,
        )  # fmt: skip
        for EDGE in tl.static_range(2):
            acc, row_sum, row_max = attend_contiguous(
                acc, row_sum, row_max, q, own, keys, keys + HEADS * D, ROW, ROW, pages, full_end * EDGE,
                end if EDGE else full_end, 0, end, SCALE, D, WIDTH, KEYS, EDGE, EDGE, False,
            )  # fmt: skip
    else:
        stop = tl.where(end > 0, cached + end, 0)
        full_end = tl.minimum(cached + first + 1, stop) // KEYS * KEYS
        for EDGE in tl.static_range(2):
            acc, row_sum, row_max = attend_keys(
                acc, row_sum, row_max, q, cached + own, cache, head, pages, full_end * EDGE, stop if EDGE else full_end,
                KEYS, HEADS, D, WIDTH, KEYS, SCALE, EDGE, HOPPER,
            )  # fmt: skip
    attended = tl.where(valid, acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None], 0.0)
    last = tl.where(n == BATCH - 1, size - start, count)  # The last sequence also zeroes the padding.
    store_heads(attended, out, scales, size, start + own, heads, dims, inside & (own < last), HEADS * GROUP, D)
