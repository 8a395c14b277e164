"""Fused attention in Triton. Unlike the libraries' kernels it takes a length or a tree, and still skips hidden blocks.

It uses nothing newer than SM 8.0.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton


@triton.jit
def _fold(  # type: ignore[no-untyped-def]
    acc, total, peak, q, rows, keys, values, key_stride, value_stride, ends, start, stop, limit,
    SCALE: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    EDGE: tl.constexpr, CAUSAL: tl.constexpr, TREE: tl.constexpr,
):  # fmt: skip
    """Folds keys `start` to `stop` into a running softmax. Without EDGE, every one of them lies below `limit`."""
    dims = tl.arange(0, WIDTH)
    for first in tl.range(start, stop, KEYS):
        columns = first + tl.arange(0, KEYS)
        key_at = keys + columns[:, None] * key_stride + dims[None, :]
        value_at = values + columns[:, None] * value_stride + dims[None, :]
        if EDGE or D != WIDTH:
            real = (columns[:, None] < limit) & (dims[None, :] < D)
            k = tl.load(key_at, real, 0.0)
            v = tl.load(value_at, real, 0.0)
        else:
            k = tl.load(key_at)
            v = tl.load(value_at)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAUSAL:
            scores = tl.where(columns[None, :] <= rows[:, None], scores, float("-inf"))
        elif EDGE:
            scores = tl.where(columns[None, :] < limit, scores, float("-inf"))
        if TREE:
            end = tl.load(ends + columns, columns < limit, 0)
            scores = tl.where(rows[:, None] < end[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        peak = higher
    return acc, total, peak


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    queries, keys, values, out, length, ends, prefix_keys, prefix_values, tokens,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # Under a causal mask the last rows take longest.
    rows = first + tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    real = (rows[:, None] < tokens) & (dims[None, :] < D)
    q = tl.load(queries + rows[:, None] * Q_STRIDE + head * D + dims[None, :], real, 0.0)
    shift = head // GROUP * D
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # Finite, as a row may see nothing in its first blocks.

    limit = tokens
    if CAUSAL:
        whole = first // KEYS * KEYS
        stop = tl.minimum(first + ROWS, tokens)
        if MASKED:
            kept = tl.load(length)
            acc, total, peak = _fold(
                acc, total, peak, q, rows, prefix_keys + shift, prefix_values + shift, HEADS // GROUP * D,
                HEADS // GROUP * D, ends, 0, kept, kept, SCALE, D, WIDTH, KEYS, True, False, False,
            )  # fmt: skip
    else:
        if MASKED:
            limit = tl.load(length)
        whole = limit // KEYS * KEYS
        stop = limit
    acc, total, peak = _fold(
        acc, total, peak, q, rows, keys + shift, values + shift, K_STRIDE, V_STRIDE, ends, 0, whole, limit,
        SCALE, D, WIDTH, KEYS, False, False, CAUSAL and MASKED,
    )  # fmt: skip
    acc, total, peak = _fold(
        acc, total, peak, q, rows, keys + shift, values + shift, K_STRIDE, V_STRIDE, ends, whole, stop, limit,
        SCALE, D, WIDTH, KEYS, True, CAUSAL, CAUSAL and MASKED,
    )  # fmt: skip
    result = (acc / total[:, None]).to(q.dtype)
    tl.store(out + rows[:, None] * (HEADS * D) + head * D + dims[None, :], result, real)


def launch(
    function: Any, q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool, tiling: list[int]
) -> Tensor:
    """`mask` is empty, or [length] without `causal`, or [prefix length, end, prefix keys, prefix values] with it.

    `tiling` is the rows and keys in a block, the warps and the pipeline's stages.
    """
    tokens, heads, width = q.shape
    rows, keys, warps, stages = tiling
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    function[heads, (tokens + rows - 1) // rows](
        q, k, v, out, *mask, *[q] * (4 - len(mask)), tokens,
        Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), HEADS=heads, GROUP=heads // k.shape[1],
        SCALE=math.log2(math.e) / math.sqrt(width), D=width, WIDTH=max(16, triton.next_power_of_2(width)),
        ROWS=rows, KEYS=keys, CAUSAL=causal, MASKED=bool(mask), num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::flash", mutates_args=())
def flash(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool, tiling: list[int]) -> Tensor:
    return launch(wrap_triton(kernel), q, k, v, mask, causal, tiling)
