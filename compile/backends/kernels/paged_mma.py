"""A warp's share of one token's attention in FP16, with pages of the KV cache loaded straight into MMA fragments.

`tl.dot` would pass keys, values and scores through shared memory, with a barrier at each turn. Here, as in `mma`, every
tensor has one element per thread. Lanes 4g to 4g + 3 hold query head g, and read keys g and g + 8 of a page. The t-th
of them reads values 2t, 2t + 1, 2t + 8 and 2t + 9. A lane's pieces of a head are 16 bytes of the cache each.
"""

# Registers are tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from compile.backends.kernels.kv_cache import PAGE, SCALE_BYTES
from compile.backends.kernels.overlap import wait
from compile.backends.kernels.ptx import load, mma, pack_half2, permute, shuffle, store, unpack_half2, widen_fp8


@triton.jit
def _load_pieces(at, valid, COUNT: tl.constexpr, PIECE: tl.constexpr, STRIDE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The words of COUNT runs of PIECE elements."""
    words = ()
    for run in tl.static_range(COUNT):
        for first in tl.static_range(0, PIECE, 128 // at.dtype.element_ty.primitive_bitwidth):
            a, b, c, d = load(at + (run * STRIDE + first), valid)
            words += (a, b, c, d)
    return words


@triton.jit
def _queries(  # type: ignore[no-untyped-def]
    q, gains, cos, sin, lane, valid, D: tl.constexpr, PIECE: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr
):  # fmt: skip
    """The lane's quarter of a query, after QK-norm and RoPE. It holds both dimensions of each pair that rotates."""
    words, first = _load_pieces(q, valid, D // (4 * PIECE), PIECE, 4 * PIECE), lane % 4 * PIECE
    cosines = _load_pieces(cos + first, lane >= 0, D // (8 * PIECE), PIECE, 4 * PIECE)
    sines = _load_pieces(sin + first, lane >= 0, D // (8 * PIECE), PIECE, 4 * PIECE)
    x, squares, scale = (), tl.zeros(lane.shape, tl.float32), 1.0
    for n in tl.static_range(D // 8):
        a, b = unpack_half2(words[n])
        if NORM:
            squares += a * a + b * b
            gain, next_gain = unpack_half2(gains[n])
            a, b = a * gain, b * next_gain
        x += (a, b)
    if NORM:
        squares += shuffle(squares, lane ^ 1)
        scale = tl.rsqrt((squares + shuffle(squares, lane ^ 2)) / D + EPS)
    rotated, packed = (), ()
    for n in tl.static_range(D // 4):
        along = cosines[n % (D // 8)].to(tl.float32, bitcast=True) * scale
        across = sines[n % (D // 8)].to(tl.float32, bitcast=True) * scale
        rotated += (x[n] * along + x[(n + D // 8) % (D // 4)] * (-across if n < D // 8 else across),)
    for n in tl.static_range(0, D // 4, 2):
        packed += (pack_half2(rotated[n], rotated[n + 1]),)
    return packed


@triton.jit
def _load_keys(entries, lane, count, SLOT: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of a page's first `count` slots. The others hold another request's data, which may be NaN."""
    at = entries + (lane // 4 * SLOT + lane % 4 * PIECE)
    return (
        _load_pieces(at, lane // 4 < count, D // (4 * PIECE), PIECE, 4 * PIECE),
        _load_pieces(at + 8 * SLOT, lane // 4 + 8 < count, D // (4 * PIECE), PIECE, 4 * PIECE),
    )


@triton.jit
def _load_values(  # type: ignore[no-untyped-def]
    page, head, lane, count, HEADS: tl.constexpr, SLOT: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr
):  # fmt: skip
    """With an FP8 cache's scales for the same four tokens: each one's key's, then its value's."""
    values, scales = (), ()
    for n in tl.static_range(4):
        token = lane % 4 * 2 + (n % 2 + n // 2 * 8)
        at = page + (lane % 4 * 2 * SLOT + (HEADS + head) * D + lane // 4 * PIECE) + (n % 2 + n // 2 * 8) * SLOT
        values += (_load_pieces(at, token < count, D // (8 * PIECE), PIECE, 8 * PIECE),)
        if PIECE == 16:
            words = page.to(tl.pointer_type(tl.float32)) + (token * (SLOT // 4) + HEADS * D // 2 + head)
            scales += (tl.load(words, token < count, 0.0), tl.load(words + HEADS, token < count, 0.0))
    return values, scales


@triton.jit
def _scores(q, keys, D: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The lane's query against the keys of its four values."""
    zero, scores = tl.zeros(q[0].shape, tl.float32), ()
    for half in tl.static_range(2):
        sums = (zero, zero, zero, zero)
        for n in tl.static_range(D // 16):
            if FP8:
                a, b = widen_fp8(keys[half][n], NATIVE)
            else:
                a, b = keys[half][2 * n], keys[half][2 * n + 1]
            sums = mma(sums, q[2 * n], q[0] * 0, q[2 * n + 1], q[0] * 0, a, b)
        scores += (sums[0], sums[1])
    return scores


@triton.jit
def _transposed(first, second, N: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Dimension 2N of two values in one word, and dimension 2N + 1 in another."""
    if FP8:
        even, odd = widen_fp8(permute(first[N // 2], second[N // 2], 0x7362 if N % 2 else 0x5140), NATIVE)
    else:
        even, odd = permute(first[N], second[N], 0x5410), permute(first[N], second[N], 0x7632)
    return even, odd


@triton.jit
def attend_pages(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, cache, token, head, pages, first, length, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr,
    SCALE: tl.constexpr, SPLITS: tl.constexpr, STEP: tl.constexpr, WARPS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A KV head's queries over every STEP-th page, from page `first` + w on in warp w, which writes split w."""
    FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    PIECE: tl.constexpr = 16 if FP8 else 8
    SLOT: tl.constexpr = 2 * HEADS * (D + SCALE_BYTES * FP8)
    UNIT: tl.constexpr = 1 if HOPPER else 256  # Of `widen_fp8`'s values.
    lane, warp, left = tl.arange(0, WARPS * 32) % 32, tl.arange(0, WARPS * 32) // 32, length - first * PAGE
    index, count = first + warp, left - warp * PAGE
    g, t, zero = lane // 4, lane % 4, tl.zeros(lane.shape, tl.float32)
    page = cache + tl.load(pages + index, count > 0, 0).to(tl.int64) * (PAGE * SLOT)
    following = tl.load(pages + index + STEP, count > STEP * PAGE, 0)
    keys = _load_keys(page + head * D, lane, count, SLOT, D, PIECE)
    values, scales = _load_values(page, head, lane, count, HEADS, SLOT, D, PIECE)
    own = (head * GROUP + g) * D + t * PIECE
    gains = _load_pieces(norm + own, g < GROUP, NORM * D // (4 * PIECE), PIECE, 4 * PIECE)
    wait(HOPPER)
    q, angles = qkv + token * (HEADS * (GROUP + 2) * D) + own, token * (D // 2)
    queries = _queries(q, gains, cos + angles, sin + angles, lane, g < GROUP, D, PIECE, NORM, EPS)

    # The sums are transposed: a lane has its own dimensions of the values, for heads 2t and 2t + 1.
    acc, row_max, row_sum = (), zero - 1e30, zero
    for _ in tl.static_range(D // 16):
        acc += ((zero, zero, zero, zero),)
    while left > 0:
        raw, scores, weights, updated = _scores(queries, keys, D, FP8, HOPPER), (), (), ()
        for n in tl.static_range(4):
            score = raw[n] * (scales[2 * n] * (SCALE * UNIT) if FP8 else SCALE)
            scores += (tl.where(t * 2 + (n % 2 + n // 2 * 8) < count, score, float("-inf")),)
        index, count, left = index + STEP, count - STEP * PAGE, left - STEP * PAGE
        page = cache + following.to(tl.int64) * (PAGE * SLOT)
        following = tl.load(pages + index + STEP, count > STEP * PAGE, 0)
        keys = _load_keys(page + head * D, lane, count, SLOT, D, PIECE)

        peak = tl.maximum(tl.maximum(scores[0], scores[1]), tl.maximum(scores[2], scores[3]))
        peak = tl.maximum(peak, shuffle(peak, lane ^ 1))
        peak = tl.maximum(tl.maximum(peak, shuffle(peak, lane ^ 2)), row_max)
        rescale, row_max = tl.exp2(row_max - peak), peak
        row_sum *= rescale
        for n in tl.static_range(4):
            weight = tl.exp2(scores[n] - peak)
            row_sum += weight
            weights += (weight * UNIT * scales[2 * n + 1] if FP8 else weight,)
        even, odd = shuffle(rescale, t * 8), shuffle(rescale, t * 8 + 4)
        near, far = pack_half2(weights[0], weights[1]), pack_half2(weights[2], weights[3])
        for n in tl.static_range(D // 16):
            a, b = _transposed(values[0], values[1], n, FP8, HOPPER)
            c, d = _transposed(values[2], values[3], n, FP8, HOPPER)
            sums = (acc[n][0] * even, acc[n][1] * odd, acc[n][2] * even, acc[n][3] * odd)
            s0, s1, s2, s3 = mma(sums, a, b, c, d, near, far)
            updated += ((s0, s1, s2, s3),)
        acc = updated
        values, scales = _load_values(page, head, lane, count, HEADS, SLOT, D, PIECE)

    row_sum += shuffle(row_sum, lane ^ 1)
    row_sum = tl.maximum(row_sum + shuffle(row_sum, lane ^ 2), 1e-30, propagate_nan=tl.PropagateNan.ALL)
    out = splits + warp * (D + 4)
    tl.store(out + g * (SPLITS * (D + 4)) + D, row_max + tl.log2(row_sum), (g < GROUP) & (t == 0))
    for member in tl.static_range(2):
        share, at = shuffle(1 / row_sum, t * 8 + 4 * member), out + ((2 * t + member) * (SPLITS * (D + 4)) + g * PIECE)
        for n in tl.static_range(0, D // 16, 2):
            store(
                at + (2 * n // PIECE * 8 * PIECE + 2 * n % PIECE), acc[n][member] * share, acc[n][2 + member] * share,
                acc[n + 1][member] * share, acc[n + 1][2 + member] * share, 2 * t + member < GROUP,
            )  # fmt: skip
