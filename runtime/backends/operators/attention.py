"""Attention over a paged cache, a sequence at a time, in PyTorch's own kernels."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.backends.operators.cache import decode, encode
from runtime.generation.columns import COUNT, LENGTH, PAGE, PAGES, PLACE, START

# Beyond this many runs of pages, gathering them costs less than a call for each.
_MOST_RUNS = 8


def attend_paged(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, tokens: Tensor, sequences: Tensor) -> Tensor:
    """Writes k and v [T, KV heads, D] into the cache, and then attends. Padding gets 0."""
    rows = sequences.cpu().numpy()
    real = int(rows[:, COUNT].sum())
    cache.index_copy_(0, tokens[:real, PLACE].long(), encode(torch.stack([k[:real], v[:real]], 1), cache.dtype))
    out = q.new_zeros(q.shape)
    for row in rows[rows[:, COUNT] > 0]:
        start, count, length = int(row[START]), int(row[COUNT]), int(row[LENGTH])
        own = q[start : start + count]
        pages = row[PAGES : PAGES - (-length // PAGE)].copy()
        if count == 1:  # It sees every key, so their order is free.
            pages[:-1].sort()
        runs = [decode(run, q.dtype) for run in _runs(cache, pages, length)]
        out[start : start + count] = _one(own[0], runs) if count == 1 else _several(own, runs)
    return out


def _runs(cache: Tensor, pages: np.ndarray, length: int) -> list[Tensor]:
    """Views of a sequence's keys and values: one for each run of neighbouring pages."""
    edges = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist(), len(pages)]
    return [
        cache.narrow(0, int(pages[first]) * PAGE, min(last * PAGE, length) - first * PAGE)
        for first, last in itertools.pairwise(edges)
    ]


def _one(q: Tensor, runs: list[Tensor]) -> Tensor:
    """A key head's queries are the rows of one product, so each key is read once, where it lies."""
    grouped = q.view(1, runs[0].shape[2], -1, q.shape[1])
    if not 1 < len(runs) <= _MOST_RUNS or q.is_cuda:
        return functional.scaled_dot_product_attention(grouped, *_joined(runs)).reshape(q.shape)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    parts, totals = zip(*(attend(grouped, *_joined([run])) for run in runs), strict=True)
    return (torch.cat(parts) * torch.cat(totals).softmax(0)[..., None]).sum(0).reshape(q.shape)


def _several(q: Tensor, runs: list[Tensor]) -> Tensor:
    k, v = _joined(runs)
    earlier = k.shape[2] - len(q)
    visible = q.new_ones(len(q), k.shape[2], dtype=torch.bool).tril(earlier) if earlier else None
    attended = functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None], k, v, visible, is_causal=not earlier, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


def _joined(runs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Keys and values as attention kernels take them: [1, KV heads, length, D]."""
    both = (runs[0] if len(runs) == 1 else torch.cat(runs)).permute(1, 2, 0, 3)
    return both[:1], both[1:]
