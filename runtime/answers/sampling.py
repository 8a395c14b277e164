"""Picks one token from a row of log-probabilities."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from runtime.errors import InputError
from runtime.generation.columns import COLD, MAX_TOP


@dataclass(frozen=True)
class Sampling:
    """How to pick a token, in OpenAI's and vLLM's terms. The defaults are greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count the reply's tokens."""
    repetition_penalty: float = 1.0
    """This counts the prompt's too."""

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 2)
        check_number("top_p", self.top_p, 0, 1)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("seed", 0 if self.seed is None else self.seed, -(2**63), 2**64 - 1, whole=True)
        check_number("top_logprobs", self.top_logprobs, 0, MAX_TOP, whole=True)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if not isinstance(self.logit_bias, Mapping):
            given = reprlib.repr(self.logit_bias)
            raise InputError(f"logit_bias must map token ids to numbers, not {given}.", "logit_bias")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)

    @property
    def heat(self) -> float:
        """The temperature, or 0 where only the likeliest token may be drawn."""
        return 0.0 if self.top_k == 1 or self.top_p == 0 else self.temperature

    def check_tokens(self, vocabulary: int) -> None:
        """Refuses a bias on a token that the model does not have."""
        check_ids("logit_bias", self.logit_bias, vocabulary)


def check_ids(name: str, tokens: Iterable[object], vocabulary: int) -> None:
    """Refuses an option that names a token outside the vocabulary."""
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InputError(f"{name} names token {reprlib.repr(token)}. Use ids from 0 to {vocabulary - 1}.", name)


def check_number(name: str, value: object, low: float, high: float = math.inf, whole: bool = False) -> None:
    """Refuses an option that is not a number from `low` to `high`."""
    kinds = (int,) if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        kind = "a whole number" if whole else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be {kind} {limits}, not {reprlib.repr(value)}.", name)


def likeliest(logprobs: np.ndarray, count: int) -> list[int]:
    """The ids of the `count` likeliest tokens, best first."""
    if count == 0:
        return []
    # 16-bit logits often tie. The lowest id wins, as in greedy sampling, so the greedy token always heads the list.
    top = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return [int(token) for token in top[np.argsort(-logprobs[top], kind="stable")[:count]]]


def sample(logprobs: np.ndarray, sampling: Sampling) -> int:
    """Applies the bias, and draws a first token."""
    if sampling.logit_bias:
        logprobs = logprobs.copy()
        logprobs[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    seed = None if sampling.seed is None else sampling.seed % 2**64
    chance = np.random.default_rng(seed).random() if sampling.heat else 0.0
    return choose_token(logprobs, chance, sampling.heat, sampling.top_k, sampling.top_p, sampling.min_p)


def choose_token(scores: np.ndarray, chance: float, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    """Top-k, top-p and min-p, in transformers' order, keep all who tie at their edge. `chance` falls among the ids."""
    if temperature < COLD:
        return int(scores.argmax())
    ids = np.flatnonzero(scores >= (np.partition(scores, -top_k)[-top_k] if 0 < top_k < len(scores) else -np.inf))
    weights, least = np.exp((scores[ids] - scores.max()).astype(np.float64) / temperature), min_p
    if top_p < 1:
        # The lighter ones cannot add up to the share that is left out, so they need no sorting.
        heavy = np.sort(weights[weights >= (1 - top_p) * weights.mean()])[::-1]
        least = max(least, heavy[min(heavy.cumsum().searchsorted(top_p * weights.sum()), len(heavy) - 1)])
    running = np.where(weights >= least, weights, 0).cumsum()
    return int(ids[running.searchsorted(chance * running[-1], "right")])
