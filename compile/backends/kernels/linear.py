"""A linear layer for a few rows, where reading the weight is all the work.

Each launch costs as much as reading several megabytes, so the norm before the layer, and the gate or the residual
after it, are part of the same kernel. A packed weight is read as it is stored.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.stored import FP8, INT4, KINDS, PLAIN, decode, read_scale

MAX_ROWS = 16


@triton.jit
def _finish(  # type: ignore[no-untyped-def]
    y, up, squares, before, out, real, K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr
):  # fmt: skip
    if NORM:
        scale = tl.rsqrt(squares / K + EPS)
        y, up = y * scale, up * scale
    if GATED:
        y = y * tl.sigmoid(y) * up
    tl.store(out, (y + before).to(out.dtype.element_ty), real)


@triton.jit
def _values(x, norm, inputs, K: tl.constexpr, NORM: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(x + inputs, inputs < K, 0.0).to(tl.float32)
    squares = values * values
    if NORM:
        values *= tl.load(norm + inputs, inputs < K, 0.0).to(tl.float32)
    return values, squares


@triton.jit
def _products(  # type: ignore[no-untyped-def]
    weight, scales, outputs, places, real, low, high,
    K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Each thread's sum over eight stored values of each output: [places, outputs, 1].

    A code that is only masked, and not shifted, is a subnormal float. Its input is scaled up to match.
    """
    within = tl.arange(0, 8)[None, None, :]
    if KIND == PLAIN:
        values = tl.load(weight + outputs * ROW + places + within, real, 0.0, eviction_policy="evict_first")
        sums = tl.sum(values.to(tl.float32) * low, 2, keep_dims=True)
    else:
        words = weight.to(tl.pointer_type(tl.int64)) + outputs * (ROW // 8) + places // 8
        half = (tl.load(words, real, 0, eviction_policy="evict_first") >> (within // 4 * 32).to(tl.int64)).to(tl.int32)
        scale, zero = read_scale(scales, outputs, places * (K // ROW), real, K, KIND, GROUP)
        if KIND == FP8:
            tiny = (((half << (24 - within % 4 * 8)) >> 4) & -0x78100000).to(tl.float32, bitcast=True)
            sums = tl.sum(tiny * (low * 2.0**60), 2, keep_dims=True) * (scale * 2.0**60)
        else:
            half, at = half >> tl.where(within % 4 == 3, 24, 0), within % 4 % 3 * 8
            gain = ((127 + 70 - at) << 23).to(tl.float32, bitcast=True)
            tiny = (half & ((15 if KIND == INT4 else 255) << at)).to(tl.float32, bitcast=True)
            sums = tl.sum(tiny * (low * gain), 2, keep_dims=True)
            if KIND == INT4:
                tiny = (half & (240 << at)).to(tl.float32, bitcast=True)
                sums, low = sums + tl.sum(tiny * (high * gain), 2, keep_dims=True) * 0.0625, low + high
            sums = (sums * 2.0**79 - zero * tl.sum(low, 2, keep_dims=True)) * scale
    return sums


@triton.jit
def one_row(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    before = tl.load(residual + outputs, outputs < N).to(tl.float32) if ADD else 0.0
    y = tl.zeros((INPUTS // 8, OUTPUTS, 1), tl.float32)
    up, squares, lines = y, tl.zeros((INPUTS // 8, 1, 8), tl.float32), outputs[None, :, None]
    for first in tl.static_range(0, ROW, INPUTS):
        places = first + 8 * tl.arange(0, INPUTS // 8)[:, None, None]
        inputs, real = places * (K // ROW) + tl.arange(0, 8)[None, None, :], places < ROW
        if N % OUTPUTS != 0:
            real &= lines < N
        low, more = _values(x, norm, inputs, K, NORM)
        high, squares = low, squares + more
        if KIND == INT4:
            high, more = _values(x, norm, inputs + 8, K, NORM)
            squares += more
        y += _products(weight, scales, lines, places, real, low, high, K, ROW, KIND, GROUP)
        if GATED:
            up += _products(weight, scales, lines + N, places, real, low, high, K, ROW, KIND, GROUP)
    y, up, total = tl.sum(tl.sum(y, 2), 0), tl.sum(tl.sum(up, 2), 0), tl.sum(tl.sum(squares, 2))
    _finish(y, up, total, before, out + outputs, outputs < N, K, EPS, NORM, GATED)


@triton.jit
def _tile(  # type: ignore[no-untyped-def]
    weight, scales, outputs, places, starts, real, dtype: tl.constexpr, PLANE: tl.constexpr,
    K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr, stored=None,
):  # fmt: skip
    """A tile that lies in one group, and what is stored for it. At four bits, that holds a second plane too."""
    if PLANE == 0:
        at = weight + outputs * ROW + places
        if EVEN:
            stored = tl.load(at, eviction_policy="evict_first")
        else:
            stored = tl.load(at, real & (places < ROW), 0, eviction_policy="evict_first")
    if KIND == PLAIN:
        tile = stored
    else:
        scale, zero = read_scale(scales, outputs, starts * (K // ROW), real & (starts < ROW), K, KIND, GROUP)
        codes = stored.to(tl.int16)
        tile = decode((codes >> (4 * PLANE)) & 15 if KIND == INT4 else codes, scale, zero, KIND, dtype)
    return tile, stored


@triton.jit
def few_rows(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Each of LANES warps takes its own part of the inputs, as a tile this small has no other work to share."""
    EVEN: tl.constexpr = N % OUTPUTS == 0 and ROW % (LANES * INPUTS) == 0
    dtype: tl.constexpr = x.dtype.element_ty
    outputs, tokens = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, TOKENS)
    at, real = tokens[None, :] * N + outputs[:, None], (tokens[None, :] < rows) & (outputs[:, None] < N)
    before = tl.load(residual + at, real).to(tl.float32) if ADD else 0.0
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
                # The gain goes on the weights: on x, which is not yet normalised, it could overflow.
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
    _finish(tl.sum(y, 0), tl.sum(up, 0), diagonal[None, :], before, out + at, real, K, EPS, NORM, GATED)


def launch(
    wrap: Callable[[Any], Any], x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int,
    norm: Tensor | None, eps: float, gated: bool, residual: Tensor | None, tiling: list[int],
) -> Tensor:  # fmt: skip
    """`tiling` is a tile's tokens, outputs and stored inputs, then the lanes, the warps and the pipeline's stages."""
    tokens, outputs, inputs, lanes, warps, stages = tiling
    (rows, k), n = x.shape, weight.shape[0] // (1 + gated)
    out = torch.empty((rows, n), dtype=x.dtype, device=x.device)
    optional = [x if tensor is None else tensor for tensor in (scales, norm, residual)]
    (wrap(one_row) if tokens == 1 else wrap(few_rows))[(-(-n // outputs),)](
        x, weight, *optional, out, rows, N=n, K=k, ROW=weight.shape[1], KIND=KINDS.index(kind), GROUP=group,
        EPS=eps, NORM=norm is not None, GATED=gated, ADD=residual is not None,
        OUTPUTS=outputs, INPUTS=inputs, LANES=lanes, TOKENS=tokens, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::linear", mutates_args=())
def linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, norm: Tensor | None, eps: float,
    gated: bool, residual: Tensor | None, tiling: list[int],
) -> Tensor:  # fmt: skip
    return launch(wrap_triton, x, weight, scales, kind, group, norm, eps, gated, residual, tiling)


def tilings(rows: int, kind: str, group: int, dtype: torch.dtype) -> list[list[int]]:
    """Those worth timing. The last runs on every GPU and Triton that is supported."""
    if rows == 1:
        tiles = [(2, 1024), (2, 2048), (4, 512), (4, 1024)]
        if kind != "plain":
            tiles = [(8, 256), (8, 512), (8, 1024), (4, 512), (4, 1024)]
        return [[1, outputs, inputs, 1, inputs // 256, 1] for outputs, inputs in tiles]
    most = 128 if kind == "plain" else min(64, group // (2 if kind == "int4" else 1))
    safe = [MAX_ROWS, 16, min(most, 32 if dtype == torch.float32 else 64), 4, 4, 3]
    if dtype == torch.float32:
        return [safe]
    shapes = [(16, 64, 4, 3), (16, 64, 4, 5), (16, 128, 4, 3), (8, 128, 4, 3), (32, 64, 4, 3), (16, 64, 8, 3)]
    found = {(8 if rows <= 8 else 16, n, min(k, most), lanes, lanes, stages) for n, k, lanes, stages in shapes}
    return [*(list(tiling) for tiling in sorted(found) if list(tiling) != safe), safe]
