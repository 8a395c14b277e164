"""Draws each sequence's next token, on the host."""

import numpy as np
import torch
from torch import Tensor

from runtime.answers.sampling import choose_token, likeliest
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
        scores = _adjust(raw[: row[at.VOCABULARY]], row, history[slot], allowed[n])
        chance, temperature, top_p, min_p = row.view(np.float32)[at.CHANCE : at.MIN_P + 1].tolist()
        token = choose_token(scores, chance, temperature, int(row[at.TOP_K]), top_p, min_p)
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
