"""Runs verification's cases on this thread, with no loop."""

import functools

import numpy as np

from compile.verify.verdict import Case
from runtime.answers.results import Usage
from runtime.answers.sampling import Sampling
from runtime.generation import columns as at
from runtime.generation.generator import Generator
from runtime.generation.sequence import Media, Sequence
from runtime.loop import Request, Step, Workload
from runtime.scoring.job import Job, Query, Scores, Task


def score(workload: Workload, job: Job) -> Scores:
    _finish(workload, [task := Task(job)])
    return task.future.result()


def run_case(workload: Workload, case: Case) -> list[np.ndarray]:
    """Each query's log-probabilities."""
    if not case.drawn:
        if isinstance(workload, Generator):  # What is in the cache would be skipped, and with it the program meant.
            workload.scheduler.pages.forget(range(workload.scheduler.pages.count))
        return score(workload, case.job).rows
    media, sequences = Media(case.job.picture), []
    for query in case.job.queries:
        # The bias leaves the sampler one token to draw, which is the one that the reference was given.
        forced = Sampling(0.7, 0.9, 20, logit_bias={query.extra[0]: 100})
        read = functools.partial(_read, query)
        sequences.append(
            Sequence(query.prompt, media, read, len(query.extra) + 1, forced, None, (*(query.wanted or ()),))
        )
    _finish(workload, [*sequences])
    return [sequence.future.result() for sequence in sequences]


def _read(query: Query, row: np.ndarray, usage: Usage) -> np.ndarray | None:
    picked = row[at.PICKED :][: len(query.wanted or ())]
    if not np.isfinite(row[at.LOGPROB]):
        return np.full_like(picked, np.nan)
    if row[at.TOKEN] != query.extra[0]:
        raise RuntimeError(f"the sampler drew token {row[at.TOKEN]:.0f}, and could only draw {query.extra[0]}")
    return picked if usage.completion_tokens > len(query.extra) else None


def _finish(workload: Workload, requests: list[Request]) -> None:
    """Keeps a step in flight, as the loop does."""
    for request in requests:
        workload.add(request)
    flying: Step | None = None
    while (step := workload.launch()) or flying:
        if flying:
            flying.land()
        flying = step
