"""Split-KV attention for a step in which each sequence has one token.

A sequence's cached keys go round-robin to all of its splits but the last, which writes the new token to the cache and
attends to that alone. `merge_splits` then combines them.
"""

import triton
import triton.language as tl

from compile.backends.kernels.overlap import begin, wait
from compile.backends.kernels.paged_mma import attend_pages
from compile.backends.kernels.paged_tiles import attend_keys, merge, norm_and_rotate, store_heads, write_token
from runtime.package import columns

LENGTH, PAGES = tl.constexpr(columns.LENGTH), tl.constexpr(columns.PAGES)


@triton.jit
def _store_split(  # type: ignore[no-untyped-def]
    split, acc, lse, members, GROUP: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr
):  # fmt: skip
    at = split + members * (SPLITS * (WIDTH + 4))
    tl.store(at + WIDTH, lse, members < GROUP)
    tl.store(at[:, None] + tl.arange(0, WIDTH)[None, :], acc, members[:, None] < GROUP)


@triton.jit
def _attend_new_token(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, split, n, head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    members, own = tl.arange(0, ROWS), head + tl.arange(0, 1)
    q = norm_and_rotate(
        qkv, norm, cos, sin, n, head * GROUP + members, members < GROUP, HEADS, GROUP, D, WIDTH, NORM, EPS
    )
    key, value = write_token(qkv, norm, cos, sin, cache, tokens, n, own, HEADS, GROUP, D, WIDTH, NORM, EPS)
    _store_split(split, value, tl.sum(q.to(tl.float32) * key, 1) * SCALE, members, GROUP, WIDTH, SPLITS)


@triton.jit
def decode_pages(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, sequences, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, STRIDE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program is one warp of `paged_mma`."""
    begin(HOPPER)
    head, index, n = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, split = sequences + n * STRIDE, splits + ((n * HEADS + head) * GROUP * SPLITS + index) * (WIDTH + 4)
    if index < SPLITS - 1:
        attend_pages(
            qkv, norm, cos, sin, cache, n, head, row + PAGES, index, tl.load(row + LENGTH) - 1, split,
            HEADS, GROUP, D, NORM, EPS, SCALE, SPLITS, SPLITS - 1, 1, HOPPER,
        )  # fmt: skip
    else:
        wait(HOPPER)
        _attend_new_token(
            qkv, norm, cos, sin, cache, tokens, split, n, head, HEADS, GROUP, D, WIDTH, NORM, EPS, SCALE, ROWS, SPLITS
        )


@triton.jit
def decode_tiles(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, tokens, sequences, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, STRIDE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, HOPPER: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """For the types and heads that `paged_mma` does not take."""
    begin(HOPPER)
    head, index, n = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, split = sequences + n * STRIDE, splits + ((n * HEADS + head) * GROUP * SPLITS + index) * (WIDTH + 4)
    cached, members = tl.load(row + LENGTH) - 1, tl.arange(0, ROWS)
    wait(HOPPER)
    if index < SPLITS - 1:
        q = norm_and_rotate(
            qkv, norm, cos, sin, n, head * GROUP + members, members < GROUP, HEADS, GROUP, D, WIDTH, NORM, EPS
        )
        acc, row_sum = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
        acc, row_sum, row_max = attend_keys(
            acc, row_sum, row_sum - 1e30, q, members * 0 + cached - 1, cache, head, row + PAGES,
            index * KEYS, cached, (SPLITS - 1) * KEYS, HEADS, D, WIDTH, KEYS, SCALE, True, HOPPER,
        )  # fmt: skip
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        _store_split(split, acc / row_sum[:, None], row_max + tl.log2(row_sum), members, GROUP, WIDTH, SPLITS)
    else:
        _attend_new_token(
            qkv, norm, cos, sin, cache, tokens, split, n, head, HEADS, GROUP, D, WIDTH, NORM, EPS, SCALE, ROWS, SPLITS
        )


@triton.jit
def merge_splits(  # type: ignore[no-untyped-def]
    splits, out, scales, size,
    QUERIES: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """A program takes DIMS of a query head's dimensions."""
    begin(HOPPER)
    head, dims, n = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * DIMS + tl.arange(0, DIMS), tl.program_id(2)
    wait(HOPPER)
    merged = merge(splits, n * QUERIES + head, dims, WIDTH, SPLITS)
    store_heads(merged, out, scales, size, n, head, dims, head >= 0, QUERIES, D)
