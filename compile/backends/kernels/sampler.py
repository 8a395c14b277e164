"""Draws tokens as `runtime.backends.operators.sampler` does, without sorting.

One pass over the logits sums up each block of 128. Only a block whose best score reaches a cut can hold a token above
it, so the search for the cuts of top-k and top-p then reads a few blocks, and not the whole vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from runtime.generation import columns as at

_ints = (at.SLOT, at.DRAWS, at.BIASED, at.PENALISED, at.GUIDED, at.VOCABULARY, at.TOP_K, at.TOP_LOGPROBS, at.PICKS)
SLOT, DRAWS, BIASED, PENALISED, GUIDED, VOCABULARY, TOP_K, TOP_LOGPROBS, PICKS = map(tl.constexpr, _ints)
_floats = (at.CHANCE, at.TEMPERATURE, at.TOP_P, at.MIN_P, at.PRESENCE, at.FREQUENCY, at.REPETITION, at.COLD)
CHANCE, TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION, COLD = map(tl.constexpr, _floats)
_drawn = (at.TOKEN, at.LOGPROB, at.TOP_TOKENS, at.TOP_VALUES, at.PICKED, at.MAX_PICKS, at.DRAWN_COLUMNS)
TOKEN, LOGPROB, TOP_TOKENS, TOP_VALUES, PICKED, MAX_PICKS, DRAWN_COLUMNS = map(tl.constexpr, _drawn)
BIAS, SEEN = tl.constexpr(at.BIAS), tl.constexpr(at.SEEN)
# Ids in a block, and blocks that are read together.
_BLOCK, _TILE, _SUMS = 128, 16, 5
BLOCK, TILE, SUMS = tl.constexpr(_BLOCK), tl.constexpr(_TILE), tl.constexpr(_SUMS)
# A block's sums: of all its logits, the best of those that have a token, and of its adjusted scores.
PEAK, MASS, BEST, SCORE_PEAK, SCORE_MASS = map(tl.constexpr, range(_SUMS))
# Stands for minus infinity, and gives no NaN when it meets itself.
LOW = tl.constexpr(-1e30)


@triton.jit
def _number(row, column):  # type: ignore[no-untyped-def]
    return tl.load(row + column).to(tl.float32, bitcast=True)


@triton.jit
def adjust(  # type: ignore[no-untyped-def]
    logits, sequences, allowed, history, scores, sums, V: tl.constexpr, BLOCKS: tl.constexpr, STRIDE: tl.constexpr
):  # fmt: skip
    n = tl.program_id(1)
    row = sequences + n * STRIDE
    if tl.load(row + DRAWS) != 0:
        blocks = tl.program_id(0) * TILE + tl.arange(0, TILE)
        ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        raw = tl.where(ids < V, tl.load(logits + n * V + ids, ids < V, 0.0).to(tl.float32), LOW)
        named = ids < tl.load(row + VOCABULARY)
        own = history + tl.load(row + SLOT) * 2 * V + ids
        score = raw + tl.load(own + BIAS * V, named & (tl.load(row + BIASED) != 0), 0.0)
        seen, penalty = tl.load(own + SEEN * V, named & (tl.load(row + PENALISED) != 0), 0.0), _number(row, REPETITION)
        score = tl.where(seen > 0, tl.where(score > 0, score / penalty, score * penalty), score)
        score -= _number(row, FREQUENCY) * tl.floor(seen) + tl.where(seen >= 1, _number(row, PRESENCE), 0.0)
        words = tl.load(allowed + n * ((V + 31) // 32) + ids // 32, named & (tl.load(row + GUIDED) != 0), -1)
        score = tl.where(named & ((words >> (ids % 32)) & 1 != 0), score, LOW)
        tl.store(scores + n * BLOCKS * BLOCK + ids, score)

        out = sums + n * SUMS * BLOCKS + blocks
        peak, score_peak = tl.max(raw, 1), tl.max(score, 1)
        heat = tl.maximum(_number(row, TEMPERATURE), COLD)
        tl.store(out + PEAK * BLOCKS, peak)
        tl.store(out + MASS * BLOCKS, tl.sum(tl.exp(raw - peak[:, None]), 1))
        tl.store(out + BEST * BLOCKS, tl.max(tl.where(named, raw, LOW), 1))
        tl.store(out + SCORE_PEAK * BLOCKS, score_peak)
        tl.store(out + SCORE_MASS * BLOCKS, tl.sum(tl.exp((score - score_peak[:, None]) / heat), 1))


@triton.jit
def _first(condition, ids):  # type: ignore[no-untyped-def]
    return tl.min(tl.where(condition, ids, 1 << 30))


@triton.jit
def _tile(scores, listed, count, first):  # type: ignore[no-untyped-def]
    entries = first + tl.arange(0, TILE * BLOCK) // BLOCK
    ids = tl.load(listed + entries, entries < count, 0) * BLOCK + tl.arange(0, TILE * BLOCK) % BLOCK
    return tl.load(scores + ids, entries < count, LOW), ids


@triton.jit
def _scan(scores, listed, count, cut, peak, heat):  # type: ignore[no-untyped-def]
    """The weight of the listed blocks' scores from `cut` up, and the nearest score on either side of it."""
    mass = tl.zeros((TILE * BLOCK,), tl.float32)
    above, below = mass - LOW, mass + LOW
    for first in tl.range(0, count, TILE):
        score, _ = _tile(scores, listed, count, first)
        mass += tl.where(score >= cut, tl.exp((score - peak) / heat), 0.0)
        above = tl.minimum(above, tl.where(score >= cut, score, -LOW))
        below = tl.maximum(below, tl.where(score < cut, score, LOW))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _cut(scores, listed, count, low, peak, heat, needed):  # type: ignore[no-untyped-def]
    """The highest cut, from `low` up, that keeps the weight needed. At an infinite heat, every weight is 1."""
    high = peak
    while low < high:
        middle = 0.5 * (low + high)
        mass, above, below = _scan(scores, listed, count, tl.where(middle > low, middle, high), peak, heat)
        low, high = tl.where(mass >= needed, above, low), tl.where(mass >= needed, high, below)
    return low


