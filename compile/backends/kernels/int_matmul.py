"""The product of many FP16 rows with integer weights, which are dequantized in registers as in Marlin and Machete.

The weight is the left operand, as on Hopper only that one can come from registers. A 16-bit word of it holds the codes
that one thread of an MMA takes, so no dequantized tile goes through shared memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.matmul import silu
from compile.backends.kernels.ptx import broadcast_half2, prefetch
from compile.backends.kernels.quantized import INT4, KINDS, split_scale
from compile.config.buckets import SOME_ROWS

# A tile's rows, stored outputs and inputs, then the warps and the pipeline's stages.
_TILINGS = [(128, 64, 128, 4, 3), (256, 64, 128, 4, 3), (256, 128, 64, 8, 5), (256, 128, 128, 8, 3)]
_SOME_ROWS_TILINGS = [(128, 64, 128, 4, 3), (64, 64, 128, 4, 3), (32, 64, 128, 4, 4)]
# The weights for so many inputs ahead are brought into L2.
AHEAD = tl.constexpr(1024)
_MAX_SPLITS = 8

# A code becomes the mantissa of FP16's 1024, or of its 64 for a byte's high half. The zero point has that added.
_SCALE = " sub.rn.f16x2 {0}, {0}, {1}; mul.rn.f16x2 {0}, {0}, {2}; mov.b32 {{{3}}}, {0};"
BYTES = tl.constexpr(
    "{ .reg .b32 w; mov.b32 w, {$2, $2}; prmt.b32 w, w, 0x64, 0x4140;" + _SCALE.format("w", "$4", "$3", "$0, $1") + " }"
)
NIBBLES = tl.constexpr(
    "{ .reg .b32 w, low, high; mov.b32 w, {$4, $4}; prmt.b32 w, w, 0, 0x4140;"
    " lop3.b32 low, w, 0x000F000F, 0x64006400, 0xEA; lop3.b32 high, w, 0x00F000F0, 0x54005400, 0xEA;"
    + _SCALE.format("low", "$6", "$5", "$0, $1") + _SCALE.format("high", "$7", "$5", "$2, $3") + " }"
)  # fmt: skip


@triton.jit
def _dequantize(words, scales, KIND: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    scale, zero = split_scale(scales)
    scale, low = broadcast_half2(scale), broadcast_half2(zero + 1024)
    if KIND == INT4:
        a, b, c, d = tl.inline_asm_elementwise(
            NIBBLES, "=h,=h,=h,=h,h,r,r,r", [words, scale, low, broadcast_half2(zero + 64)],
            (tl.float16, tl.float16, tl.float16, tl.float16), True, 1,
        )  # fmt: skip
        runs = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (BLOCK_N, BLOCK_K // 16, 4, 2, 2))
        tile = tl.permute(runs, (0, 1, 3, 2, 4))
    else:
        a, b = tl.inline_asm_elementwise(BYTES, "=h,=h,h,r,r", [words, scale, low], (tl.float16, tl.float16), True, 1)
        tile = tl.join(a, b)
    return tl.reshape(tile, (BLOCK_N, BLOCK_K))


@triton.jit
def _await_products(WGMMA: tl.constexpr):  # type: ignore[no-untyped-def]
    """Triton 3.6 leaves Hopper's products running into the loop's next turn, which overwrites their left operand."""
    if WGMMA:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def int_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, scales, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, WGMMA: tl.constexpr,
):  # fmt: skip
    """N counts the outputs. Each of SPLITS programs takes a part of the inputs, and writes a partial sum."""
    CODES: tl.constexpr = 4 if KIND == INT4 else 2
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    DEPTH: tl.constexpr = (K // BLOCK_K + SPLITS - 1) // SPLITS * BLOCK_K
    tokens, first = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1) * WIDTH
    split, lines = tl.program_id(2), tl.arange(0, BLOCK_N)[:, None]
    if GATED:  # A thread holds rows 8 apart: a gate and its up projection.
        lines = tl.minimum(first + lines // 16 * 8 + lines % 8, N - 1) + lines // 8 % 2 * N
    else:
        lines = tl.minimum(first + lines, N - 1)
    values = x + tl.minimum(tokens, rows - 1)[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
    stored = weight.to(tl.pointer_type(tl.int16)) + lines * (K // CODES) + tl.arange(0, BLOCK_K // CODES)[None, :]
    ahead = weight.to(tl.pointer_type(tl.int16)) + lines * (K // CODES) + AHEAD // CODES
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(split * (DEPTH // BLOCK_K), tl.minimum(split * DEPTH + DEPTH, K) // BLOCK_K):
        _await_products(WGMMA)
        prefetch(ahead + step * (BLOCK_K // CODES), lines * 0 + step * BLOCK_K < K - AHEAD)
        words = tl.load(stored + step * (BLOCK_K // CODES))
        scale = tl.load(scales + lines * (K // GROUP) + step * BLOCK_K // GROUP)
        tile = _dequantize(words, scale, KIND, BLOCK_N, BLOCK_K)
        y = tl.dot(tile, tl.load(values + step * BLOCK_K), y)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(y, (BLOCK_N // 16, 2, 8, BLOCK_M)), (0, 2, 3, 1)))
        result = tl.reshape(silu(gate, True) * up, (WIDTH, BLOCK_M))
    else:
        result = y
    outputs = first + tl.arange(0, WIDTH)[:, None]
    at, valid = (split * rows + tokens[None, :]) * N + outputs, (tokens[None, :] < rows) & (outputs < N)
    if ADD:
        result += tl.load(residual + at, valid, 0.0).to(tl.float32)
    tl.store(out + at, result.to(out.dtype.element_ty), valid)


def launch(
    function: Any, x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, gated: bool,
    residual: Tensor | None, tiling: list[int], fp32: bool = False,
) -> Tensor:  # fmt: skip
    """Returns [splits × rows, outputs]."""
    block_m, block_n, block_k, warps, stages, splits = tiling
    (rows, k), n = x.shape, codes.shape[0] // (1 + gated)
    out = torch.empty((splits * rows, n), dtype=torch.float32 if fp32 or splits > 1 else x.dtype, device=x.device)
    function[(rows + block_m - 1) // block_m, -(-codes.shape[0] // block_n), splits](
        x, codes, scales, x if residual is None else residual, out, rows, N=n, K=k, KIND=KINDS.index(kind), GROUP=group,
        GATED=gated, ADD=residual is not None, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, SPLITS=splits,
        WGMMA=x.is_cuda and torch.cuda.get_device_capability()[0] == 9, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::int_matmul", mutates_args=())
def _partial_sums(
    x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, gated: bool, residual: Tensor | None,
    tiling: list[int], fp32: bool,
) -> Tensor:  # fmt: skip
    return launch(wrap_triton(int_matmul_kernel), x, codes, scales, kind, group, gated, residual, tiling, fp32)


def matmul(
    x: Tensor, codes: Tensor, scales: Tensor | None, kind: str, group: int, gated: bool, residual: Tensor | None,
    tiling: list[int], fp32: bool,
) -> Tensor:  # fmt: skip
    """A gated product has one split. Of several, Inductor adds up the sums and the residual in one kernel."""
    splits = tiling[-1]
    y: Tensor = _partial_sums(x, codes, scales, kind, group, gated, residual if splits == 1 else None, tiling, fp32)
    if splits == 1:
        return y
    y = y.view(splits, x.shape[0], -1).sum(0)
    return (y if residual is None else y + residual).to(torch.float32 if fp32 else x.dtype)


def tilings(x: Tensor, outputs: int, kind: str, group: int, gated: bool, multiprocessors: int) -> list[list[int]]:
    """The candidates for autotuning. Those with too few tiles to fill the GPU are also tried with split-K."""
    if x.dtype != torch.float16 or not kind.startswith("int"):
        return []
    found = []
    for block_m, block_n, deepest, *rest in _TILINGS if len(x) > SOME_ROWS else _SOME_ROWS_TILINGS:
        tiles, block_k = -(-len(x) // block_m) * -(-outputs // block_n), min(deepest, group)
        splits = 1 if gated else min(2 * multiprocessors // tiles, x.shape[1] // block_k, _MAX_SPLITS)
        found += [[block_m, block_n, block_k, *rest, count] for count in {1, max(splits, 1)}]
    return found
