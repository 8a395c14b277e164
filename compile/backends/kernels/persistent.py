"""Hopper's matrix product for 16-bit weights: a persistent kernel whose tiles come through TMA.

Each program takes many tiles, and loads the next during this one's epilogue. `matmul` is the kernel for other GPUs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.matmul import ACTIVATIONS, SWIGLU, activate, place_tile, silu, store_tile

# Up to this many rows beyond the last whole tile get narrow tiles of their own, in place of a row of wide ones.
TAIL = tl.constexpr(16)
# A tile's rows, stored outputs and inputs, the warps, the pipeline's stages, and the programs on a multiprocessor.
_TILINGS = [(128, 128, 64, 4, 3, 2), (128, 256, 64, 8, 3, 1), (64, 256, 64, 4, 5, 1)]


@triton.jit
def _finish(  # type: ignore[no-untyped-def]
    y, bias, outputs, N: tl.constexpr, BIAS: tl.constexpr, ACTIVATION: tl.constexpr, APPROXIMATE: tl.constexpr
):  # fmt: skip
    if BIAS:
        y += tl.load(bias + outputs, outputs < N, 0.0).to(tl.float32)[None, :]
    return activate(y, ACTIVATION, APPROXIMATE)


@triton.jit
def _multiply_tiles(  # type: ignore[no-untyped-def]
    x, weight, bias, residual, out, top, rows, program,
    N: tl.constexpr, K: tl.constexpr, BIAS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    APPROXIMATE: tl.constexpr, PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """This program's share of the rows from `top` to `rows`. TMA reads zeros where a tile overhangs."""
    HALF: tl.constexpr = BLOCK_N // 2
    WIDTH: tl.constexpr = HALF if ACTIVATION == SWIGLU else BLOCK_N
    down = tl.cdiv(rows - top, BLOCK_M)
    tiles = down * ((N + WIDTH - 1) // WIDTH)
    if program < tiles:
        x_tiles = tl.make_tensor_descriptor(x, [rows, K], [K, 1], [BLOCK_M, BLOCK_K])
        if ACTIVATION == SWIGLU:
            weight_tiles = tl.make_tensor_descriptor(weight, [2, N, K], [N * K, K, 1], [2, HALF, BLOCK_K])
        else:
            weight_tiles = tl.make_tensor_descriptor(weight, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
        for tile in tl.range(program, tiles, PROGRAMS, flatten=True):
            row, column = place_tile(tl.cast(tile, tl.int32), down, (N + WIDTH - 1) // WIDTH)
            row, column = top + row * BLOCK_M, column * WIDTH
            y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for start in range(0, K, BLOCK_K):
                if ACTIVATION == SWIGLU:
                    stored = tl.reshape(weight_tiles.load([0, column, start]), (BLOCK_N, BLOCK_K))
                else:
                    stored = weight_tiles.load([column, start])
                y = tl.dot(x_tiles.load([row, start]), tl.trans(stored), y)

            # A half at a time, which takes half the registers and shared memory.
            left, right = tl.split(tl.permute(tl.reshape(y, (BLOCK_M, 2, HALF)), (0, 2, 1)))
            tokens, outputs = row + tl.arange(0, BLOCK_M), column + tl.arange(0, HALF)
            left = _finish(left, bias, outputs, N, BIAS, ACTIVATION, APPROXIMATE)
            if ACTIVATION == SWIGLU:
                up = _finish(right, bias + N, outputs, N, BIAS, ACTIVATION, APPROXIMATE)
                store_tile(silu(left, APPROXIMATE) * up, residual, out, tokens, outputs, rows, N, ADD)
            else:
                store_tile(left, residual, out, tokens, outputs, rows, N, ADD)
                right = _finish(right, bias, outputs + HALF, N, BIAS, ACTIVATION, APPROXIMATE)
                store_tile(right, residual, out, tokens, outputs + HALF, rows, N, ADD)


@triton.jit
def persistent_kernel(  # type: ignore[no-untyped-def]
    x, weight, bias, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, BIAS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    APPROXIMATE: tl.constexpr, PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    whole = tl.where(rows % BLOCK_M <= TAIL, rows // BLOCK_M * BLOCK_M, rows)
    _multiply_tiles(
        x, weight, bias, residual, out, 0, whole, program,
        N, K, BIAS, ACTIVATION, ADD, APPROXIMATE, PROGRAMS, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    _multiply_tiles(  # The last programs had the least to do.
        x, weight, bias, residual, out, whole, rows, PROGRAMS - 1 - program,
        N, K, BIAS, ACTIVATION, ADD, APPROXIMATE, PROGRAMS, TAIL, 64, 128,
    )  # fmt: skip


def has_tma() -> bool:
    return torch.cuda.get_device_capability()[0] == 9 and torch.__version__ >= "2.11"


def allow_descriptors() -> None:
    """Each program writes its TMA descriptors to scratch memory."""
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def launch(
    function: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None,
    tiling: list[int],
) -> Tensor:  # fmt: skip
    block_m, block_n, block_k, warps, stages, programs = tiling
    (rows, k), n = x.shape, weight.shape[0] // (2 if activation == "swiglu" else 1)
    out = torch.empty((rows, n), dtype=x.dtype, device=x.device)
    allow_descriptors()
    function[(programs,)](
        x, weight, x if bias is None else bias, x if residual is None else residual, out, rows, N=n, K=k,
        BIAS=bias is not None, ACTIVATION=ACTIVATIONS.index(activation), ADD=residual is not None,
        APPROXIMATE=x.is_cuda, PROGRAMS=programs, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::persistent_matmul", mutates_args=())
def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None, tiling: list[int]
) -> Tensor:
    return launch(wrap_triton(persistent_kernel), x, weight, bias, activation, residual, tiling)


def tilings(x: Tensor, multiprocessors: int) -> list[list[int]]:
    """The candidates for autotuning, if this GPU has TMA and x's rows are aligned for it."""
    if not has_tma() or x.dtype == torch.float32 or x.shape[1] % 8 or x.shape[0] <= 128:
        return []
    return [[*tiling, each * multiprocessors] for *tiling, each in _TILINGS]
