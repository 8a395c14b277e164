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
    queries, media = task.job.queries, Media(task.job.picture)
    if (longest := max(len(query.prompt) + len(query.extra) for query in queries)) > context:
        raise InputError(
            f"A prompt and its choice have {longest} tokens, and this package takes {context}. "
            "Shorten them, or rebuild with a larger shapes.context."
        )
    parts = []
    for query in queries:
        prompt, wanted = query.prompt.extended(query.extra), tuple(query.wanted or ())
        picks = [wanted[first : first + at.MAX_PICKS] for first in range(0, len(wanted), at.MAX_PICKS)]
        parts.append([Sequence(prompt, media, functools.partial(_picked, len(some)), picks=some) for some in picks])
    sequences = [sequence for part in parts for sequence in part]
    left = len(sequences)

    def count(future: "Future[np.ndarray]") -> None:
        nonlocal left
        if not future.cancelled() and not (left := left - 1):
            rows = [np.concatenate([sequence.future.result() for sequence in part]) for part in parts]
            settle(task.future, Scores(rows, sequences[0].cached or 0))

    for sequence in sequences:
        sequence.future.add_done_callback(count)
    task.future.add_done_callback(lambda _: [sequence.future.cancel() for sequence in sequences])
    return sequences


def _picked(count: int, row: np.ndarray, _: Usage) -> np.ndarray:
    return row[at.PICKED : at.PICKED + count] if np.isfinite(row[at.LOGPROB]) else np.full(count, np.nan)
