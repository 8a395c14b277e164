"""Products on FP8 tensor cores, which need SM 8.9, and the rounding of their activations.

There is a scale for each 128 inputs of a token, and for each 128 × 128 block or each row of the weight. The sums stay
in the tensor cores' accumulator, which is rescaled from each block's unit to the next one's, as a second accumulator
takes too many registers. The accumulator keeps about 14 bits: over 9,728 inputs it errs by 0.2%, where rounding to FP8
errs by 3%.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.matmul import place_tile, silu, store_tile
from compile.backends.kernels.persistent import allow_descriptors, has_tma
from compile.weights.matrices import FP8_BLOCK, FP8_MAX

_GROUPS = 16
# A tile's rows and blocks of stored outputs, the warps, the pipeline's stages, and the persistent programs on a
# multiprocessor, which use TMA. With none, each tile has a program.
_TILINGS = [(128, 2, 8, 4, 1), (128, 1, 4, 3, 2), (64, 2, 4, 2, 0), (64, 1, 4, 3, 0)]
# A block of zeros may have a scale of 0.
SMALLEST_UNIT = tl.constexpr(1e-25)
BLOCK, MAX_CODE = tl.constexpr(FP8_BLOCK), tl.constexpr(FP8_MAX)


@triton.jit
def round_groups(values):  # type: ignore[no-untyped-def]
    """Each row is a group. Returns the codes, and the rows' scales."""
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / MAX_CODE
    return (values * (1 / scale)[:, None]).to(tl.float8e4nv), scale


