"""The runs to make: rates, and prompts that fit the package."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from compile.bench.generation.requests import Prompts
from compile.bench.generation.trial import fit_prompts
from compile.bench.traffic.results import Report
from runtime.errors import StillframeError
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package

Size = tuple[int, int]

# Each one's tokens are kept until its run ends.
MOST_REQUESTS = 200_000


class Offer(NamedTuple):
    rate: float
    seconds: float
    prompts: Prompts

    @property
    def size(self) -> Size | None:
        return self.prompts.picture.size if self.prompts.picture else None


@dataclass(frozen=True)
class Trial:
    package: Package
    offers: list[Offer]
    duration: float
    new_tokens: int
    max_wait: float | None
    clients: int

    def begin(self, **setting: Any) -> Report:
        first = self.offers[0].prompts
        return Report(
            **setting,
            image_tokens=first.image_tokens,
            text_tokens=first.text_tokens,
            new_tokens=self.new_tokens,
            max_wait_seconds=self.max_wait,
            clients=self.clients,
        )


def plan_offers(
    package: Package, rates: Sequence[tuple[Size, float, float]], text_tokens: int | None, new_tokens: int
) -> list[Offer]:
    """`rates` are each run's size, requests a second and seconds."""
    for _, rate, seconds in rates:
        _count_arrivals(rate, seconds)
    prompter, sizes = Prompter(package), dict.fromkeys(size for size, *_ in rates)
    prompts = {size: fit_prompts(package, prompter, size, text_tokens, new_tokens) for size in sizes}
    return [Offer(rate, seconds, prompts[size]) for size, rate, seconds in rates]


def _count_arrivals(rate: float, duration: float) -> int:
    if not 1 <= (count := rate * duration) <= MOST_REQUESTS:
        raise StillframeError(
            f"A run takes 1 to {MOST_REQUESTS:,} requests, and {rate:g} a second for {duration:g} s are {count:g}. "
            "Change --rates or --duration."
        )
    return math.floor(count + 0.5)


def draw_arrivals(rate: float, duration: float) -> np.ndarray:
    """A Poisson process, given that its count is the expected one. So every run offers exactly its rate."""
    return np.sort(np.random.default_rng(0).uniform(0, duration, _count_arrivals(rate, duration)))
