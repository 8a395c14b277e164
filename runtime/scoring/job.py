"""All that `choose` needs of a package: log-probabilities at these rows of these sequences."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from runtime.generation.sequence import Media
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.prompts import Prompt
from runtime.loop import Ticket


@dataclass(frozen=True)
class Query:
    """Asks what follows a prompt and then some more tokens."""

    prompt: Prompt
    extra: Sequence[int] = ()
    wanted: Sequence[int] | None = None
    """The tokens whose log-probabilities are wanted. None: all of them."""


@dataclass(frozen=True)
class Job:
    """Queries whose prompts all hold this picture."""

    picture: Picture | None
    queries: Sequence[Query]
    ticket: Ticket | None = None


@dataclass(frozen=True)
class Scores:
    rows: list[np.ndarray]
    """For each query, its wanted log-probabilities."""
    cached_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The device's time, by kind of program."""


@dataclass(frozen=True)
class Task:
    """A job, as the loop takes it."""

    job: Job
    future: "Future[Scores]" = field(default_factory=Future)
    media: Media | None = None
    """For a package that generates, so that the loop's thread need not hash the picture."""
