"""What a package is expected to compute, and the rule by which it passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.answers.results import Answer
from runtime.scoring.job import Job

# A row's error is the root mean square, over its likeliest tokens, of its log-probabilities' distance from FP32's.
TOP = 256
# A 16-bit package's error, over that of transformers in BF16: for all rows together, and for the worst of each.
MARGIN, WORST_MARGIN = 1.25, 2.0
# For all rows together, where the package rounds to 8 bits and the reference does at the same points.
ROUNDED_MARGIN = 1.5
FP32_BOUND = 1e-3


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray
    logprobs: np.ndarray
    """Of those tokens, from transformers in FP32."""
    bf16_error: float

    def error(self, logprobs: np.ndarray) -> float:
        return rms(logprobs - self.logprobs)


@dataclass(frozen=True)
class Case:
    job: Job
    rows: Sequence[Row]
    """For the job's first queries. Any others are decoys, which those must not see."""
    drawn: bool = False
    """The queries' extra tokens, which are all the same, are to be drawn one by one as a reply's are."""


@dataclass(frozen=True)
class Cost:
    """Of `quantize`, over so many tokens of text."""

    tokens: int
    kl_divergence: float
    """The mean, from the original's distribution, in nats."""
    top1_agreement: float


@dataclass(frozen=True)
class Expectation:
    cases: Sequence[Case]
    answers: dict[Path, Answer]
    """For the user's frames."""
    cost: Cost | None = None


@dataclass(frozen=True)
class Verdict:
    rows: int
    error: float
    bound: float
    worst_error: float
    worst_bound: float
    shortest_prefix: int
    """Measured while the package was loaded: see `Limits`."""
    frames: int = 0
    changed: Sequence[str] = ()
    cost: Cost | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.bound and self.worst_error <= self.worst_bound

    @property
    def summary(self) -> str:
        if not np.isfinite(self.error):
            return "its logits are not finite"
        return (
            f"{self.rows} rows of log-probabilities are {self.error:.2g} from transformers' in FP32 "
            f"(bound {self.bound:.2g}), and the worst {self.worst_error:.2g} (bound {self.worst_bound:.2g})"
        )


@dataclass(frozen=True)
class Divergence:
    """The first kernel whose output is not what its block defines."""

    block: str
    place: str
    cause: str
    overflow: bool = False
    """The definition overflows too, so no backend could do better."""


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def bounds(rows: Sequence[Row], dtype: str) -> tuple[float, float]:
    """For all rows together, and for the worst. `dtype` is the narrowest that the package rounds to."""
    if dtype == "float32":
        return FP32_BOUND, FP32_BOUND
    errors = np.array([row.bf16_error for row in rows])
    return (ROUNDED_MARGIN if dtype.startswith("float8") else MARGIN) * rms(errors), WORST_MARGIN * float(errors.max())
