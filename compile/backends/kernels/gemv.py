"""The fused linear layer for one token in FP16, on tensor cores, at under one instruction a weight.

As in `mma`, every tensor has one element per thread. A tile is 16 rows of the weight, and a chunk is 64 bytes of each.
One token would fill one of an MMA's eight columns, so column j holds the inputs of a warp's chunk j instead, and only
that column of the chunk's product is kept. So no two lanes prepare the same input, and an integer code needs only a
mask: as a subnormal FP16 it goes in as it is, and its group's scale and zero point apply to the sum.

A program keeps the inputs in registers. The weights come through a ring in shared memory, which fills while the kernel
before this one still runs. A thread reads only what it has copied itself, so the ring needs no barrier.
"""

# Registers are tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment"

import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels import eager_options, overlap
from compile.backends.kernels.overlap import begin, has_hopper, wait
from compile.backends.kernels.ptx import (
    allocate_shared,
    await_copies,
    commit_copies,
    copy_async,
    load,
    load_shared,
    max_abs_half2,
    mma,
    mul_half2,
    permute,
    shuffle,
    warp_max,
    widen_fp8,
)
from compile.backends.kernels.quantized import FP8, INT4, INT8, KINDS, PLAIN, find_scale, split_scale

_CHUNK_BYTES, _COLUMNS = 64, 8
# Static shared memory is limited to 48 KiB.
_RING_BYTES = 47 << 10
# A tile's rows, the warps, and a thread's most registers. A tile of 8 rows wastes half of each MMA, but makes more
# programs of a matrix with few outputs, which is one without a norm. Then the programs on a multiprocessor.
_SHAPES = [(16, 1, 168), (16, 2, 128), (16, 4, 128), (16, 8, 128), (8, 4, 128), (8, 8, 80)]
_PROGRAMS = (3, 4, 8, 1024)
# What a step costs beside its chunks, in chunks, and the fewest chunks that are worth one.
_STEP_COST, _MIN_CHUNKS = 1.5, 4
# The most chunks that are unrolled, and the most words of inputs and gains in a thread.
_MAX_UNROLLED, _MAX_WORDS = 40, 48


