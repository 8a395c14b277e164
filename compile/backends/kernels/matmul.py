"""A matrix product for many rows, with its bias, activation and residual in the epilogue.

Quantized weights are dequantized a tile at a time on their way to the tensor cores, so they are never expanded.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.quantized import INT4, KINDS, PLAIN, decode, read_scale

ACTIVATIONS = ("none", "gelu", "swiglu")
_, GELU, SWIGLU = map(tl.constexpr, range(len(ACTIVATIONS)))
# Programs go down so many tiles of rows before they move across, so that those which run together share L2.
BAND = tl.constexpr(8)

# A tile's rows, stored outputs and inputs, then the warps and the pipeline's stages.
_TILINGS = [
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 8, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 32, 4, 4),
    (64, 128, 64, 4, 4),
]
_FEW_ROWS_TILINGS = [(64, 128, 64, 4, 4), (64, 64, 128, 4, 4), (32, 32, 128, 4, 4)]
_SAFE = (64, 64, 32, 4, 3)


@triton.jit
def _dot(x, tile, y):  # type: ignore[no-untyped-def]
    return tl.dot(x, tile, y, input_precision="ieee")


@triton.jit
def place_tile(tile, down, ACROSS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Its row and column among the tiles."""
    top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height


@triton.jit
def _gate(y, half, APPROXIMATE: tl.constexpr):  # type: ignore[no-untyped-def]
    """y × sigmoid(2 × half). APPROXIMATE takes the GPU's own tanh, which is as precise as FP16."""
    if APPROXIMATE:
        y *= 0.5
        y += y * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    else:
        y *= tl.sigmoid(2 * half)
    return y


@triton.jit
def silu(y, APPROXIMATE: tl.constexpr):  # type: ignore[no-untyped-def]
    return _gate(y, y * 0.5, APPROXIMATE)


@triton.jit
def activate(y, ACTIVATION: tl.constexpr, APPROXIMATE: tl.constexpr):  # type: ignore[no-untyped-def]
    """GELU in its tanh form."""
    if ACTIVATION == GELU:
        y = _gate(y, y * (0.7978845608028654 + 0.035677408136300125 * y * y), APPROXIMATE)
    return y


@triton.jit
def store_tile(  # type: ignore[no-untyped-def]
    y, residual, out, tokens, outputs, rows, N: tl.constexpr, ADD: tl.constexpr
):  # fmt: skip
    at, valid = tokens[:, None] * N + outputs[None, :], (tokens[:, None] < rows) & (outputs[None, :] < N)
    if ADD:
        y += tl.load(residual + at, valid, 0.0).to(tl.float32)
    tl.store(out + at, y.to(out.dtype.element_ty), valid)


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    x, weight, scales, bias, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    BIAS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, APPROXIMATE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """N counts the outputs. Under SWIGLU the weight has as many rows for the gate, and then as many again."""
    WIDTH: tl.constexpr = BLOCK_N // 2 if ACTIVATION == SWIGLU else BLOCK_N
    row, column = place_tile(tl.program_id(0), tl.cdiv(rows, BLOCK_M), (N + WIDTH - 1) // WIDTH)
    tokens, first = row * BLOCK_M + tl.arange(0, BLOCK_M), column * WIDTH
    # A tile that overhangs reads some rows again, so the loop needs no mask. A gate lies beside its up projection.
    columns = tl.arange(0, BLOCK_N)
    if ACTIVATION == SWIGLU:
        lines = tl.minimum(first + columns // 2, N - 1) + columns % 2 * N
    else:
        lines = tl.minimum(first + columns, N - 1)
    x_rows = x + (tokens % rows)[:, None] * K

    STEP: tl.constexpr = BLOCK_K // 2 if KIND == INT4 else BLOCK_K
    ROW: tl.constexpr = K // 2 if KIND == INT4 else K
    along = tl.arange(0, STEP)
    # In Int4, each run of 8 bytes holds 8 inputs in its low halves and the next 8 in its high halves.
    values = x_rows + (along // 8 * 16 + along % 8 if KIND == INT4 else along)[None, :]
    stored = weight + lines[None, :] * ROW + along[:, None]
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in tl.range(0, K, BLOCK_K):
        if KIND != PLAIN:
            codes = tl.load(stored).to(tl.int16)
            scale, zero = read_scale(scales, lines[None, :], start, lines[None, :] >= 0, K, KIND, GROUP)
            if KIND == INT4:
                y = _dot(tl.load(values), decode(codes & 15, scale, zero, KIND, x.dtype.element_ty), y)
                y = _dot(tl.load(values + 8), decode(codes >> 4, scale, zero, KIND, x.dtype.element_ty), y)
            else:
                y = _dot(tl.load(values), decode(codes, scale, zero, KIND, x.dtype.element_ty), y)
        elif K % BLOCK_K == 0:
            y = _dot(tl.load(values), tl.load(stored), y)
        else:
            y = _dot(
                tl.load(values, along[None, :] < K - start, 0.0), tl.load(stored, along[:, None] < K - start, 0.0), y
            )
        values += BLOCK_K
        stored += STEP

    if BIAS:
        y += tl.load(bias + lines).to(tl.float32)[None, :]
    if ACTIVATION == SWIGLU:
        gate, up = tl.split(tl.reshape(y, (BLOCK_M, WIDTH, 2)))
        result = silu(gate, APPROXIMATE) * up
    else:
        result = activate(y, ACTIVATION, APPROXIMATE)
    store_tile(result, residual, out, tokens, first + tl.arange(0, WIDTH), rows, N, ADD)


def launch(
    function: Any, x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, bias: Tensor | None,
    activation: str, residual: Tensor | None, tiling: list[int], fp32: bool = False,
) -> Tensor:  # fmt: skip
    block_m, block_n, block_k, warps, stages = tiling
    (rows, k), n = x.shape, weight.shape[0] // (2 if activation == "swiglu" else 1)
    out = torch.empty((rows, n), dtype=torch.float32 if fp32 else x.dtype, device=x.device)
    optional = [x if tensor is None else tensor for tensor in (scales, bias, residual)]
    function[((rows + block_m - 1) // block_m * -(-weight.shape[0] // block_n),)](
        x, weight, *optional, out, rows, N=n, K=k, KIND=KINDS.index(kind), GROUP=group,
        BIAS=bias is not None, ACTIVATION=ACTIVATIONS.index(activation), ADD=residual is not None,
        APPROXIMATE=x.device.type != "cpu" and x.dtype != torch.float32,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::matmul", mutates_args=())
def matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, group: int, bias: Tensor | None, activation: str,
    residual: Tensor | None, tiling: list[int], fp32: bool,
) -> Tensor:  # fmt: skip
    return launch(wrap_triton(kernel), x, weight, scales, kind, group, bias, activation, residual, tiling, fp32)


def tilings(rows: int, kind: str, group: int, dtype: torch.dtype) -> list[list[int]]:
    """The candidates for autotuning. The last one runs on every supported GPU and version of Triton."""
    found = [] if dtype == torch.float32 else _TILINGS if rows > 128 else _FEW_ROWS_TILINGS
    deepest = 128 if kind == "plain" else group  # A quantized tile has one scale a row.
    return [
        list(tiling) for tiling in dict.fromkeys((m, n, min(k, deepest), *rest) for m, n, k, *rest in [*found, _SAFE])
    ]