@triton.jit
def _bound(peaks, weights, low, peak, needed):  # type: ignore[no-untyped-def]
    """A cut at which the blocks' best scores alone keep the weight needed."""
    high = peak
    for _ in tl.range(0, 10):
        middle = 0.5 * (low + high)
        enough = tl.sum(tl.where(peaks >= middle, weights, 0.0)) >= needed
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit
def _sample(row, scores, listed, blocks, peaks, masses, peak):  # type: ignore[no-untyped-def]
    heat, top_p, top_k = _number(row, TEMPERATURE), _number(row, TOP_P), tl.load(row + TOP_K).to(tl.float32)
    weights = tl.exp((peaks - peak) / heat)
    total, cut = tl.sum(weights * masses), peak - 30 * heat  # All below that weigh less than CHANCE can tell.
    if top_k > 0:
        cut = _bound(peaks, 1.0, cut, peak, top_k)
    elif top_p < 1:
        cut = _bound(peaks, weights, cut, peak, top_p * total)
    kept = (peaks >= cut).to(tl.int32)
    count = tl.sum(kept)
    tl.store(listed + tl.cumsum(kept, 0) - 1, blocks, kept != 0)
    tl.debug_barrier()
    if top_k > 0:
        cut = _cut(scores, listed, count, cut, peak, -LOW, top_k - 0.5)
        total, _, _ = _scan(scores, listed, count, cut, peak, heat)
    if top_p < 1:
        cut = _cut(scores, listed, count, cut, peak, heat, top_p * total)
    cut = tl.maximum(cut, peak + heat * tl.log(tl.maximum(_number(row, MIN_P), 1e-30)))

    total, _, _ = _scan(scores, listed, count, cut, peak, heat)
    left, token, first = _number(row, CHANCE) * total, count * 0, count * 0
    while (first < count) & (left >= 0):
        score, ids = _tile(scores, listed, count, first)
        weight = tl.where(score >= cut, tl.exp((score - peak) / heat), 0.0)
        # The last token that begins at or before the draw, which holds if rounding leaves the draw past them all.
        token = tl.max(tl.where((weight > 0) & (tl.cumsum(weight, 0) - weight <= left), ids, token))
        left, first = left - tl.sum(weight), first + TILE
    return token


