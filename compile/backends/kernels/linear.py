"""A fused linear layer for small batches, where the time goes to reading the weight.

A launch costs as much as reading several megabytes, so the RMSNorm before the layer, and the SiLU gate or the residual
after it, are in the same kernel. Quantized weights are dequantized in registers.

N is the outputs, K the inputs, and ROW the stored elements in a row of the weight: K / 2 for Int4, and otherwise K.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels import overlap
from compile.backends.kernels.mma import products
from compile.backends.kernels.overlap import begin, has_hopper, wait
from compile.backends.kernels.ptx import prefetch
from compile.backends.kernels.quantized import FP8, INT4, KINDS, PLAIN, decode, read_scale
from compile.config.buckets import FEW_ROWS

# The most inputs per warp in `eight_rows` and in `one_row`. Their loops are unrolled, and longer ones compile slowly.
_UNROLLED, _UNROLLED_ALONE = 768, 2560


@triton.jit
def _epilogue(  # type: ignore[no-untyped-def]
    y, up, squares, before, out, valid, K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr
):  # fmt: skip
    if NORM:
        scale = tl.rsqrt(squares / K + EPS)
        y, up = y * scale, up * scale
    if GATED:
        y = y * tl.sigmoid(y) * up
    tl.store(out, (y + before).to(out.dtype.element_ty), valid)


@triton.jit
def _load_inputs(x, norm, inputs, K: tl.constexpr, NORM: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(x + inputs, inputs < K, 0.0).to(tl.float32)
    squares = values * values
    if NORM:
        values *= tl.load(norm + inputs, inputs < K, 0.0).to(tl.float32)
    return values, squares


@triton.jit
def _dot_bytes(word, x, MASK: tl.constexpr, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The dot product of eight inputs with the MASK bits of a 64-bit word's bytes, divided by 2 ** 60.

    A code is masked and not shifted, which makes it a subnormal float. Its input is scaled up to match.
    """
    within = tl.arange(0, 8)[None, None, :]
    half = (word >> (within // 4 * 32).to(tl.int64)).to(tl.int32)
    if KIND >= FP8:
        bits, power = ((half << (24 - within % 4 * 8)) >> 4) & -0x78100000, 60
    else:
        at = within % 4 % 3 * 8
        bits, power = (half >> tl.where(within % 4 == 3, 24, 0)) & (MASK << at), 89 - at - (4 if MASK == 240 else 0)
    gain = ((within * 0 + 127 + power) << 23).to(tl.float32, bitcast=True)
    return tl.sum(bits.to(tl.float32, bitcast=True) * (x * gain), 2, keep_dims=True)


@triton.jit
def _products(  # type: ignore[no-untyped-def]
    weight, scales, outputs, places, valid, low, high,
    K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Partial sums, [threads, outputs, 1]. A thread takes 8 unquantized weights, or 16 quantized ones."""
    if KIND == PLAIN:
        at = weight + outputs * ROW + places + tl.arange(0, 8)[None, None, :]
        sums = tl.sum(tl.load(at, valid, 0.0, eviction_policy="evict_first").to(tl.float32) * low, 2, keep_dims=True)
    else:
        words = weight.to(tl.pointer_type(tl.int64)) + outputs * (ROW // 8)
        scale, zero = read_scale(scales, outputs, places * (K // ROW), valid, K, KIND, GROUP)
        if KIND == INT4:
            word = tl.load(words + places // 8, valid, 0, eviction_policy="evict_first")
            sums = _dot_bytes(word, low, 15, KIND) + _dot_bytes(word, high, 240, KIND)
        else:
            pair = words + places // 16 * 2 + tl.arange(0, 2)[None, None, :]
            first, second = tl.split(tl.load(pair, valid, 0, eviction_policy="evict_first"))
            sums = _dot_bytes(first[:, :, None], low, 255, KIND) + _dot_bytes(second[:, :, None], high, 255, KIND)
        sums *= 2.0**60
        if KIND < FP8:
            sums -= zero * tl.sum(low + high, 2, keep_dims=True)
        sums *= scale
    return sums


@triton.jit
def _prefetch_weights(  # type: ignore[no-untyped-def]
    weight, scales, THREADS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Prefetches all that this program will read, 64 bytes a thread, so that loads overlap with arithmetic."""
    STEP: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth
    threads = tl.arange(0, THREADS)
    top = tl.program_id(0) * OUTPUTS
    last = tl.minimum(top + OUTPUTS, N) - 1
    if KIND != PLAIN and KIND < FP8:
        words = tl.minimum(top * (K // GROUP) + 16 * threads, (last + 1) * (K // GROUP) - 1)
        for half in tl.static_range(1 + GATED):
            prefetch(scales + words + half * N * (K // GROUP), threads >= 0)
    for first in tl.static_range(0, ROW, INPUTS):
        places = tl.minimum(first + threads * STEP % INPUTS, ROW - 1)
        for below in tl.static_range(0, OUTPUTS, THREADS * STEP // INPUTS):
            at = weight + tl.minimum(top + below + threads * STEP // INPUTS, last) * ROW + places
            for half in tl.static_range(1 + GATED):
                prefetch(at + half * N * ROW, threads >= 0)


@triton.jit
def one_row(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    begin(HOPPER)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    SPAN: tl.constexpr = 8 if KIND == PLAIN else 16 * ROW // K
    y = tl.zeros((INPUTS // SPAN, OUTPUTS, 1), tl.float32)
    if STAGES > 1:
        _prefetch_weights(weight, scales, INPUTS // SPAN, N, K, ROW, KIND, GROUP, GATED, OUTPUTS, INPUTS)
    wait(HOPPER)
    before = tl.load(residual + outputs, outputs < N).to(tl.float32) if ADD else 0.0
    up, squares, lines = y, tl.zeros((INPUTS // SPAN, 1, 8), tl.float32), outputs[None, :, None]
    for first in tl.static_range(0, ROW, INPUTS):
        places = first + SPAN * tl.arange(0, INPUTS // SPAN)[:, None, None]
        inputs, valid = places * (K // ROW) + tl.arange(0, 8)[None, None, :], places < ROW
        if N % OUTPUTS != 0:
            valid &= lines < N
        low, more = _load_inputs(x, norm, inputs, K, NORM)
        high, squares = low, squares + more
        if KIND != PLAIN:
            high, more = _load_inputs(x, norm, inputs + 8, K, NORM)
            squares += more
        y += _products(weight, scales, lines, places, valid, low, high, K, ROW, KIND, GROUP)
        if GATED:
            up += _products(weight, scales, lines + N, places, valid, low, high, K, ROW, KIND, GROUP)
    y, up, total = tl.sum(tl.sum(y, 2), 0), tl.sum(tl.sum(up, 2), 0), tl.sum(tl.sum(squares, 2))
    _epilogue(y, up, total, before, out + outputs, outputs < N, K, EPS, NORM, GATED)


@triton.jit
def _tile(  # type: ignore[no-untyped-def]
    weight, scales, outputs, places, starts, valid, dtype: tl.constexpr, PLANE: tl.constexpr,
    K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr, stored=None,
):  # fmt: skip
    """A dequantized tile within one group, and its stored codes. In Int4 those hold two PLANEs: low and high bits."""
    if PLANE == 0:
        at = weight + outputs * ROW + places
        if EVEN:
            stored = tl.load(at, eviction_policy="evict_first")
        else:
            stored = tl.load(at, valid & (places < ROW), 0, eviction_policy="evict_first")
    if KIND == PLAIN:
        tile = stored
    else:
        scale, zero = read_scale(scales, outputs, starts * (K // ROW), valid & (starts < ROW), K, KIND, GROUP)
        codes = stored.to(tl.int16)
        tile = decode((codes >> (4 * PLANE)) & 15 if KIND == INT4 else codes, scale, zero, KIND, dtype)
    return tile, stored


@triton.jit
def few_rows(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """Split-K: each of LANES warps takes part of the inputs, as a tile this small has no other work to share."""
    EVEN: tl.constexpr = N % OUTPUTS == 0 and ROW % (LANES * INPUTS) == 0
    dtype: tl.constexpr = x.dtype.element_ty
    begin(HOPPER)
    wait(HOPPER)
    outputs, tokens = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, TOKENS)
    at, valid = tokens[None, :] * N + outputs[:, None], (tokens[None, :] < rows) & (outputs[:, None] < N)
    before = tl.load(residual + at, valid).to(tl.float32) if ADD else 0.0
    lanes, lines, across = tl.arange(0, LANES)[:, None, None] * INPUTS, outputs[None, :, None], tokens[None, None, :]
    along, down = lanes + tl.arange(0, INPUTS)[None, None, :], lanes + tl.arange(0, INPUTS)[None, :, None]
    y, squares = tl.zeros((LANES, OUTPUTS, TOKENS), tl.float32), tl.zeros((LANES, TOKENS, TOKENS), tl.float32)
    up = y
    for first in tl.range(0, ROW, LANES * INPUTS):
        places, starts, gates, ups = first + along, first + lanes, 0, 0
        for PLANE in tl.static_range(K // ROW):
            inputs = 2 * first + down // 8 * 16 + down % 8 + 8 * PLANE if KIND == INT4 else first + down
            values = tl.load(x + across * K + inputs, (across < rows) & (inputs < K), 0.0)
            if NORM:
                # The norm's weight multiplies the tile: on x, which is not yet normalized, it could overflow.
                gains = 2 * first + along // 8 * 16 + along % 8 + 8 * PLANE if KIND == INT4 else places
                gain = tl.load(norm + gains, gains < K, 0.0)
                squares = tl.dot(tl.trans(values, 0, 2, 1), values, squares, input_precision="ieee")
            tile, gates = _tile(
                weight, scales, lines, places, starts, lines < N, dtype, PLANE, K, ROW, KIND, GROUP, EVEN, gates
            )  # fmt: skip
            y = tl.dot(tile * gain if NORM else tile, values, y, input_precision="ieee")
            if GATED:
                tile, ups = _tile(
                    weight, scales, lines + N, places, starts, lines < N, dtype, PLANE, K, ROW, KIND, GROUP, EVEN, ups
                )  # fmt: skip
                up = tl.dot(tile * gain if NORM else tile, values, up, input_precision="ieee")
    diagonal = tl.sum(tl.where(tokens[:, None] == tokens[None, :], tl.sum(squares, 0), 0.0), 0)
    _epilogue(tl.sum(y, 0), tl.sum(up, 0), diagonal[None, :], before, out + at, valid, K, EPS, NORM, GATED)


@triton.jit
def eight_rows(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    begin(HOPPER)
    outputs = tl.program_id(0) * 16 + tl.arange(0, 8)[:, None, None, None] + 8 * tl.arange(0, 2)[None, None, :, None]
    tokens = tl.program_id(1) * 8 + 2 * tl.arange(0, 4)[None, :, None, None] + tl.arange(0, 2)[None, None, None, :]
    at, valid = tokens * N + outputs, (tokens < rows) & (outputs < N)
    y, up, squares = products(x, weight, scales, norm, rows, N, K, ROW, KIND, GROUP, NORM, GATED, LANES, HOPPER)
    before = tl.load(residual + at, valid).to(tl.float32) if ADD else 0.0
    _epilogue(y, up, squares, before, out + at, valid, K, EPS, NORM, GATED)


def launch(
    wrap: Callable[[Any], Any], x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int,
    norm: Tensor | None, eps: float, gated: bool, residual: Tensor | None, tiling: list[int], fp32: bool = False,
) -> Tensor:  # fmt: skip
    """`tiling` is a tile's tokens, outputs and stored inputs, then LANES, the warps and the pipeline's stages.

    Inputs of 0 select `eight_rows`, which reads the weight straight into registers. For one token, two stages mean
    prefetching.
    """
    tokens, outputs, inputs, lanes, warps, stages = tiling
    (rows, k), n = x.shape, weight.shape[0] // (1 + gated)
    out = torch.empty((rows, n), dtype=torch.float32 if fp32 else x.dtype, device=x.device)
    optional = [x if tensor is None else tensor for tensor in (scales, norm, residual)]
    kernel = wrap(one_row) if tokens == 1 else wrap(few_rows) if inputs else wrap(eight_rows)
    kernel[-(-n // outputs), (rows + tokens - 1) // tokens](
        x, weight, *optional, out, rows, N=n, K=k, ROW=weight.shape[1], KIND=KINDS.index(kind), GROUP=group,
        EPS=eps, NORM=norm is not None, GATED=gated, ADD=residual is not None,
        OUTPUTS=outputs, INPUTS=inputs, LANES=lanes, TOKENS=tokens, STAGES=stages, HOPPER=has_hopper(x),
        num_warps=warps, num_stages=stages, **overlap.options(kernel, x),
    )  # fmt: skip
    return out


@triton_op("stillframe::linear", mutates_args=())
def linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, norm: Tensor | None, eps: float,
    gated: bool, residual: Tensor | None, tiling: list[int], fp32: bool,
) -> Tensor:  # fmt: skip
    return launch(wrap_triton, x, weight, scales, kind, group, norm, eps, gated, residual, tiling, fp32)


def tilings(rows: int, inputs: int, kind: str, group: int, dtype: torch.dtype) -> list[list[int]]:
    """The candidates for autotuning. The last one runs on every supported GPU and version of Triton."""
    if rows == 1:
        shapes = [(2, 4), (4, 2), (4, 4)] if kind == "plain" else [(8, 1), (8, 2), (8, 4), (4, 4)]
        span = 8 if kind in ("plain", "int4") else 16
        quick = [shape for shape in shapes[:-1] if inputs <= shape[1] * _UNROLLED_ALONE] + shapes[-1:]
        return [[1, outputs, 32 * span * warps, 1, warps, stages] for outputs, warps in quick for stages in (1, 2)]
    counts = [lanes for lanes in (2, 4, 8, 16) if inputs <= lanes * _UNROLLED and dtype == torch.float16]
    direct = [[8, 16, 0, lanes, lanes, 1] for lanes in counts]
    max_inputs = 128 if kind == "plain" else min(64, group // (2 if kind == "int4" else 1))
    safe = [FEW_ROWS, 16, min(max_inputs, 32 if dtype == torch.float32 else 64), 4, 4, 3]
    if dtype == torch.float32:
        return [safe]
    tiles = [(16, 64, 3), (16, 64, 5), (8, 128, 3), (32, 64, 3)]
    found = {
        (8 if rows <= 8 else 16, outputs, min(width, max_inputs), 4, 4, stages) for outputs, width, stages in tiles
    }
    return [*direct, *(list(tiling) for tiling in sorted(found) if list(tiling) != safe), safe]
