"""Runs an iterator ahead of its reader, on a thread, with a bound on what waits between them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.1
"""How long anything waits before it looks at `stop` again."""
_PARTING_SECONDS = 2.0


def part(stop: threading.Event) -> None:
    """Sets `stop`, and lets each source that obeys it hang up. One stuck on a silent network is left behind."""
    stop.set()
    deadline = time.monotonic() + _PARTING_SECONDS
    # Asked anew each time, as a camera that was being opened starts one more.
    while (left := deadline - time.monotonic()) > 0 and (running := _running(stop)):
        running[0].join(min(left, POLL_SECONDS))


class _Filler(threading.Thread):
    def __init__(self, fill: Callable[[], None], stop: threading.Event) -> None:
        super().__init__(target=fill, name="stillframe-source", daemon=True)
        self.stop = stop


def _running(stop: threading.Event) -> list[_Filler]:
    return [t for t in threading.enumerate() if isinstance(t, _Filler) and t.stop is stop and t.is_alive()]


class Handover(Generic[T]):
    """Up to `room` items wait, and then the thread does. An item that `replaces` drops those that are waiting."""

    def __init__(
        self, items: Iterator[T], stop: threading.Event, room: int = 1, replaces: Callable[[T], bool] = lambda _: False
    ) -> None:
        self._stop, self._room, self._replaces = stop, room, replaces
        self._waiting: deque[T] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: Exception | None = None
        _Filler(lambda: self._fill(items), stop).start()

    def __iter__(self) -> "Handover[T]":
        return self

    def __next__(self) -> T:
        """The iterator's own error comes after the items that it had given."""
        with self._changed:
            running = self._wait(lambda: bool(self._waiting) or self._ended)
            if running and self._waiting:
                self._changed.notify_all()
                return self._waiting.popleft()
        if running and self._error:
            raise self._error
        raise StopIteration

    def _fill(self, items: Iterator[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    if self._replaces(item):
                        self._waiting.clear()
                    if not self._wait(lambda: len(self._waiting) < self._room):
                        break
                    self._waiting.append(item)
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
