"""What the benchmark of a package that generates finds. `--json` writes a `Report` as it stands here."""

from msgspec import Struct, field

from compile.bench.results import Memory, Setting


class Wait(Struct):
    """The time from a request to its first token."""

    requests: int
    p50_ms: float
    p99_ms: float
    prompt_tokens: int
    cached_tokens: int
    device_ms: dict[str, float]
    """By kind of program. These and the counts of tokens are medians."""


class Pace(Struct):
    """Replies that are asked for together, while all of them are decoding. Times are medians over the rounds."""

    batch: int
    rounds: int
    new_tokens: int
    ms_per_token: float
    """Between two tokens of one reply."""
    tokens_per_second: float
    """Of all replies together."""
    device_ms: dict[str, float]
    """A step's, by kind of program."""
    first_token: Wait


class Measured(Struct):
    """One engine's figures."""

    startup_seconds: float
    first_token: Wait
    follow_up: Wait | None
    alone: Pace
    batches: list[Pace]
    """From batch 1 upward, all on the same kind of prompt."""
    memory: Memory
    notes: list[str]


class Floor(Struct):
    weight_bytes: int
    cache_bytes: int
    """These two are read for each token."""
    gb_per_second: float
    method: str
    ms: float


class Report(Setting, kw_only=True):
    image: tuple[int, int] | None
    new_tokens: int
    sampling: dict[str, float]
    """The package's defaults, which every engine uses. Without a temperature, sampling is greedy."""
    batch_text_tokens: int | None
    """The length of the text-only prompts that batches use. None if they use the reference prompt."""
    engines: dict[str, Measured] = field(default_factory=dict)
    floor: Floor | None = None
