"""Some dozens of rows times an integer matrix, which is unpacked in registers on its way to the tensor cores.

The weight is the left operand, as only that one can come from registers on a Hopper. It is read as 16-bit words, and
each code of a word belongs to a plane with a product of its own. Any other way, Triton takes the unpacked tile through
shared memory. So the inputs are first dealt out to the planes. It is for FP16.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels.stored import INT4, KINDS, read_scale
from compile.formats.integers import RUN

# A tile's tokens and outputs, and its most inputs. A narrow matrix is also cut along its inputs, to fill the GPU.
_TILE, _INPUTS, _MOST_PARTS = 64, 128, 8
TILE = tl.constexpr(_TILE)


@triton.jit
def _plane(words, scale, zero, PLANE: tl.constexpr, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """A code goes under FP16's 1024, or if it is a byte's high half, under its 64."""
    HIGH: tl.constexpr = KIND == INT4 and PLANE % 2 == 1
    if PLANE // (2 if KIND == INT4 else 1):
        words = tl.inline_asm_elementwise("shr.b32 $0, $1, 8;", "=r,r", [words], tl.float16, True, 2)
    LEAD: tl.constexpr = (
        "lop3.b32 $0, $1, 0x00F000F0, 0x54005400, 0xEA;" if HIGH else
        "lop3.b32 $0, $1, 0x000F000F, 0x64006400, 0xEA;" if KIND == INT4 else
        "lop3.b32 $0, $1, 0x00FF00FF, 0x64006400, 0xEA;"
    )  # fmt: skip
    codes = tl.inline_asm_elementwise(LEAD, "=r,r", [words], tl.float16, True, 2)
    return (codes - (zero + (64 if HIGH else 1024)).to(tl.float16)) * scale.to(tl.float16)


@triton.jit
def some_rows(  # type: ignore[no-untyped-def]
    x, weight, scales, out, rows,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    INPUTS: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Each part takes a SHARE of the inputs' tiles, and writes a sum of its own."""
    PLANES: tl.constexpr = 4 if KIND == INT4 else 2
    WORDS: tl.constexpr = INPUTS // PLANES
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    outputs, part = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.program_id(2)
    lines = tl.minimum(outputs, N - 1)
    values = x + tl.minimum(tokens, rows - 1) * K + tl.arange(0, WORDS)[:, None]
    stored = weight.to(tl.pointer_type(tl.float16)) + lines * (K // PLANES) + tl.arange(0, WORDS)[None, :]
    y = tl.zeros((TILE, TILE), tl.float32)
    for tile in tl.range(part * SHARE, tl.minimum(part * SHARE + SHARE, K // INPUTS)):
        words = tl.load(stored + tile * WORDS)
        scale, zero = read_scale(scales, lines, tile * INPUTS, lines >= 0, K, KIND, GROUP)
        for PLANE in tl.static_range(PLANES):
            y = tl.dot(_plane(words, scale, zero, PLANE, KIND), tl.load(values + tile * INPUTS + PLANE * WORDS), y)
    at = out + (part * rows + tokens) * N + outputs
    tl.store(at, y.to(out.dtype.element_ty), (tokens < rows) & (outputs < N))


def multiply(
    summer: Callable[..., Tensor], x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, multiprocessors: int
) -> Tensor:
    """`summer` is `sums`, or stands in for it. Inductor fuses the rest with the operators before and after."""
    inputs, halves = math.gcd(group, _INPUTS), 2 if kind == "int4" else 1
    dealt = x.unflatten(1, (-1, inputs // (halves * RUN), halves, RUN // 2, 2)).permute(0, 1, 5, 3, 2, 4).flatten(1)
    parts = max(1, min(2 * multiprocessors * _TILE // codes.shape[0], x.shape[1] // inputs, _MOST_PARTS))
    return summer(dealt, codes, scales, kind, group, parts).sum(0).to(x.dtype)


def launch(function: Any, x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, parts: int) -> Tensor:
    """[parts, rows, outputs]"""
    (rows, k), n, inputs = x.shape, codes.shape[0], math.gcd(group, _INPUTS)
    out = torch.empty((parts, rows, n), dtype=x.dtype if parts == 1 else torch.float32, device=x.device)
    function[(rows + _TILE - 1) // _TILE, -(-n // _TILE), parts](
        x, codes, scales, out, rows, N=n, K=k, KIND=KINDS.index(kind), GROUP=group,
        INPUTS=inputs, SHARE=-(-k // (inputs * parts)), num_warps=4, num_stages=3,
    )  # fmt: skip
    return out


@triton_op("stillframe::unpacking", mutates_args=())
def sums(x: Tensor, codes: Tensor, scales: Tensor, kind: str, group: int, parts: int) -> Tensor:
    return launch(wrap_triton(some_rows), x, codes, scales, kind, group, parts)