@triton.jit
def quantize_kernel(  # type: ignore[no-untyped-def]
    x, norm, codes, scales, rows,
    K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Quantizes a token's activations, after the norm or the gate ahead of the layer. A norm needs the whole row."""
    token, groups = tl.program_id(0), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inputs = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    row, valid = x + token.to(tl.int64) * (2 * K if GATED else K) + inputs, inputs < K
    values = tl.load(row, valid, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(row + K, valid, 0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values) / K + EPS) * tl.load(norm + inputs, valid, 0.0).to(tl.float32)
    rounded, scale = round_groups(values)
    tl.store(codes + token * K + inputs, rounded, valid)
    tl.store(scales + groups * rows + token, scale, groups < K // BLOCK)


@triton_op("stillframe::round_float8", mutates_args=())
def quantize(x: Tensor, norm: Tensor | None, eps: float, gated: bool) -> tuple[Tensor, Tensor]:
    """The codes, and their scales as [K / 128, rows]."""
    rows, k = x.shape[0], x.shape[1] // (1 + gated)
    codes = torch.empty((rows, k), dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty((k // FP8_BLOCK, rows), dtype=torch.float32, device=x.device)
    groups = _GROUPS if norm is None else triton.next_power_of_2(k // FP8_BLOCK)
    wrap_triton(quantize_kernel)[rows, -(-k // (groups * FP8_BLOCK))](
        x, x if norm is None else norm, codes, scales, rows,
        K=k, EPS=eps, NORM=norm is not None, GATED=gated, GROUPS=groups,
    )  # fmt: skip
    return codes, scales


@triton.jit
def _tiles(at, rows, K: tl.constexpr, ROWS: tl.constexpr, TMA: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.make_tensor_descriptor(at, [rows, K], [K, 1], [ROWS, BLOCK]) if TMA else at


@triton.jit
def _load_tile(tiles, first, step, rows, K: tl.constexpr, ROWS: tl.constexpr, TMA: tl.constexpr):  # type: ignore[no-untyped-def]
    if TMA:
        tile = tiles.load([first, step * BLOCK])
    else:
        lines = tl.minimum(first + tl.arange(0, ROWS), rows - 1)
        tile = tl.load(tiles + lines[:, None] * K + step * BLOCK + tl.arange(0, BLOCK)[None, :])
    return tile


@triton.jit
def fp8_kernel(  # type: ignore[no-untyped-def]
    x, x_scales, weight, scales, residual, out, out_scales, rows,
    N: tl.constexpr, K: tl.constexpr, BY_ROW: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, PAIR: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A tile is one block of outputs, or a PAIR: two neighbours, or a gate and its up projection.

    That gives a whole group of the next product's inputs, so a GATED result is rounded to FP8 here.
    """
    WIDTH: tl.constexpr = 2 * BLOCK if PAIR and not GATED else BLOCK
    APART: tl.constexpr = N if GATED else BLOCK * PAIR
    STORED: tl.constexpr = N * (1 + GATED)
    STEPS: tl.constexpr = K // BLOCK
    down, within = tl.cdiv(rows, BLOCK_M), tl.arange(0, BLOCK)
    x_tiles, weight_tiles = _tiles(x, rows, K, BLOCK_M, TMA), _tiles(weight, STORED, K, BLOCK, TMA)
    for tile in tl.range(tl.program_id(0), down * (N // WIDTH), tl.num_programs(0)):
        row, column = place_tile(tl.cast(tile, tl.int32), down, N // WIDTH)
        row, column = row * BLOCK_M, column * WIDTH
        tokens, outputs, own = row + tl.arange(0, BLOCK_M), column + within, scales + column // BLOCK * STEPS
        y, z = tl.zeros((BLOCK_M, BLOCK), tl.float32), tl.zeros((BLOCK_M, BLOCK), tl.float32)
        # Triton does not pipeline such small loads, so each step reads the next one's scales.
        scale, left, right = tl.load(x_scales + tokens, tokens < rows, 0.0), 1.0, 1.0
        if not BY_ROW:
            left, right = tl.load(own), tl.load(own + APART // BLOCK * STEPS)
        y_unit, z_unit = scale, scale
        for step in range(STEPS):
            first = tl.maximum(scale * left, SMALLEST_UNIT, propagate_nan=tl.PropagateNan.ALL)
            second = tl.maximum(scale * right, SMALLEST_UNIT, propagate_nan=tl.PropagateNan.ALL)
            following = tl.minimum(step + 1, STEPS - 1)
            scale = tl.load(x_scales + (following * rows + tokens), tokens < rows, 0.0)
            if not BY_ROW:
                left, right = tl.load(own + following), tl.load(own + APART // BLOCK * STEPS + following)
            values = _load_tile(x_tiles, row, step, rows, K, BLOCK_M, TMA)
            stored = _load_tile(weight_tiles, column, step, STORED, K, BLOCK, TMA)
            if PAIR:
                beside = _load_tile(weight_tiles, column + APART, step, STORED, K, BLOCK, TMA)
                z, z_unit = tl.dot(values, tl.trans(beside), z * tl.fdiv(z_unit, second)[:, None]), second
            y, y_unit = tl.dot(values, tl.trans(stored), y * tl.fdiv(y_unit, first)[:, None]), first
        y, z = y * y_unit[:, None], z * z_unit[:, None]
        if BY_ROW:
            y, z = y * tl.load(scales + outputs)[None, :], z * tl.load(scales + outputs + APART)[None, :]
        if GATED:
            y, y_scale = round_groups(silu(y, True) * z)
            tl.store(out_scales + column // BLOCK * rows + tokens, y_scale, tokens < rows)
        store_tile(y, residual, out, tokens, outputs, rows, N, ADD)
        if PAIR and not GATED:
            store_tile(z, residual, out, tokens, outputs + BLOCK, rows, N, ADD)


def launch(
    function: Any, x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, gated: bool, residual: Tensor | None,
    dtype: torch.dtype, tiling: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and its scales if it is gated. Like `x_scales`, they are [groups, rows]."""
    block_m, blocks, warps, stages, programs = tiling
    (rows, k), n = x.shape, weight.shape[0] // (1 + gated)
    out = torch.empty((rows, n), dtype=x.dtype if gated else dtype, device=x.device)
    out_scales = torch.empty((n // FP8_BLOCK, rows), dtype=torch.float32, device=x.device)
    allow_descriptors()
    function[(programs or (rows + block_m - 1) // block_m * (weight.shape[0] // (blocks * FP8_BLOCK)),)](
        x, x_scales, weight, scales, x if residual is None else residual, out, out_scales, rows, N=n, K=k,
        BY_ROW=scales.shape[0] == weight.shape[0], GATED=gated, ADD=residual is not None, BLOCK_M=block_m,
        PAIR=blocks == 2, TMA=programs > 0, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out, out_scales


@triton_op("stillframe::float8", mutates_args=())
def matmul(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, gated: bool, residual: Tensor | None,
    dtype: torch.dtype, tiling: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return launch(wrap_triton(fp8_kernel), x, x_scales, weight, scales, gated, residual, dtype, tiling)


def matmul_cublas(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # Private API, torch 2.8 to 2.14. Not every version and GPU takes block scales, so the backend tries it first.
    return torch._scaled_mm(x, weight.t(), x_scales.t(), scales.t(), out_dtype=dtype)


def tilings(outputs: int, gated: bool, multiprocessors: int) -> list[list[int]]:
    """The candidates for autotuning. The last one runs on every GPU with FP8 tensor cores."""
    return [
        [rows, blocks, *rest, each * multiprocessors]
        for rows, blocks, *rest, each in _TILINGS
        if (blocks == 2 or not gated) and outputs % (blocks * FP8_BLOCK) == 0 and (not each or has_tma())
    ]
