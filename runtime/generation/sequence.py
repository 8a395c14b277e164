"""One run of tokens that the cache holds or will hold, and what is to be done with the tokens that follow it."""

import hashlib
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from runtime.answers.guide import Guide
from runtime.answers.results import Usage
from runtime.answers.sampling import Sampling
from runtime.generation.columns import PAGE, PICKED, TOP_TOKENS
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.prompts import Prompt
from runtime.loop import Ticket


class Media:
    """A request's tiles, each known by its content."""

    def __init__(self, picture: Picture | None) -> None:
        self.tiles = picture.tiles if picture else ()
        self.starts = np.cumsum([0, *map(len, self.tiles)])
        """Each tile's first feature row."""
        self.names = np.zeros(len(self.tiles), np.int64)
        """Negative, so that none is a token's id."""
        for n, tile in enumerate(self.tiles):
            digest = hashlib.sha256(f"{tile.rows} {tile.columns}".encode())
            digest.update(np.ascontiguousarray(tile.pixels).data)
            self.names[n] = ~(int.from_bytes(digest.digest()[:8], "little") >> 1)

    def tiles_of(self, features: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, features, "right") - 1


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    media: Media
    read: Callable[[list[float], Usage], Any]
    """Takes its row of each step's `drawn`, on the loop's thread. Anything but None ends it, as the future's result."""
    limit: int = 1
    """The most tokens to draw."""
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide | None = None
    picks: tuple[int, ...] = ()
    future: "Future[Any]" = field(default_factory=Future)
    ticket: Ticket | None = None

    def __post_init__(self) -> None:
        self.given = len(self.prompt)
        """The prompt's tokens."""
        self.columns = PICKED + len(self.picks) if self.picks or self.sampling.top_logprobs else TOP_TOKENS
        """Those of its row in `drawn` that it reads."""
        self.known = self.given
        """The prompt's tokens and those drawn that the host has seen."""
        self.flying = 0
        """Tokens drawn in steps that have not landed."""
        self.computed = 0
        """Tokens that are in the cache once all launched steps are done."""
        self.cached: int | None = None
        """Of the prompt's tokens, those that it first found in the cache."""
        self.shares, self.borrowed = True, False
        """Whether it may use pages that others computed, and whether it has."""
        self.allowed = self.guide.allowed() if self.guide else None
        self.slot, self.stay = -1, 0
        """`stay` counts its departures, so that a step which was launched before one is ignored."""
        self.pages: list[int] = []
        self.content = np.zeros(self.known + self.limit, np.int64)
        """Each token's id, or its tile's name."""
        self.content[: self.known] = self.prompt.ids
        visual = np.flatnonzero(self.prompt.features >= 0)
        self.content[visual] = self.media.names[self.media.tiles_of(self.prompt.features[visual])]
        self.shift = int(self.prompt.positions.max()) + 1 - self.known
        """From a drawn token's index to its position."""
        self._seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed % 2**64
        self._keys: list[bytes] = []
        deque(self.keys(self.known), 0)  # Hashed here, which is seldom the loop's thread.

    @property
    def drawn(self) -> int:
        """With those in flight."""
        return self.known + self.flying - self.given

    @property
    def usage(self) -> Usage:
        return Usage(self.given, self.cached or 0, self.known - self.given)

    def chance(self, index: int) -> float:
        """The draw for the token at an index. It depends on nothing but that and the seed."""
        return (xxhash.xxh3_64_intdigest(index.to_bytes(8, "little"), self._seed) >> 40) / 2**24

    def keys(self, tokens: int) -> Iterator[bytes]:
        """Of the full pages among the first so many tokens."""
        for n in range(tokens // PAGE):
            if n == len(self._keys):
                before = self._keys[-1] if n else b""
                self._keys.append(hashlib.sha256(before + self.content[n * PAGE : (n + 1) * PAGE].tobytes()).digest())
            yield self._keys[n]

    def append(self, token: int) -> None:
        self.content[self.known] = token
        self.known, self.flying = self.known + 1, self.flying - 1
