"""Scores a job in a package that generates: each query is a sequence that draws once, and they share pages."""

import functools
from concurrent.futures import Future

import numpy as np

from runtime.answers.results import Usage
from runtime.errors import InputError
from runtime.generation import columns as at
from runtime.generation.sequence import Media, Sequence
from runtime.loop import settle
from runtime.scoring.job import Scores, Task


def split_task(task: Task, context: int) -> list[Sequence]:
    """Sequences whose last result settles the task. Every query must name the tokens that it wants."""
    queries, media = task.job.queries, task.media or Media(task.job.picture)
    if (longest := max(len(query.prompt) + len(query.extra) for query in queries)) > context:
        raise InputError(
            f"A prompt and its choice have {longest} tokens, and this package takes {context}. "
            "Shorten them, or rebuild with a larger shapes.context."
        )
    sequences, parts = [], []
    for query in queries:
        prompt, wanted = query.prompt.extended(query.extra), tuple(query.wanted or ())
        picks = [wanted[first : first + at.MAX_PICKS] for first in range(0, len(wanted), at.MAX_PICKS)]
        own = [
            Sequence(prompt, media, functools.partial(_picked, len(some)), picks=some, ticket=task.job.ticket)
            for some in picks
        ]
        sequences += own
        parts.append([sequence.future for sequence in own])
    _gather(parts, task.future)
    return sequences


def _gather(parts: "list[list[Future[Scores]]]", whole: "Future[Scores]") -> None:
    """Sees futures alone: they keep their callbacks, which would keep the sequences and their pixels."""
    futures = [future for part in parts for future in part]
    left = len(futures)

    def count(future: "Future[Scores]") -> None:
        nonlocal left
        if not future.cancelled() and not (left := left - 1):
            rows = [np.concatenate([piece.result().rows[0] for piece in part]) for part in parts]
            settle(whole, Scores(rows, futures[0].result().cached_tokens))

    for future in futures:
        future.add_done_callback(count)
    whole.add_done_callback(lambda _: [future.cancel() for future in futures])


def _picked(count: int, row: list[float], usage: Usage) -> Scores:
    picked = row[at.PICKED : at.PICKED + count] if np.isfinite(row[at.LOGPROB]) else [np.nan] * count
    return Scores([np.array(picked, np.float32)], usage.cached_tokens)
