"""One run of tokens that the KV cache holds or will hold."""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from runtime.core.grammar import Grammar
from runtime.core.protocol import Prompt, Request, SamplingParams
from runtime.package.columns import PAGE, PICKED, TOP_TOKENS


def reply_seed(params: SamplingParams, index: int) -> int:
    """The seed of one of a request's `n` replies."""
    return secrets.randbits(64) if params.seed is None else (params.seed + index) % 2**64


class Tiles:
    """A request's tiles, which all its sequences share."""

    def __init__(self, request: Request) -> None:
        self.tiles, self.hashes = request.job.tiles, np.array(request.tile_hashes, np.int64)
        self.starts = np.cumsum([0, *map(len, self.tiles)])
        """Each tile's first feature row."""

    def index_of(self, features: np.ndarray) -> np.ndarray:
        """The tile of each of these feature rows."""
        return np.searchsorted(self.starts, features, "right") - 1


@dataclass(eq=False)
class Sequence:
    request_id: int
    prompt: Prompt
    media: Tiles
    params: SamplingParams
    picks: tuple[int, ...] = ()
    """Tokens whose log-probabilities are wanted."""
    grammar: Grammar | None = None
    index: int = 0
    """Which of its request's replies it is."""

    def __post_init__(self) -> None:
        self.num_prompt_tokens = self.num_tokens = len(self.prompt)
        """`num_tokens` adds the sampled tokens that the host has seen."""
        self.num_pending_tokens = 0
        """Sampled in steps that have not been collected."""
        self.num_computed_tokens = 0
        """In the KV cache once all launched steps are done."""
        self.num_cached_tokens: int | None = None
        """The prompt tokens that prefix caching saved it, when it was first scheduled."""
        self.num_columns = PICKED + len(self.picks) if self.picks or self.params.top_logprobs else TOP_TOKENS
        """How many of the sampler's output columns it reads."""
        self.may_share, self.has_shared = True, False
        """Whether it may use pages that others computed, and whether it has."""
        self.token_mask = self.grammar.token_mask() if self.grammar else None
        """None while any token may be next."""
        self.slot = -1
        self.epoch = 0
        """Grows when it leaves the batch or discards a token, so that a step launched before then is ignored."""
        self.pages: list[int] = []
        self.written_epoch, self.num_written_pages = -1, 0
        """The epoch in which the batch last wrote its slot's parameters, and how much of its page table since."""
        self.tokens = np.zeros(self.num_tokens + self.params.max_tokens, np.int64)
        """Each token's id, or for an image token its tile's hash."""
        self.tokens[: self.num_tokens] = self.prompt.ids
        visual = np.flatnonzero(self.prompt.features >= 0)
        self.tokens[visual] = self.media.hashes[self.media.index_of(self.prompt.features[visual])]
        self.rope_delta = int(self.prompt.positions.max()) + 1 - self.num_tokens
        """From a sampled token's index to its position."""
        self._seed = reply_seed(self.params, self.index)
        self._page_hashes: list[bytes] = []

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens

    @property
    def must_wait(self) -> bool:
        """Whether it sits the next step out: its last token is in flight, or one that its grammar must see first."""
        pending, masked = self.num_pending_tokens, self.token_mask is not None
        return pending > 0 and (masked or self.num_output_tokens + pending == self.params.max_tokens)

    def uniform(self, index: int) -> float:
        """The random number for the output token at an index. It depends on nothing but that and the seed."""
        return (xxhash.xxh3_64_intdigest(index.to_bytes(8, "little"), self._seed) >> 40) / 2**24

    def page_hashes(self, num_tokens: int) -> Iterator[bytes]:
        """Of the full pages among the first so many tokens. Each covers its page and all before it."""
        hashes = self._page_hashes
        for n in range(num_tokens // PAGE):
            if n == len(hashes):
                before = hashes[-1] if n else b""
                hashes.append(hashlib.sha256(before + self.tokens[n * PAGE : (n + 1) * PAGE].tobytes()).digest())
            yield hashes[n]

    def append(self, token: int) -> None:
        self.tokens[self.num_tokens] = token
        self.num_tokens += 1
        self.num_pending_tokens -= 1

    def discard_pending(self) -> None:
        """Has its next token sampled afresh, whatever a step in flight gives."""
        self.epoch += 1
        self.num_pending_tokens, self.num_computed_tokens = 0, self.num_tokens - 1


class SequenceError(Exception):
    """Says whose fault it is that a step could not be built."""

    def __init__(self, sequence: Sequence, error: Exception) -> None:
        self.request_id, self.error = sequence.request_id, error
