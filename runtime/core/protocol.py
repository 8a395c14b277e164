"""The messages between a front end and the engine core. They are plain data, so either may be in another process.

A front end sends `Request` and `Abort`. The core sends `Output` and `Stats`.
"""

import enum
import hashlib
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol, TypeAlias

import numpy as np
from msgspec import Struct, field


class Tile(Struct, frozen=True, eq=False):
    """The input of one pass of the vision tower: a grid of tokens, each a square of patches."""

    pixels: np.ndarray
    """uint8 [tokens, patches a token, patch × patch × 3]. Tokens, patches and pixels all go row by row.

    A pair of a clip's frames is [tokens, patches a token, 2, patch × patch × 3].
    """
    rows: int
    columns: int

    def __len__(self) -> int:
        return self.rows * self.columns

    def content_hash(self) -> int:
        """Stands for its image tokens in prefix caching. Negative, so that it is no token's id."""
        digest = hashlib.sha256(f"{self.rows} {self.columns}".encode())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return ~(int.from_bytes(digest.digest()[:8], "little") >> 1)


class Prompt(Struct, frozen=True, eq=False):
    """A run of tokens. All arrays are int32."""

    ids: np.ndarray
    features: np.ndarray
    """Which row of the tiles' features each token stands for, or −1 for text."""
    positions: np.ndarray
    """[tokens, 3]: M-RoPE's time, row and column. They are equal for text."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Prompt":
        return Prompt(self.ids[part], self.features[part], self.positions[part])

    def shared_length(self, other: "Prompt") -> int:
        return shared_length(self.ids, other.ids)

    def extended(self, tokens: Sequence[int]) -> "Prompt":
        """This prompt and then these text tokens."""
        if not tokens:
            return self
        ids = np.array(tokens, np.int32)
        positions = self.positions.max() + 1 + np.arange(len(ids), dtype=np.int32)
        return Prompt.join([self, Prompt(ids, np.full_like(ids, -1), positions[:, None].repeat(3, 1))])

    @staticmethod
    def join(parts: Sequence["Prompt"]) -> "Prompt":
        return Prompt(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("ids", "features", "positions")))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class Query(Struct, frozen=True):
    """Asks what follows a prompt and then some more tokens."""

    prompt: Prompt
    extra: Sequence[int] = ()
    wanted: Sequence[int] | None = None
    """The tokens whose log-probabilities are wanted. None: all of them, which only a `score` package gives."""


class Camera(Struct, frozen=True):
    """Lets a job reuse the key frame of an earlier one with this name."""

    name: str
    time: float = field(default_factory=monotonic)
    """When its frame was taken, in seconds by any one clock."""
    recompute: Sequence[int] | None = None
    """The image tokens to compute whatever has changed, for verification. All of them make a new key frame."""
    priority: bool = False
    """Whether it takes a slot at once from a camera without. A site's cameras do, as their file gives them room."""


class Job(Struct, frozen=True):
    """Queries whose prompts all hold these tiles."""

    tiles: Sequence[Tile]
    queries: Sequence[Query]
    camera: Camera | None = None

    @property
    def prompts(self) -> list[Prompt]:
        """Each once. The queries of one question share their prompt's arrays."""
        return list({id(query.prompt.ids): query.prompt for query in self.queries}.values())


class Thinking(enum.Enum):
    """Whether a reply begins with reasoning."""

    NEVER = 0
    MAY = 1
    """It does if its first token is `<think>`."""
    ALREADY = 2
    """The prompt ended inside `<think>`."""


class Function(Struct, frozen=True):
    """A tool that the model may call."""

    name: str
    """It needs no escaping in JSON."""
    schema: str
    """The JSON schema of its arguments."""
    strict: bool = False
    """Whether a keyword that cannot be enforced refuses the request. Otherwise the rest of the schema is enforced."""


class ToolParams(Struct, frozen=True):
    """The calls that a reply may make. They come last in it, after any reasoning and text."""

    functions: tuple[Function, ...]
    required: bool = False
    parallel: bool = True
    """Whether one call may follow another."""


