"""What the load mode finds. `--json` writes a `Report` as it stands here."""

from msgspec import Struct, field

from compile.bench.results import Memory, Setting


class Spread(Struct):
    """Milliseconds."""

    mean: float
    median: float
    p99: float
    most: float


class Stage(Struct):
    busy: float | None
    """The share of the steady window, for each of its threads. Waiting in the queue has none."""
    ms: float | None
    """For each request served."""


class Inside(Struct):
    """From the server's `/metrics`. Means and stages cover the steady window, and the rest the whole run."""

    peak_queue: float | None = None
    peak_queue_mib: float | None = None
    mean_batch: float | None = None
    peak_batch: float | None = None
    mean_cache: float | None = None
    peak_cache: float | None = None
    preemptions: float | None = None
    wait_bound_ms: float | None = None
    """The edge of the histogram's bucket that holds the longest wait to start."""
    refusals: dict[str, float] = {}
    stages: dict[str, Stage] = {}
    busiest: str | None = None


class Run(Struct, kw_only=True):
    """One rate at one size."""

    image: tuple[int, int] | None
    image_tokens: int
    rate: float
    seconds: float
    offered: int
    accepted: int
    refused: int
    failed: int
    failures: dict[str, int]
    held: bool
    window: tuple[float, float]
    """The steady part of the run, in seconds from its start."""
    steady_offered_per_second: float
    steady_requests_per_second: float
    steady_tokens_per_second: float
    requests_per_second: float
    """With the next, as vLLM counts: from the first request to the end of the last."""
    tokens_per_second: float
    first_token: Spread | None
    per_token: Spread | None
    inter_token: Spread | None
    whole_reply: Spread | None
    refusal: Spread | None
    waiting: list[float]
    """The mean number of requests that wait for a first token, in each quarter of the run."""
    sent_late: Spread
    client_busy: float
    client_limited: bool
    inside: Inside
    memory: list[Memory]
    """The server's, at the first arrival, half way, and at the last."""


class Verdict(Struct):
    image: tuple[int, int] | None
    highest_held: float | None
    lowest_not_held: float | None
    limit: str | None
    """The busiest stage at the lowest rate not held, or at the highest if all were."""
    peak_per_second: float
    """The most that any rate served in its steady state."""


class Report(Setting, kw_only=True):
    """Its `image_tokens` are the first run's."""

    new_tokens: int
    max_wait_seconds: float | None
    clients: int
    runs: list[Run] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
