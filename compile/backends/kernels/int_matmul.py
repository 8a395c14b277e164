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
from compile.backends.kernels.persistent import allow_descriptors, has_tma
from compile.backends.kernels.ptx import broadcast_half2, prefetch
from compile.backends.kernels.quantized import INT4, KINDS, split_scale
from compile.config.buckets import SOME_ROWS

# A tile's rows, stored outputs and inputs, the warps, the pipeline's stages, and the persistent programs on a
# multiprocessor, which use TMA. With none, each tile has a program. Where several share a multiprocessor, one
# dequantizes while another multiplies.
_TILINGS = [(128, 64, 128, 4, 3, 0), (256, 128, 128, 8, 3, 0), (256, 64, 64, 4, 3, 2), (128, 64, 128, 4, 2, 3)]
_SOME_ROWS_TILINGS = [(128, 64, 128, 4, 3, 0), (64, 64, 128, 4, 3, 0), (32, 64, 128, 4, 4, 0)]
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
def _multiply_tile(  # type: ignore[no-untyped-def]
    x, codes, weight, scales, residual, out, rows, tile,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, WGMMA: tl.constexpr,
    TMA: tl.constexpr,
):  # fmt: skip
    """With TMA, x and `codes` are descriptors. `weight` points to the codes' words."""
    ROW: tl.constexpr = K // (4 if KIND == INT4 else 2)
    SPAN: tl.constexpr = BLOCK_K * ROW // K
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    ACROSS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = (K // BLOCK_K + SPLITS - 1) // SPLITS
    down = tl.cdiv(rows, BLOCK_M)
    top, first = tile % down * BLOCK_M, tile // down % ACROSS * WIDTH
    split = tile // (down * ACROSS) if SPLITS > 1 else 0
    tokens, lines = top + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[:, None]
    if GATED:  # A thread holds rows 8 apart: a gate and its up projection.
        lines = tl.minimum(first + lines // 16 * 8 + lines % 8, N - 1) + lines // 8 % 2 * N
    else:
        lines = tl.minimum(first + lines, N - 1)
    y, stored = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), weight + lines * ROW
    if not TMA:
        x = x + (tokens % rows)[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
        codes = stored + tl.arange(0, SPAN)[None, :]
    for step in tl.range(split * STEPS, tl.minimum(split * STEPS + STEPS, K // BLOCK_K)):
        _await_products(WGMMA)
        prefetch(stored + AHEAD * ROW // K + step * SPAN, lines * 0 + step * BLOCK_K < K - AHEAD)
        if not TMA:
            words = tl.load(codes + step * SPAN)
        elif GATED:
            words = tl.reshape(codes.load([first // 8, 0, 0, step * SPAN]), (BLOCK_N, SPAN))
        else:
            words = codes.load([first, step * SPAN])
        scale = tl.load(scales + lines * (K // GROUP) + step * BLOCK_K // GROUP)
        values = tl.trans(x.load([top, step * BLOCK_K])) if TMA else tl.load(x + step * BLOCK_K)
        y = tl.dot(_dequantize(words, scale, KIND, BLOCK_N, BLOCK_K), values, y)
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


@triton.jit
def int_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, scales, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, WGMMA: tl.constexpr,
    TMA: tl.constexpr,
):  # fmt: skip
    """N counts the outputs. Each of a tile's SPLITS takes a part of the inputs, and writes a partial sum."""
    ROW: tl.constexpr = K // (4 if KIND == INT4 else 2)
    SPAN: tl.constexpr = BLOCK_K * ROW // K
    words = weight.to(tl.pointer_type(tl.int16))
    if TMA:
        inputs = tl.make_tensor_descriptor(x, [rows, K], [K, 1], [BLOCK_M, BLOCK_K])
        if GATED:
            codes = tl.make_tensor_descriptor(
                words, [N // 8, 2, 8, ROW], [8 * ROW, N * ROW, ROW, 1], [BLOCK_N // 16, 2, 8, SPAN]
            )
        else:
            codes = tl.make_tensor_descriptor(words, [N, ROW], [ROW, 1], [BLOCK_N, SPAN])
        tiles = tl.cdiv(rows, BLOCK_M) * ((N * (1 + GATED) + BLOCK_N - 1) // BLOCK_N) * SPLITS
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0)):
            _multiply_tile(
                inputs, codes, words, scales, residual, out, rows, tl.cast(tile, tl.int32),
                N, K, KIND, GROUP, GATED, ADD, BLOCK_M, BLOCK_N, BLOCK_K, SPLITS, WGMMA, TMA,
            )  # fmt: skip
    else:
        _multiply_tile(
            x, words, words, scales, residual, out, rows, tl.program_id(0),
            N, K, KIND, GROUP, GATED, ADD, BLOCK_M, BLOCK_N, BLOCK_K, SPLITS, WGMMA, TMA,
        )  # fmt: skip


def launch(
    function: Any, x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, gated: bool,
    residual: Tensor | None, tiling: list[int], fp32: bool = False,
) -> Tensor:  # fmt: skip
    """Returns [splits × rows, outputs]."""
    block_m, block_n, block_k, warps, stages, programs, splits = tiling
    (rows, k), n = x.shape, codes.shape[0] // (1 + gated)
    out = torch.empty((splits * rows, n), dtype=torch.float32 if fp32 or splits > 1 else x.dtype, device=x.device)
    allow_descriptors()
    function[(programs or (rows + block_m - 1) // block_m * -(-codes.shape[0] // block_n) * splits,)](
        x, codes, scales, x if residual is None else residual, out, rows, N=n, K=k, KIND=KINDS.index(kind), GROUP=group,
        GATED=gated, ADD=residual is not None, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, SPLITS=splits,
        WGMMA=x.is_cuda and torch.cuda.get_device_capability()[0] == 9, TMA=programs > 0,
        num_warps=warps, num_stages=stages,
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
    for block_m, block_n, deepest, *rest, each in _TILINGS if len(x) > SOME_ROWS else _SOME_ROWS_TILINGS:
        tiles, block_k = -(-len(x) // block_m) * -(-outputs // block_n), min(deepest, group)
        splits = 1 if gated else min(max(each, 2) * multiprocessors // tiles, x.shape[1] // block_k, _MAX_SPLITS)
        if not each or (has_tma() and outputs % 16 == 0):
            found += [[block_m, block_n, block_k, *rest, each * multiprocessors, n] for n in {1, max(splits, 1)}]
    return found