@triton.jit
def _load_columns(  # type: ignore[no-untyped-def]
    vector, first, lane, SPAN: tl.constexpr, TOTAL: tl.constexpr, CHUNKS: tl.constexpr, STRIDE: tl.constexpr
):  # fmt: skip
    """For each of the warp's steps, the lane's SPAN inputs of its column's chunk, two to a word."""
    words = ()
    for start in tl.static_range(0, TOTAL, STRIDE):
        chunk = first + start + lane // 4
        for eight in tl.static_range(0, SPAN, 8):
            at = vector + (chunk * 4 + lane % 4) * SPAN + eight
            a, b, c, d = load(at, (lane // 4 < CHUNKS) & (chunk < TOTAL))
            words += (a, b, c, d)
    return words


@triton.jit
def _apply_gains(words, gains, lane, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The inputs times the norm's weight and a power of two, that power's inverse, and their sum of squares.

    The inputs are not yet normalized, so the power takes the warp's largest to about 64, where no gain overflows.
    """
    zero = tl.zeros(lane.shape, tl.float32)
    squares, peak = (zero, zero, zero, zero), lane * 0
    for n in tl.static_range(0, COUNT, 2):
        squares = mma(squares, words[n], words[n], words[n + 1], words[n + 1], words[n], words[n + 1])
        peak = max_abs_half2(max_abs_half2(peak, words[n]), words[n + 1])
    exponent = warp_max(tl.maximum(tl.maximum(peak >> 26, peak >> 10 & 31), 6))
    power, scaled = (36 - exponent) * 0x04000400, ()
    for n in tl.static_range(COUNT):
        scaled += (mul_half2(mul_half2(words[n], power), gains[n]),)
    total = tl.where(lane // 4 % 2 == 0, squares[0], squares[1])  # Lanes 0, 4, 9, 13, 18… hold the diagonal.
    total += shuffle(total, lane ^ 4)
    total += shuffle(total, lane ^ 9)
    total += shuffle(total, lane ^ 18)
    return scaled, ((exponent + 106) << 23).to(tl.float32, bitcast=True), shuffle(total, lane * 0)


@triton.jit
def _arrange(words, STEPS: tl.constexpr, SPAN: tl.constexpr, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The inputs in the order of their codes, and each column's sum in each step, for the zero points."""
    zero, ones, arranged, totals = tl.zeros(words[0].shape, tl.float32), words[0] * 0 + 0x3C003C00, (), ()
    for step in tl.static_range(STEPS):
        total = (zero, zero, zero, zero)
        for n in tl.static_range(step * SPAN // 2, (step + 1) * SPAN // 2, 2):
            a, b = words[n], words[n + 1]
            total = mma(total, ones, ones, ones, ones, a, b)
            if KIND != PLAIN and KIND < FP8:  # A mask takes every other code of a word.
                a, b = permute(a, b, 0x5410), permute(a, b, 0x7632)
            arranged += (a, b)
        totals += (total,)
    return arranged, totals


@triton.jit
def _fetch(  # type: ignore[no-untyped-def]
    stage, weight, scales, tile, first, lane,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    TOTAL: tl.constexpr, CHUNKS: tl.constexpr, PIECE: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    """Starts to copy the lane's share of a step: 16 bytes of each chunk in two rows, and then the scales of its sums.

    The rows are a gate and its up projection, or two outputs.
    """
    upper = tile * (8 * HALVES // (1 + GATED)) + lane // 4
    for half in tl.static_range(HALVES):
        row, present = upper + half * (N if GATED else 8), upper + (0 if GATED else 8 * half) < N
        at = weight + row * ROW + (first * 4 + lane % 4) * (ROW // TOTAL // 4)
        for j in tl.static_range(CHUNKS):
            valid = present if TOTAL % (CHUNKS * PIECE // 512) == 0 else present & (first + j < TOTAL)
            copy_async(stage + (HALVES * j + half) * PIECE, at + j * (ROW // TOTAL), valid, 16)
        for odd in tl.static_range(2 * (KIND != PLAIN)):
            column = lane % 4 * 2 + odd
            word = find_scale(scales, row, (first + column) * (K // TOTAL), K, KIND, GROUP)
            valid = present & (column < CHUNKS) & (first + column < TOTAL)
            copy_async(stage + HALVES * CHUNKS * PIECE + 8 * half + 4 * odd, word, valid, 4)
    commit_copies()


@triton.jit
def _multiply_chunk(upper, lower, x, AT: tl.constexpr, KIND: tl.constexpr, NATIVE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Two rows' codes times the inputs from word AT on. Integers come out divided by 2 ** 24."""
    zero = tl.zeros(x[0].shape, tl.float32)
    sums, high = (zero, zero, zero, zero), (zero, zero, zero, zero)
    for n in tl.static_range(2 if KIND == PLAIN else 4):
        if KIND == PLAIN:
            a, b, c, d = upper[2 * n], lower[2 * n], upper[2 * n + 1], lower[2 * n + 1]
        elif KIND == INT4:
            a, b, c, d = upper[n], lower[n], upper[n] >> 8, lower[n] >> 8
        elif KIND == INT8:
            a, c = upper[n] & 0xFF00FF, permute(upper[n], upper[n] * 0, 0x4341)
            b, d = lower[n] & 0xFF00FF, permute(lower[n], lower[n] * 0, 0x4341)
        else:
            a, c = widen_fp8(upper[n], NATIVE)
            b, d = widen_fp8(lower[n], NATIVE)
        if KIND == INT4:  # Two words hold 8 inputs in their low halves, and the next 8 in their high halves.
            high = mma(
                high, a & 0xF000F0, b & 0xF000F0, c & 0xF000F0, d & 0xF000F0,
                x[AT + n // 2 * 4 + 2 * n + 4], x[AT + n // 2 * 4 + 2 * n + 5],
            )  # fmt: skip
            sums = mma(
                sums, a & 0xF000F, b & 0xF000F, c & 0xF000F, d & 0xF000F,
                x[AT + n // 2 * 4 + 2 * n], x[AT + n // 2 * 4 + 2 * n + 1],
            )  # fmt: skip
        else:
            sums = mma(sums, a, b, c, d, x[AT + 2 * n], x[AT + 2 * n + 1])
    if KIND == INT4:
        sums = (sums[0] + high[0] / 16, sums[1] + high[1] / 16, sums[2] + high[2] / 16, sums[3] + high[3] / 16)
    return sums


@triton.jit
def _multiply_step(  # type: ignore[no-untyped-def]
    stage, x, totals, lane, AT: tl.constexpr, KIND: tl.constexpr,
    CHUNKS: tl.constexpr, PIECE: tl.constexpr, HALVES: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """The lane's share of its two rows' sums: those of chunks 2t and 2t + 1, if it is the t-th of their four lanes."""
    zero = tl.zeros(lane.shape, tl.float32)
    kept = (zero, zero, zero, zero)
    for j in tl.static_range(CHUNKS):
        upper = load_shared(stage + HALVES * j * PIECE)
        lower = load_shared(stage + (2 * j + 1) * PIECE) if HALVES == 2 else upper
        sums = _multiply_chunk(upper, lower, x, AT, KIND, NATIVE)
        own = lane % 4 == j // 2
        a, b = tl.where(own, sums[j % 2], kept[j % 2]), tl.where(own, sums[2 + j % 2], kept[2 + j % 2])
        kept = (kept[0], a, kept[2], b) if j % 2 else (a, kept[1], b, kept[3])
    if KIND != PLAIN:
        words, scaled = load_shared(stage + HALVES * CHUNKS * PIECE), ()
        for n in tl.static_range(4):
            if KIND >= FP8:
                scaled += (words[n].to(tl.float32, bitcast=True) * (1 if NATIVE else 256) * kept[n],)
            else:
                scale, point = split_scale(words[n])
                scaled += (scale * (kept[n] * 2.0**24 - point * totals[n % 2]),)
        kept = scaled
    return kept[0] + kept[1], kept[2] + kept[3]


@triton.jit(do_not_specialize=["early"])
def one_token(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, early,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, TOTAL: tl.constexpr,
    HALVES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, STAGES: tl.constexpr,
    HOPPER: tl.constexpr, REGISTERS: tl.constexpr,
):  # fmt: skip
    """A row has TOTAL chunks, of which a warp takes CHUNKS in each step.

    With `early`, several kernels may start ahead of their turn. That hides more of a small layer's latency, but their
    programs then go wherever there is room, and load the multiprocessors unevenly.
    """
    SPAN: tl.constexpr = K // TOTAL // 4
    STRIDE: tl.constexpr = WARPS * CHUNKS
    STEPS: tl.constexpr = (TOTAL + STRIDE - 1) // STRIDE
    OUTPUTS: tl.constexpr = 8 * HALVES // (1 + GATED)
    PIECE: tl.constexpr = WARPS * 32 * 16
    STAGE: tl.constexpr = (HALVES * CHUNKS + (KIND != PLAIN)) * PIECE
    if early:
        begin(HOPPER)
    thread = tl.arange(0, WARPS * 32)
    lane, first = thread % 32, thread // 32 * CHUNKS
    ring = allocate_shared(thread, STAGES * STAGE) + thread * 16
    for ahead in tl.static_range(STAGES):
        _fetch(
            ring + ahead * STAGE, weight, scales, tl.program_id(0) + ahead // STEPS * tl.num_programs(0),
            first + ahead % STEPS * STRIDE, lane, N, K, ROW, KIND, GROUP, GATED, TOTAL, CHUNKS, PIECE, HALVES,
        )  # fmt: skip
    if NORM:
        gains = _load_columns(norm, first, lane, SPAN, TOTAL, CHUNKS, STRIDE)
    wait(HOPPER)
    begin(HOPPER)

    inputs, unscale, squares = _load_columns(x, first, lane, SPAN, TOTAL, CHUNKS, STRIDE), 1.0, 0.0
    if NORM:
        inputs, unscale, squares = _apply_gains(inputs, gains, lane, STEPS * SPAN // 2)
    inputs, totals = _arrange(inputs, STEPS, SPAN, KIND)
    offset, lanes = 0, tl.arange(0, 32)
    for tile in tl.range(tl.program_id(0), (N + OUTPUTS - 1) // OUTPUTS, tl.num_programs(0), num_stages=1):
        outputs = tile * OUTPUTS + lanes // 4 + lanes % 4 * 8
        valid = (lanes % 4 < OUTPUTS // 8) & (outputs < N)
        before = tl.load(residual + outputs, valid).to(tl.float32) if ADD else 0.0
        upper, lower = tl.zeros(thread.shape, tl.float32), tl.zeros(thread.shape, tl.float32)
        for step in tl.static_range(STEPS):
            await_copies(STAGES - 1)
            a, b = _multiply_step(
                ring + offset, inputs, totals[step], lane, step * SPAN // 2, KIND, CHUNKS, PIECE, HALVES, HOPPER
            )
            upper, lower = upper + a, lower + b
            following = tile + (step + STAGES) // STEPS * tl.num_programs(0)
            if following * OUTPUTS < N:
                _fetch(
                    ring + offset, weight, scales, following, first + (step + STAGES) % STEPS * STRIDE, lane,
                    N, K, ROW, KIND, GROUP, GATED, TOTAL, CHUNKS, PIECE, HALVES,
                )  # fmt: skip
            else:
                commit_copies()
            offset = tl.where(offset == (STAGES - 1) * STAGE, 0, offset + STAGE)
        # Of each four lanes, two take the rows' sums and two the squares, so that the warps are summed once.
        sums = tl.where(lane % 2 == 0, upper, lower) + shuffle(tl.where(lane % 2 == 0, lower, upper), lane ^ 1)
        sums = tl.where(lane % 4 < 2, (sums + shuffle(sums, lane ^ 2)) * unscale, squares)
        y = tl.sum(tl.reshape(sums, (WARPS, 32)), 0)
        if NORM:
            y *= tl.rsqrt(shuffle(y, lanes | 2) / K + EPS)
        if GATED:
            y *= tl.sigmoid(y) * shuffle(y, lanes ^ 1)
        tl.store(out + outputs, (y + before).to(out.dtype.element_ty), valid)


def launch(
    function: Any, x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, norm: Tensor | None,
    eps: float, gated: bool, residual: Tensor | None, tiling: list[int], fp32: bool = False,
) -> Tensor:  # fmt: skip
    """`tiling` is a tile's rows, the chunks that a warp takes in a step, the warps, the ring's stages, a thread's most
    registers or 0, the most programs, and `early`.
    """
    rows, chunks, warps, stages, registers, most, early = tiling
    n, total = weight.shape[0] // (1 + gated), weight.shape[1] * weight.element_size() // _CHUNK_BYTES
    tiles = -(-n // (rows // (1 + gated)))
    programs = -(-tiles // -(-tiles // most))  # The fewest that take no more turns.
    out = torch.empty((1, n), dtype=torch.float32 if fp32 else x.dtype, device=x.device)
    optional = [x if tensor is None else tensor for tensor in (scales, norm, residual)]
    function[(programs,)](
        x, weight, *optional, out, early, N=n,
        K=x.shape[1], ROW=weight.shape[1], KIND=KINDS.index(kind), GROUP=group,
        EPS=eps, NORM=norm is not None, GATED=gated, ADD=residual is not None,
        TOTAL=total, HALVES=rows // 8, CHUNKS=chunks, WARPS=warps, STAGES=stages, HOPPER=has_hopper(x),
        REGISTERS=registers, num_warps=warps,
        **eager_options(function, maxnreg=registers), **overlap.options(function, x),
    )  # fmt: skip
    return out


@triton_op("stillframe::gemv", mutates_args=())
def gemv(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, norm: Tensor | None, eps: float,
    gated: bool, residual: Tensor | None, tiling: list[int], fp32: bool,
) -> Tensor:  # fmt: skip
    return launch(wrap_triton(one_token), x, weight, scales, kind, group, norm, eps, gated, residual, tiling, fp32)


def tilings(x: Tensor, weight: Tensor, kind: str, group: int, normed: bool, multiprocessors: int) -> list[list[int]]:
    """The candidates for autotuning. There are none unless a row is whole chunks, each within one group."""
    total, rest = divmod(weight.shape[1] * weight.element_size(), _CHUNK_BYTES)
    if x.dtype != torch.float16 or rest or (kind not in ("plain", "fp8_rows") and group % (x.shape[1] // total)):
        return []
    found = []
    for (rows, warps, registers), stages in itertools.product(_SHAPES, (2, 1)):
        room = _RING_BYTES // (stages * warps * 32 * 16) - (kind != "plain")
        steps = {chunks: -(-total // (chunks * warps)) for chunks in range(1, min(room * 8 // rows, _COLUMNS) + 1)}
        chunks = min(steps, key=lambda chunks: steps[chunks] * (chunks + _STEP_COST))
        words = steps[chunks] * x.shape[1] // total // 8 * (1.5 if normed else 1)
        fits = words <= _MAX_WORDS and chunks * steps[chunks] <= _MAX_UNROLLED and (stages > 1 or steps[chunks] <= 2)
        busy = chunks >= min(_MIN_CHUNKS, total) and (warps - 1) * chunks < total
        if fits and busy and (rows == 16 or not normed):
            shape = [rows, chunks, warps, stages, registers]
            found += [[*shape, each * multiprocessors, early] for each in _PROGRAMS for early in (1, 0)]
    return found
