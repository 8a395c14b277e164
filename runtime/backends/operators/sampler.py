"""Draws each sequence's next token, on the host."""

import numpy as np
import torch
from torch import Tensor

from runtime.answers.sampling import likeliest
from runtime.generation import columns as at


def draw(logits: Tensor, sequences: Tensor, picks: Tensor, allowed: Tensor, history: Tensor, latest: Tensor) -> Tensor:
    """Also notes each token in its slot's `history` and `latest`. A row that is not finite gets a LOGPROB of NaN."""
    rows = sequences.cpu().numpy()
    drawn = np.zeros((len(rows), at.DRAWN_COLUMNS), np.float32)
    for n in np.flatnonzero(rows[:, at.DRAWS]).tolist():
        row, out, slot = rows[n], drawn[n], int(rows[n, at.SLOT])
        wide = logits[n].float()
        if not np.isfinite(total := float(wide.logsumexp(0))):
            out[at.LOGPROB], latest[slot] = np.nan, 0
            continue
        raw = wide.cpu().numpy()
        token = _choose(_adjust(raw[: row[at.VOCABULARY]], row, history[slot], allowed[n]), row)
        top = likeliest(raw[: row[at.VOCABULARY]], int(row[at.TOP_LOGPROBS]))
        out[at.TOKEN], out[at.LOGPROB], latest[slot] = token, raw[token] - total, token
        out[at.TOP_TOKENS :][: len(top)], out[at.TOP_VALUES :][: len(top)] = top, raw[top] - total
        out[at.PICKED :][: row[at.PICKS]] = raw[picks[n, : row[at.PICKS]].cpu().numpy()] - total
        if row[at.PENALISED]:
            history[slot, at.SEEN, token] += 1
    return torch.from_numpy(drawn).to(logits.device)


def _adjust(scores: np.ndarray, row: np.ndarray, history: Tensor, allowed: Tensor) -> np.ndarray:
    """The bias, the penalties and the grammar."""
    numbers, size = row.view(np.float32), len(scores)
    if row[at.BIASED]:
        scores = scores + history[at.BIAS, :size].cpu().numpy()
    if row[at.PENALISED]:
        seen, penalty = history[at.SEEN, :size].cpu().numpy(), numbers[at.REPETITION]
        scores = np.where(seen > 0, np.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores -= numbers[at.FREQUENCY] * np.floor(seen) + numbers[at.PRESENCE] * (seen >= 1)
    if row[at.GUIDED]:
        bits = np.unpackbits(allowed.cpu().numpy().view(np.uint8), count=size, bitorder="little")
        scores = np.where(bits, scores, -np.inf)
    return scores


def _choose(scores: np.ndarray, row: np.ndarray) -> int:
    """Top-k, top-p and min-p, in transformers' order, keep all who tie at their edge. The draw goes by id."""
    numbers, top_k = row.view(np.float32), int(row[at.TOP_K])
    if numbers[at.TEMPERATURE] < at.COLD:
        return int(scores.argmax())
    ids = np.flatnonzero(scores >= (np.partition(scores, -top_k)[-top_k] if 0 < top_k < len(scores) else -np.inf))
    weights = np.exp((scores[ids] - scores.max()).astype(np.float64) / numbers[at.TEMPERATURE])
    least = float(numbers[at.MIN_P])
    if (top_p := float(numbers[at.TOP_P])) < 1:
        # The lighter ones cannot add up to the share that is left out, so they need no sorting.
        heavy = np.sort(weights[weights >= (1 - top_p) * weights.mean()])[::-1]
        least = max(least, heavy[min(heavy.cumsum().searchsorted(top_p * weights.sum()), len(heavy) - 1)])
    running = np.where(weights >= least, weights, 0).cumsum()
    return int(ids[running.searchsorted(float(numbers[at.CHANCE]) * running[-1], "right")])
