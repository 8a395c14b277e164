"""Shares out the memory that is left once the model has loaded, so that no load which a server accepts can fill it."""

import threading
from dataclasses import dataclass

from runtime.errors import InputError
from runtime.platform import memory

MAX_QUEUE_MB = 512
# With less, the limits would refuse an ordinary photograph.
_LEAST_SPARE = 256 * 2**20


@dataclass(frozen=True)
class Capacity:
    """Each share is in bytes. The sixteenth that they leave is for tokenizing and sockets."""

    spare: int

    @classmethod
    def measure(cls, frontends: int = 1) -> "Capacity":
        """That of the whole server, or of each of so many front ends."""
        return cls(max(min(memory.available_bytes(), memory.data_headroom()) // frontends, _LEAST_SPARE))

    @property
    def queue_mb(self) -> float:
        """The default of `--max-queue-mb`."""
        return min(self.spare // 4 >> 20, MAX_QUEUE_MB)

    @property
    def pixels(self) -> int:
        """For pictures and frames at their full size."""
        return self.spare * 3 // 8

    @property
    def bodies(self) -> int:
        """For the copies of large bodies that parsing makes."""
        return self.spare // 8

    @property
    def values(self) -> int:
        """For the objects that JSON is decoded into."""
        return self.spare // 8

    @property
    def tokens(self) -> int:
        """For what a small body can multiply: many questions' prompts and queries, replies, and embeddings."""
        return self.spare // 16


class TokenBudget:
    """Counts what requests hold as it grows, since few replies come near their `max_tokens`. Thread-safe."""

    def __init__(self, room: int, ordinary: int) -> None:
        """Each request's first `ordinary` bytes are not counted, so one that needs no more is never refused."""
        self._room, self._ordinary, self._total = room, ordinary, 0
        self._held: dict[object, int] = {}
        self._lock = threading.Lock()

    def open(self, request: object) -> None:
        """Starts its count, or starts it again."""
        self.close(request)
        self._held[request] = -self._ordinary

    def close(self, request: object) -> None:
        with self._lock:
            self._total -= max(self._held.pop(request, 0), 0)

    def add(self, request: object, size: int) -> bool:
        """False if the others leave it no room. Raises if it would not fit alone."""
        with self._lock:
            if (before := self._held.get(request)) is None:
                return True
            self._held[request] = held = before + size
            self._total += max(held, 0) - max(before, 0)
            if held > self._room:
                raise InputError(
                    f"The request's prompts and replies take more than the {memory.gigabytes(self._room)} that this "
                    "server can spare for them. Send fewer questions, choices, documents, inputs or prompts at a time, "
                    "or lower n, max_tokens or top_logprobs."
                )
            return held <= 0 or self._total <= self._room
