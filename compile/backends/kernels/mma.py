"""The fused linear layer on tensor cores, in FP16, with operands loaded straight into MMA fragments.

`tl.dot` stages operands in shared memory, which for quantized weights costs more than reading them. So here every
tensor has one element per thread, and the instructions are PTX. In a warp, lanes 4g to 4g + 3 hold outputs g and g + 8,
and token g. The order of the inputs is free, so each of the four lanes takes 16 adjacent bytes of a row.
"""

import triton
import triton.language as tl

from compile.backends.kernels.overlap import wait
from compile.backends.kernels.ptx import broadcast_half2, load, mma, mul_half2, widen_fp8
from compile.backends.kernels.quantized import FP8, INT4, PLAIN, read_scale


@triton.jit
def _dequantize_four(words, scale, zero, STEP: tl.constexpr, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The FP16 weights for four of the lane's inputs, from 4 × STEP on, as two words."""
    if KIND == PLAIN:
        first, second = words[2 * STEP], words[2 * STEP + 1]
    else:
        if KIND >= FP8:
            first, second = widen_fp8(words[STEP], False)
        else:
            word = (
                (words[STEP // 4 * 2 + STEP % 2] >> (STEP // 2 % 2 * 4)) & 0x0F0F0F0F if KIND == INT4 else words[STEP]
            )
            first, second = tl.inline_asm_elementwise(
                "prmt.b32 $0, $2, 0x64, 0x4140; prmt.b32 $1, $2, 0x64, 0x4342;"
                " sub.rn.f16x2 $0, $0, $3; sub.rn.f16x2 $1, $1, $3;",
                "=&r,=&r,r,r", [word, zero], (tl.int32, tl.int32), True, 1,
            )  # fmt: skip
        first, second = mul_half2(first, scale), mul_half2(second, scale)
    return first, second


@triton.jit
def _load_weights(  # type: ignore[no-untyped-def]
    weight, scales, output, place, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr
):  # fmt: skip
    scale, zero = place, place
    if KIND != PLAIN:
        scale, zero = read_scale(scales, output, place * (K // ROW), place >= 0, K, KIND, GROUP)
        scale, zero = (
            broadcast_half2(scale * 256 if KIND >= FP8 else scale),
            place if KIND >= FP8 else broadcast_half2(zero + 1024),
        )
    return load(weight + output * ROW + place, place >= 0), scale, zero


@triton.jit
def _step(sums, upper, lower, x, gain, STEP: tl.constexpr, KIND: tl.constexpr, NORM: tl.constexpr):  # type: ignore[no-untyped-def]
    a0, a2 = _dequantize_four(upper[0], upper[1], upper[2], STEP, KIND)
    a1, a3 = _dequantize_four(lower[0], lower[1], lower[2], STEP, KIND)
    if NORM:  # The norm's weight multiplies the matrix: on x, which is not yet normalized, it could overflow.
        a0, a1, a2, a3 = (
            mul_half2(a0, gain[0]),
            mul_half2(a1, gain[0]),
            mul_half2(a2, gain[1]),
            mul_half2(a3, gain[1]),
        )
    return mma(sums, a0, a1, a2, a3, x[0], x[1])


@triton.jit
def _reduce_warps(sums, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Sums the warps' accumulators into [g, token / 2, output / 8, token % 2]."""
    joined = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3]))
    return tl.sum(tl.reshape(joined, (LANES, 8, 4, 2, 2)), 0)


@triton.jit
def products(  # type: ignore[no-untyped-def]
    x, weight, scales, norm, rows,
    N: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    NORM: tl.constexpr, GATED: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """For 16 outputs and 8 tokens: the products, those of the up projection, and each token's sum of squares."""
    CHUNK: tl.constexpr = 8 if KIND == PLAIN else 16
    thread = tl.arange(0, LANES * 32)
    g, t = thread % 32 // 4, thread % 4
    upper, lower = tl.minimum(tl.program_id(0) * 16 + g, N - 1), tl.minimum(tl.program_id(0) * 16 + g + 8, N - 1)
    token, zeros = tl.minimum(tl.program_id(1) * 8 + g, rows - 1), tl.zeros((LANES * 32,), tl.float32)
    y, up, squares = (zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros)
    for first in tl.static_range(0, ROW, LANES * 4 * CHUNK):
        wanted = first + (thread // 32 * 4 + t) * CHUNK
        place = tl.minimum(wanted, ROW - CHUNK)
        gates = _load_weights(weight, scales, upper, place, K, ROW, KIND, GROUP)
        lower_gates = _load_weights(weight, scales, lower, place, K, ROW, KIND, GROUP)
        if GATED:
            ups = _load_weights(weight, scales, upper + N, place, K, ROW, KIND, GROUP)
            lower_ups = _load_weights(weight, scales, lower + N, place, K, ROW, KIND, GROUP)
        wait(HOPPER and first == 0)
        for eight in tl.static_range(CHUNK * (K // ROW) // 8):
            inputs = place * (K // ROW) + 8 * eight
            values = load(x + token * K + inputs, wanted < ROW)
            gains = load(norm + inputs, inputs >= 0) if NORM else values
            for half in tl.static_range(2):
                pair = values[2 * half], values[2 * half + 1]
                gain = gains[2 * half], gains[2 * half + 1]
                y = _step(y, gates, lower_gates, pair, gain, 2 * eight + half, KIND, NORM)
                if GATED:
                    up = _step(up, ups, lower_ups, pair, gain, 2 * eight + half, KIND, NORM)
                if NORM:
                    squares = mma(squares, pair[0], pair[0], pair[1], pair[1], pair[0], pair[1])
    diagonal = tl.where(2 * t == g, squares[0], tl.where(2 * t + 1 == g, squares[1], 0.0))
    by_token = tl.sum(tl.sum(tl.reshape(diagonal, (LANES, 8, 4)), 2), 0)
    return _reduce_warps(y, LANES), _reduce_warps(up, LANES), tl.reshape(by_token, (1, 4, 1, 2))