class SamplingParams(Struct, frozen=True):
    """How to generate, in OpenAI's and vLLM's terms. The defaults are one greedy token."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    top_logprobs: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count the reply's tokens."""
    repetition_penalty: float = 1.0
    """This counts the prompt's too."""
    max_tokens: int = 1
    stop_token_ids: frozenset[int] = frozenset()
    """Stop strings are the front end's to find, and it then aborts the request."""
    schema: str | None = None
    """A JSON schema that the reply must follow, after any reasoning."""
    thinking: Thinking = Thinking.NEVER
    tools: ToolParams | None = None
    """With a schema too, the reply is either calls or that JSON."""
    n: int = 1
    """How many replies to sample from the one prompt. That at index i has the seed `seed + i`."""
    slow_grammar: bool = False
    """Whether its schema and tools take long to compile, so that no other request should wait behind them."""

    @property
    def has_grammar(self) -> bool:
        return bool(self.schema or self.tools)

    @property
    def effective_temperature(self) -> float:
        """0 where only the likeliest token can be sampled."""
        return 0.0 if self.top_k == 1 or self.top_p == 0 else self.temperature


class Request(Struct, frozen=True, tag=True):
    """Generates from the job's one prompt. With no `sampling`, it scores the job's queries."""

    id: int
    job: Job
    sampling: SamplingParams | None = None
    tile_hashes: Sequence[int] = ()
    """Each tile's `content_hash`, for a package with a KV cache. Hashing would take too long on the core's thread."""
    deadline: float | None = None
    """By `time.monotonic`, which all processes of a host share. A request that has not started by then never does."""


class Abort(Struct, frozen=True, tag=True):
    """Frees all that a request holds. An id that has ended is ignored."""

    id: int
    index: int | None = None
    """Ends only this one of its `n` replies."""


class Event(enum.Enum):
    RESULT = 0
    """A token, or a job's scores."""
    COMPILED = 1
    """Its schema and tools can be enforced."""
    STARTED = 2
    """It has left the queue for the device."""
    EXPIRED = 3
    REFUSED = 4
    """The request is at fault."""
    FAILED = 5
    """The core is, and goes on with the others."""


class Output(Struct, tag=True, array_like=True, gc=False):
    """News of one request. After an overflow, its log-probabilities are not finite."""

    id: int
    event: Event = Event.RESULT
    finished: bool = False
    cached_tokens: int = 0
    token: int = -1
    logprob: float = 0.0
    top_logprobs: Sequence[tuple[int, float]] = ()
    rows: Sequence[np.ndarray] = ()
    """For each query, its wanted log-probabilities. From an `embed` package, its embedding, with an RMS of 1."""
    error: str = ""
    param: str | None = None
    """The field of a refused request that is at fault."""
    reused: float = 0.0
    """The share of the image tokens that a key frame stood for."""
    index: int = 0
    """Which of the request's `n` replies the token belongs to. `finished` waits for them all."""


class Stats(Struct, tag=True, array_like=True):
    """The core's state, and its counters since it started."""

    busy: bool = False
    running: int = 0
    waiting: int = 0
    """These two count sequences."""
    pages_used: int = 0
    pages_total: int = 0
    out_of_pages: bool = False
    """Whether the next in line has a slot to go to, and waits for room in the KV cache."""
    preemptions: int = 0
    steps: int = 0
    step_sequences: int = 0
    step_tokens: int = 0
    step_padding: int = 0
    device_seconds: dict[str, float] = {}
    """By kind of program."""
    cpu_seconds: float = 0.0
    failure: str | None = None
    """Why the core has stopped for good."""
    rank_bytes: tuple[int, ...] = ()
    """Under tensor parallelism, the memory that each rank held on its device once it had loaded."""


Dispatch: TypeAlias = Callable[[list[Output | Stats]], None]


class CoreClient(Protocol):
    """A front end's end of a transport."""

    def send(self, message: Request | Abort) -> None:
        """Never waits for the core. Any thread may call it."""

    def listen(self, dispatch: Dispatch) -> None:
        """Hands the core's stats to `dispatch` at once. From then on one thread hands it all that the core sends."""

    def close(self) -> None:
        """Says that no more requests will come."""


class CoreTransport(Protocol):
    """The core's end."""

    closed: bool

    def receive(self, timeout: float | None) -> list[Request | Abort]:
        """The messages that have come, after waiting so long for the first."""

    def send(self, outputs: list[Output], stats: Stats) -> None: ...
