"""Bounds the queue: the requests that are accepted and have not yet started on the device."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any

from runtime.http.failures import Refusal
from runtime.http.forecast import Forecast
from runtime.http.settings import Settings

# The share of the set wait that a prediction may take. The rest is for its error, so that late refusals stay rare.
_ALLOWANCE = 0.8
_MAX_RETRY_SECONDS = 60  # The `openai` package ignores a longer one.


class Admission:
    """Thread-safe. A request that finds the queue empty is always accepted, whatever its size."""

    def __init__(
        self,
        settings: Settings,
        slots: int,
        clock: Callable[[], float] = time.monotonic,
        cramped: Callable[[], bool] = lambda: False,
    ) -> None:
        self.requests = self.bytes = 0
        self.settings, self.clock, self.lock = settings, clock, threading.Lock()
        self.forecast = Forecast(slots, cramped)
        self.max_bytes = settings.max_queue_mb * 2**20
        self.undecoded = self.paused = 0
        self.decoded_sizes: deque[int] = deque([0], maxlen=16)

    def admit(self, body_bytes: int, refuse: Callable[[Refusal], None]) -> "Ticket":
        """Decides from the headers alone. `refuse` hears, on any thread, if the request must go after all."""
        with self.lock:
            if self.requests:
                if self.requests >= self.settings.max_queue:
                    raise self.refusal("queue_requests")
                # Pixels take ten times their file's size, and to refuse them once decoded would waste the work.
                expected = (self.undecoded + 1) * sum(self.decoded_sizes) / len(self.decoded_sizes)
                if self.bytes + body_bytes + expected > self.max_bytes:
                    raise self.refusal("queue_bytes")
                if self._wait() > _ALLOWANCE * self.settings.max_wait:
                    raise self.refusal("wait")
            return Ticket(self, body_bytes, refuse)

    def refusal(self, reason: str) -> Refusal:
        """Call with the lock held."""
        settings, wait = self.settings, self._wait()
        cause = {
            "queue_requests": f"{settings.max_queue} requests are waiting (--max-queue)",
            "queue_bytes": f"the requests that are waiting fill {settings.max_queue_mb:g} MiB (--max-queue-mb)",
            "wait": f"this request would not start within {settings.max_wait:g} s (--max-wait)",
            "deadline": f"this request did not start within {settings.max_wait:g} s (--max-wait)",
            "fetches": "it is fetching as much media as it can",
        }[reason]
        until_room = max(wait - _ALLOWANCE * settings.max_wait, wait / (self.requests + 1))
        seconds = min(max(math.ceil(until_room), 1), _MAX_RETRY_SECONDS)
        message = f"The server is busy: {cause}. Try again in {seconds} s."
        return Refusal(429, reason, message, {"retry-after": str(seconds)})

    def _wait(self) -> float:
        return self.forecast.wait(self.requests - self.paused, self.clock())


class Ticket:
    """One request's place, from its headers to its end. It either starts by its deadline or is refused, never both."""

    def __init__(self, admission: Admission, size: int, refuse: Callable[[Refusal], None]) -> None:
        """Call with the lock held."""
        admission.requests, admission.undecoded = admission.requests + 1, admission.undecoded + 1
        admission.bytes += size
        self.since = admission.clock()
        """When its wait began: its arrival, put off by the time that its body and its media took to come."""
        self.prepared_at: float | None = None
        self.started_at: float | None = None
        self._admission, self._size = admission, size
        self._refuse: Callable[[Refusal], None] | None = refuse
        self._queued, self._open = True, True
        self._paused_at: float | None = None
        self._futures: list[Future[Any]] = []

    @property
    def seconds_left(self) -> float:
        now = self._admission.clock() if (paused_at := self._paused_at) is None else paused_at
        return self.since + self._admission.settings.max_wait - now

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a wait for another host, which says nothing of this server."""
        admission = self._admission
        with admission.lock:
            self._paused_at = start = admission.clock()
            admission.paused += self._queued
            admission.forecast.leave(self, start)
        try:
            yield
        finally:
            with admission.lock:
                self.since, self._paused_at = self.since + admission.clock() - start, None
                if self._queued:
                    admission.paused -= 1
                    admission.forecast.arrive(self, admission.clock())

    def grow(self, size: int) -> None:
        """Counts a body of unstated length, or fetched media, as it arrives."""
        if size > self._size:
            with self._admission.lock:
                self._resize(size)

    def received(self) -> None:
        """The whole body is here."""
        with self._admission.lock:
            self._admission.forecast.arrive(self, self._admission.clock())

    def prepared(self, future: "Future[Any]", size: int) -> None:
        """Its work is about to go to the loop. Raises `CancelledError` if the request has ended, or must."""
        admission = self._admission
        with admission.lock:
            if self._queued and self.prepared_at is None:
                self.prepared_at = admission.clock()
                admission.undecoded -= 1
                admission.decoded_sizes.append(size)
            try:
                self._resize(self._size + size)
            except Refusal as refusal:
                self._turn_away(refusal.with_traceback(None))
            if not self._open:
                raise CancelledError
            self._futures.append(future)

    def start(self) -> bool:
        with self._admission.lock:
            if self._queued and self.seconds_left < 0:
                self._turn_away(self._admission.refusal("deadline"))
            if self._queued:
                self.started_at = self._admission.clock()
                self._admission.forecast.start(self, self.started_at)
                self._dequeue()
            return self._open

    def refusal(self, reason: str) -> Refusal:
        with self._admission.lock:
            return self._admission.refusal(reason)

    def expire(self) -> None:
        """Call at the deadline."""
        with self._admission.lock:
            if self._queued:
                self._turn_away(self._admission.refusal("deadline"))

    def follower(self) -> "Ticket":
        """A place for one more prompt of this request. It has no deadline, and others must wait behind it."""
        with self._admission.lock:
            ticket = Ticket(self._admission, 0, lambda _: None)
        ticket.since = math.inf
        ticket.received()
        return ticket

    def close(self) -> None:
        """Gives the place up, and cancels whatever work is left."""
        with self._admission.lock:
            self._end()
            futures, self._futures = self._futures, []
        for future in futures:
            future.cancel()

    def _resize(self, size: int) -> None:
        admission = self._admission
        if self._queued:
            if (
                size > self._size
                and admission.requests > 1
                and admission.bytes + size - self._size > admission.max_bytes
            ):
                raise admission.refusal("queue_bytes")
            admission.bytes, self._size = admission.bytes + size - self._size, size

    def _turn_away(self, refusal: Refusal) -> None:
        assert self._refuse
        self._refuse(refusal)
        self._end()

    def _end(self) -> None:
        if self._open:
            self._open, self._refuse = False, None
            self._dequeue()
            self._admission.forecast.leave(self, self._admission.clock())

    def _dequeue(self) -> None:
        if self._queued:
            self._queued, admission = False, self._admission
            admission.requests, admission.bytes = admission.requests - 1, admission.bytes - self._size
            admission.undecoded -= self.prepared_at is None
            admission.paused -= self._paused_at is not None
