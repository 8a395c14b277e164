"""What a package is expected to compute, and the rule by which it passes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.core.protocol import Job
from runtime.frontend.results import Answer

# A position's error is its `distance` from transformers' FP32 log-probabilities, over this many likeliest tokens.
TOP = 256
# A BF16 package may have this multiple of transformers' own error in BF16: on average, and at the worst position.
# Between two correct runs on trained weights, the first ratio varies by up to 5% and the second by up to 20%, so each
# margin is over four standard deviations.
MARGIN, WORST_MARGIN = 1.25, 3.0
# The first of those, where the package rounds to FP8 and the reference does so at the same points.
FP8_MARGIN = 1.5
# FP16 has three more bits than BF16, so it errs an eighth as much. Its bounds are this share of BF16's: twice that.
FP16_SHARE, FP32_SUMS = 1 / 4, {"triton", "inductor", "eager"}
# Any other backend may sum in FP16. Where TensorRT's attention did, on an H200, it erred 0.4 times as much as BF16.
FP16_SUMS_SHARE = 1 / 2
# Those shares leave room for chance already.
FP16_WORST_MARGIN = 2.0
FP32_BOUND = 5e-4
# The report warns when activations come within this factor of FP16's largest number.
FP16_MAX, HEADROOM = 65504.0, 2.0


@dataclass(frozen=True, eq=False)
class Position:
    tokens: np.ndarray
    logprobs: np.ndarray
    """Those tokens' log-probabilities, from transformers in FP32."""
    bf16_error: float
    embedding: bool = False

    def error(self, logprobs: np.ndarray) -> float:
        return distance(logprobs, self.logprobs, self.embedding)


@dataclass(frozen=True)
class Case:
    job: Job
    rows: Sequence[Position]
    """One for each of the job's first queries. Any other queries are decoys, which those must not attend to."""
    sampled: bool = False
    """Whether the queries' extra tokens, which are all the same, are sampled one by one as a reply's are."""
    cached: bool = False
    """Whether a `score` package may use a prefix that it kept from the cases before."""


@dataclass(frozen=True)
class Cost:
    """The accuracy that `quantize` loses, over this many tokens of text."""

    tokens: int
    kl_divergence: float
    """The mean, from the original's distribution, in nats."""
    top1_agreement: float


@dataclass(frozen=True)
class EmbeddingCost:
    texts: int
    cosine: float
    """The mean, between the embeddings before and after `quantize`."""


@dataclass(frozen=True)
class Peak:
    """The largest activation of transformers in FP32, in the stages that the package runs in FP16."""

    value: float
    module: str

    @property
    def summary(self) -> str:
        share = f"{self.value / FP16_MAX:.0%}" if self.value > FP16_MAX / 100 else "under 1%"
        found = f"activations reach {self.value:,.0f} in {self.module}, which is {share} of FP16's limit"
        if self.value < FP16_MAX / HEADROOM:
            return found
        return f"WARNING: {found}. Other inputs may overflow, and get an error. dtype=bfloat16 has no such limit"


@dataclass(frozen=True)
class ReferenceOutputs:
    cases: Sequence[Case]
    answers: dict[Path, Answer]
    """For the user's frames."""
    cost: Cost | EmbeddingCost | None = None
    peak: Peak | None = None


@dataclass(frozen=True)
class Verdict:
    rows: int
    """How many different positions were compared."""
    error: float
    bound: float
    worst_error: float
    worst_bound: float
    shortest_prefix: int
    """Not part of the check, but timed while the package was loaded. See `Limits`."""
    frames: int = 0
    changed: Sequence[str] = ()
    cost: Cost | EmbeddingCost | None = None
    peak: Peak | None = None
    compared: str = "log-probabilities"

    @property
    def passed(self) -> bool:
        return self.error <= self.bound and self.worst_error <= self.worst_bound

    @property
    def summary(self) -> str:
        if not np.isfinite(self.error):
            return "its logits are not finite"
        return (
            f"{self.compared} at {self.rows} positions differ from transformers' in FP32 by {self.error:.2g} on "
            f"average (limit {self.bound:.2g}), and by {self.worst_error:.2g} at the worst "
            f"(limit {self.worst_bound:.2g})"
        )


@dataclass(frozen=True)
class Divergence:
    """The first kernel whose output is not what its block defines."""

    block: str
    place: str
    cause: str
    overflow: bool = False
    """The definition overflows too, so no backend could do better."""


def distance(logprobs: np.ndarray, truth: np.ndarray, embedding: bool = False) -> float:
    """One position's error: how far its tokens have moved against each other, and their total probability has moved.

    The plain RMS would count the likeliest token's error once for every token, as normalizing shifts them all by it.
    That one number would then decide, and a correct BF16 package would often fail by chance.
    An `embedding` has no such shift, and takes the plain RMS.
    """
    if embedding:
        return float(np.sqrt(np.mean(np.square(logprobs - truth, dtype=np.float64))))
    ours, theirs = logprobs.astype(np.float64), truth.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return float(np.hypot(np.std(ours - theirs), np.logaddexp.reduce(ours) - np.logaddexp.reduce(theirs)))


def mean_error(errors: Mapping[Position, Sequence[float]]) -> float:
    """Each position counts once, or the few that fill a large batch would outweigh all the others.

    It is not an RMS, which the few positions that are most sensitive to rounding would decide.
    """
    return float(np.mean([np.mean(repeats) for repeats in errors.values()]))


def bounds(rows: Collection[Position], dtype: str, backends: Collection[str]) -> tuple[float, float]:
    """The bounds on the mean error and on the worst. `dtype` is the narrowest that the package rounds to."""
    if dtype == "float32":
        return FP32_BOUND, FP32_BOUND
    errors = np.array([row.bf16_error for row in rows])
    margin, worst_margin = FP8_MARGIN if dtype.startswith("float8") else MARGIN, WORST_MARGIN
    if dtype == "float16":
        errors *= FP16_SHARE if FP32_SUMS.issuperset(backends) else FP16_SUMS_SHARE
        worst_margin = FP16_WORST_MARGIN
    return margin * float(errors.mean()), worst_margin * float(errors.max())
