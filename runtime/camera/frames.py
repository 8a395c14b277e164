"""The frames that every source yields, and the prefetcher that carries them from its thread to their consumer."""

import datetime
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from PIL import Image

from runtime.media.pictures import Reserve, open_picture

T = TypeVar("T")

POLL_SECONDS = 0.1
"""The longest that any thread waits before it checks `stop` again."""
_JOIN_SECONDS = 2.0


@dataclass(frozen=True)
class Frame:
    """One picture. It is converted to RGB only when opened, and most frames of a live source never are."""

    number: int
    content: Path | bytes | Callable[[], Image.Image]
    location: dict[str, str | float] = field(default_factory=dict)
    """Its `file` in a folder, or its `position` in a video."""
    arrival: float = field(default_factory=time.monotonic)
    """For intervals. A board with no clock of its own sets `time` in a jump."""
    time: float = field(default_factory=time.time)

    def open(self, reserve: Reserve | None = None) -> Image.Image:
        return self.content() if callable(self.content) else open_picture(self.content, reserve)


def iso_time(seconds: float) -> str:
    """A frame's `time` as the output gives it: in UTC, to the millisecond."""
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Damage:
    """A part of a source that cannot be read or answered. It is reported, and the source goes on."""

    message: str
    frames: int = 1
    """How many frames it stands for."""


@dataclass(frozen=True)
class Source:
    """An open source. A live one does not wait for its consumer, so only its newest frame is answered."""

    frames: Iterator[Frame | Damage]
    live: bool = False
    total: int | None = None
    """The number of frames to expect. A video's header may be wrong about it."""

    def seconds(self, frame: Frame, interval: float = 0) -> float:
        """The clock of alerts and key frames. A recording has its own, so that every run gives the same.

        Pictures have none, so they count as `interval` apart, or one second.
        """
        if self.live:
            return frame.arrival
        return float(frame.location.get("position", frame.number * (interval or 1)))


class Prefetcher(Generic[T]):
    """Runs an iterator ahead of its consumer, on a thread, through a queue of at most `capacity` items.

    A full queue blocks the thread. An item for which `replaces` is true first drops all those that are queued.
    """

    def __init__(
        self,
        items: Iterator[T],
        stop: threading.Event,
        capacity: int = 1,
        replaces: Callable[[T], bool] = lambda _: False,
    ) -> None:
        self._stop, self._capacity, self._replaces = stop, capacity, replaces
        self._queue: deque[T] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: Exception | None = None
        _PrefetchThread(lambda: self._fill(items), stop).start()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        """An error from the iterator is raised after the items that came before it."""
        with self._changed:
            running = self._wait(lambda: bool(self._queue) or self._ended)
            if running and self._queue:
                self._changed.notify_all()
                return self._queue.popleft()
        if running and self._error:
            raise self._error
        raise StopIteration

    def ready(self, seconds: float = 0) -> bool:
        """Whether `next` would not block, after waiting so long at most."""
        deadline = time.monotonic() + seconds
        with self._changed:
            self._wait(lambda: bool(self._queue) or self._ended or time.monotonic() >= deadline)
            return bool(self._queue) or self._ended or self._stop.is_set()

    def holds_under(self, count: int) -> bool:
        """Whether fewer items than this are queued, and more are to come."""
        return len(self._queue) < count and not self._ended

    def _fill(self, items: Iterator[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    if self._replaces(item):
                        self._queue.clear()
                    if not self._wait(lambda: len(self._queue) < self._capacity):
                        break
                    self._queue.append(item)
                    self._changed.notify_all()
            if isinstance(items, Generator):
                items.close()
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool]) -> bool:
        while not self._stop.is_set() and not condition():
            self._changed.wait(POLL_SECONDS)
        return not self._stop.is_set()


def stop_and_join(stop: threading.Event) -> None:
    """Sets `stop`, and waits for its prefetchers to close their sources. One stuck on a silent network is abandoned."""
    stop.set()
    deadline = time.monotonic() + _JOIN_SECONDS
    # Listed again each time, because a camera that was still being opened starts another thread.
    while (left := deadline - time.monotonic()) > 0 and (running := _running(stop)):
        running[0].join(min(left, POLL_SECONDS))


class _PrefetchThread(threading.Thread):
    def __init__(self, fill: Callable[[], None], stop: threading.Event) -> None:
        super().__init__(target=fill, name="stillframe-source", daemon=True)
        self.stop = stop


def _running(stop: threading.Event) -> list[_PrefetchThread]:
    return [t for t in threading.enumerate() if isinstance(t, _PrefetchThread) and t.stop is stop and t.is_alive()]