@triton.jit
def choose(  # type: ignore[no-untyped-def]
    logits, sequences, picks, scores, sums, lists, history, latest, drawn,
    V: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0)
    row, raw, out = sequences + n * STRIDE, logits + n * V, drawn + n * DRAWN_COLUMNS
    blocks, within = tl.arange(0, WIDTH), tl.arange(0, BLOCK)
    if tl.load(row + DRAWS) != 0:
        own, real, slot = sums + n * SUMS * BLOCKS + blocks, blocks < BLOCKS, tl.load(row + SLOT)
        peaks, masses = tl.load(own + PEAK * BLOCKS, real, LOW), tl.load(own + MASS * BLOCKS, real, 0.0)
        score_peaks, score_masses = (
            tl.load(own + SCORE_PEAK * BLOCKS, real, LOW),
            tl.load(own + SCORE_MASS * BLOCKS, real, 0.0),
        )
        total = tl.max(peaks) + tl.log(tl.sum(masses * tl.exp(peaks - tl.max(peaks))))
        token, logprob = slot * 0, total * 0 + float("nan")
        if tl.abs(total) < -LOW:
            peak, mine = tl.max(score_peaks), scores + n * BLOCKS * BLOCK
            if _number(row, TEMPERATURE) < COLD:
                ids = _first(score_peaks == peak, blocks) * BLOCK + within
                token = _first(tl.load(mine + ids) == peak, ids)
            else:
                token = _sample(row, mine, lists + n * BLOCKS, blocks, score_peaks, score_masses, peak)
            logprob = tl.load(raw + token).to(tl.float32) - total
            if tl.load(row + PENALISED) != 0:
                tl.atomic_add(history + (slot * 2 + SEEN) * V + token, 1.0)

            best, value, taken = tl.load(own + BEST * BLOCKS, real, LOW), total * 0 - LOW, slot * 0
            for rank in tl.range(0, tl.load(row + TOP_LOGPROBS)):
                following = tl.max(best)
                block = _first(best == following, blocks)
                near = block * BLOCK + within
                named = near < tl.load(row + VOCABULARY)
                values = tl.where(named, tl.load(raw + near, named, 0.0).to(tl.float32), LOW)
                taken = _first((values == following) & (near > tl.where(following < value, -1, taken)), near)
                value = following
                left = (values < value) | ((values == value) & (near > taken))
                best = tl.where(blocks == block, tl.max(tl.where(left, values, LOW)), best)
                tl.store(out + TOP_TOKENS + rank, taken.to(tl.float32))
                tl.store(out + TOP_VALUES + rank, value - total)
            wanted = tl.arange(0, MAX_PICKS)
            asked = wanted < tl.load(row + PICKS)
            picked = tl.load(raw + tl.load(picks + n * MAX_PICKS + wanted, asked, 0), asked, 0.0)
            tl.store(out + PICKED + wanted, picked.to(tl.float32) - total, asked)
        tl.store(latest + slot, token)
        tl.store(out + TOKEN, token.to(tl.float32))
        tl.store(out + LOGPROB, logprob)


def launch(
    wrap: Callable[[Any], Any], logits: Tensor, sequences: Tensor, picks: Tensor, allowed: Tensor, history: Tensor,
    latest: Tensor,
) -> Tensor:  # fmt: skip
    """What a row does not ask for is left unwritten."""
    rows, size = logits.shape
    tiles = -(-size // (_TILE * _BLOCK))
    blocks = tiles * _TILE

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((rows, *shape), dtype=dtype, device=logits.device)

    scores, sums, drawn = empty(blocks * _BLOCK), empty(_SUMS, blocks), empty(at.DRAWN_COLUMNS)
    shape = {"V": size, "BLOCKS": blocks, "STRIDE": sequences.shape[1]}
    wrap(adjust)[tiles, rows](logits, sequences, allowed, history, scores, sums, **shape, num_warps=8)
    wrap(choose)[(rows,)](
        logits, sequences, picks, scores, sums, empty(blocks, dtype=torch.int32), history, latest, drawn,
        **shape, WIDTH=triton.next_power_of_2(blocks), num_warps=8, num_stages=1,
    )  # fmt: skip
    return drawn


@triton_op("stillframe::sample", mutates_args=("history", "latest"))
def sample(
    logits: Tensor, sequences: Tensor, picks: Tensor, allowed: Tensor, history: Tensor, latest: Tensor
) -> Tensor:
    return launch(wrap_triton, logits, sequences, picks, allowed, history, latest)
