"""FlashAttention in Triton. Unlike the libraries' kernels, it takes a length or a tree mask and still skips blocks."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels import eager_options


@triton.jit
def attend_contiguous(  # type: ignore[no-untyped-def]
    acc, row_sum, row_max, q, rows, keys, values, key_stride, value_stride, ends, start, stop, gap, limit,
    SCALE: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    EDGE: tl.constexpr, CAUSAL: tl.constexpr, TREE: tl.constexpr,
):  # fmt: skip
    """Online softmax over keys `start` to `stop`. Without EDGE, all of them are below `limit` and need no mask.

    In a TREE, `gap` keys after the first block are skipped.
    """
    dims = tl.arange(0, WIDTH)
    for first in tl.range(start, stop - gap, KEYS):
        columns = first + tl.arange(0, KEYS)
        if TREE:
            columns += tl.where(first > start, gap, 0)
        key_at = keys + columns[:, None] * key_stride + dims[None, :]
        value_at = values + columns[:, None] * value_stride + dims[None, :]
        valid = (columns[:, None] < limit) & (dims[None, :] < D)
        k = tl.load(key_at, valid, 0.0) if EDGE or D != WIDTH else tl.load(key_at)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        v = tl.load(value_at, valid, 0.0) if EDGE or D != WIDTH else tl.load(value_at)
        if CAUSAL:
            scores = tl.where(columns[None, :] <= rows[:, None], scores, float("-inf"))
        elif EDGE:
            scores = tl.where(columns[None, :] < limit, scores, float("-inf"))
        if TREE:
            end = tl.load(ends + columns, columns < limit, 0)
            scores = tl.where(rows[:, None] < end[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_sum, row_max


@triton.jit
def _hidden_run(ends, stop, lowest, highest):  # type: ignore[no-untyped-def]
    """The first key whose branch ends before some of these rows, and the first from there on that any of them sees."""
    start, resume = stop, stop
    for first in range(0, stop, 1024):
        columns = first + tl.arange(0, 1024)
        end = tl.load(ends + columns, columns < stop, 0)
        start = tl.minimum(start, tl.min(tl.where(end <= highest, columns, stop)))
        resume = tl.minimum(resume, tl.min(tl.where((columns >= start) & (end > lowest), columns, stop)))
    return start, resume


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    queries, keys, values, out, length, ends, prefix_keys, prefix_values, indices, num_queries, tokens,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
    INDEXED: tl.constexpr, PREFIX: tl.constexpr, REGISTERS: tl.constexpr,
):  # fmt: skip
    head, top = tl.program_id(0), tl.program_id(2) * tokens  # Each of a batch's pictures has so many tokens.
    queries, keys, values = queries + top * Q_STRIDE, keys + top * K_STRIDE, values + top * V_STRIDE
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # Under a causal mask the last rows take longest.
    rows = first + tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    valid = (rows[:, None] < num_queries) & (dims[None, :] < D)
    q = tl.load(queries + rows[:, None] * Q_STRIDE + head * D + dims[None, :], valid, 0.0)
    kv_offset = head // GROUP * D
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), -1e30, tl.float32)  # Finite, as a row's first blocks may be wholly masked.

    limit, gap = tokens, 0
    if CAUSAL:
        lowest, stop = first, tl.minimum(first + ROWS, tokens)
        if INDEXED:  # The mask goes by each query's place among the keys.
            rows = tl.load(indices + tl.minimum(rows, num_queries - 1))
            lowest, stop = tl.min(rows), tl.max(rows) + 1
        full_end = lowest // KEYS * KEYS
        if MASKED:  # The keys that these rows share need no mask, and those of earlier branches are not read.
            shared, resume = _hidden_run(ends, stop, lowest, stop - 1)
            full_end = tl.minimum(full_end, shared // KEYS * KEYS)
            gap = tl.maximum(tl.minimum(resume, lowest) // KEYS * KEYS - full_end - KEYS, 0)
        if PREFIX:
            prefix_length = tl.load(length)
            acc, row_sum, row_max = attend_contiguous(
                acc, row_sum, row_max, q, rows, prefix_keys + kv_offset, prefix_values + kv_offset,
                HEADS // GROUP * D, HEADS // GROUP * D, ends, 0, prefix_length, 0, prefix_length,
                SCALE, D, WIDTH, KEYS, True, False, False,
            )  # fmt: skip
    else:
        if MASKED:
            limit = tl.load(length)
        full_end = limit // KEYS * KEYS
        stop = limit
    acc, row_sum, row_max = attend_contiguous(
        acc, row_sum, row_max, q, rows, keys + kv_offset, values + kv_offset, K_STRIDE, V_STRIDE, ends,
        0, full_end, 0, limit, SCALE, D, WIDTH, KEYS, False, False, False,
    )  # fmt: skip
    acc, row_sum, row_max = attend_contiguous(
        acc, row_sum, row_max, q, rows, keys + kv_offset, values + kv_offset, K_STRIDE, V_STRIDE, ends,
        full_end, stop, gap, limit, SCALE, D, WIDTH, KEYS, True, CAUSAL, CAUSAL and MASKED,
    )  # fmt: skip
    result = (acc / row_sum[:, None]).to(q.dtype)
    own = top + first + tl.arange(0, ROWS)
    tl.store(out + own[:, None] * (HEADS * D) + head * D + dims[None, :], result, valid)


def launch(
    function: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: list[Tensor],
    causal: bool,
    tiling: list[int],
    indices: Tensor | None = None,
) -> Tensor:
    """`mask` is empty, or [length] without `causal`. With it, [end] or [prefix length, end, prefix K, prefix V].

    `tiling` is the rows and keys in a block, the warps, the pipeline's stages, and a thread's most registers or 0.
    With `indices`, the queries are those tokens' alone. With no mask, q, k and v may have a first axis of pictures.
    """
    pictures, (tokens, heads, width) = q.shape[0] if q.ndim == 4 else 1, q.shape[-3:]
    rows, keys, warps, stages, registers = tiling
    limit = eager_options(function, maxnreg=registers)
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    pointers = mask if len(mask) == 4 else [*(mask or [q]) * 2, q, q]  # The kernel reads only those that it needs.
    function[heads, (tokens + rows - 1) // rows, pictures](
        q, k, v, out, *pointers, q if indices is None else indices, tokens, k.shape[-3],
        Q_STRIDE=q.stride(-3), K_STRIDE=k.stride(-3), V_STRIDE=v.stride(-3), HEADS=heads, GROUP=heads // k.shape[-2],
        SCALE=math.log2(math.e) / math.sqrt(width), D=width, WIDTH=max(16, triton.next_power_of_2(width)),
        ROWS=rows, KEYS=keys, CAUSAL=causal, MASKED=bool(mask), INDEXED=indices is not None,
        PREFIX=len(mask) == 4, REGISTERS=registers, num_warps=warps, num_stages=stages, **limit,
    )  # fmt: skip
    return out


@triton_op("stillframe::flash", mutates_args=())
def flash(
    q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool, tiling: list[int], indices: Tensor | None = None
) -> Tensor:
    return launch(wrap_triton(kernel), q, k, v, mask, causal, tiling, indices)
