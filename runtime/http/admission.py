"""Bounds the queue: the requests that are accepted and have not yet started on the device.

A server has one `Admission`. Its methods take and give plain data, so front ends in other processes call it by proxy.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from runtime.http.capacity import Capacity
from runtime.http.errors import ApiError
from runtime.http.settings import Settings

# The share of the set wait that a prediction may take. The rest is for its error, so that late refusals stay rare.
ALLOWANCE = 0.8
_MAX_RETRY_SECONDS = 60  # The `openai` package ignores a longer one.
_REMEMBERED = 32
# A batch's replies may all end together, so a pause in its starts says little until about so many have been seen.
_WAVE = 8
# Slow uploads may hold this share of the queue's bytes, and the queue still counts as empty.
_TRICKLE = 1 / 16


@dataclass
class _Queued:
    size: int
    prepared: bool = False
    paused: bool = False
    lapsed: bool = False


class Admission:
    """Thread-safe. A request that finds the queue empty is always accepted, whatever its size.

    A method that is given a request which has left the queue does nothing.
    """

    def __init__(
        self,
        settings: Settings,
        slots: int,
        out_of_pages: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.queued: dict[int, _Queued] = {}
        self.bytes = self.unprepared = self.paused = self.lapsed = 0
        self.forecast = Forecast(slots, out_of_pages)
        self._settings, self._clock, self._lock = settings, clock, threading.RLock()
        self._max_bytes = (settings.max_queue_mb or Capacity.measure().queue_mb) * 2**20
        self._tile_bytes: deque[int] = deque([0], maxlen=16)
        self._ids = itertools.count()
        self._owners: dict[int, int] = {}

    def admit(self, owner: int, body_bytes: int, force: bool = False) -> int:
        """Decides from the headers alone, and gives the request's id. `owner` is its front end's process."""
        with self._lock:
            if not (force or self._empty()):
                if self._places >= self._settings.max_queue:
                    raise self.refusal("queue_requests")
                # Pixels take ten times their file's size, and to refuse them once decoded would waste the work.
                expected = (self.unprepared - self.lapsed + 1) * sum(self._tile_bytes) / len(self._tile_bytes)
                if self.bytes + body_bytes + expected > self._max_bytes:
                    raise self.refusal("queue_bytes")
                if self._wait() > ALLOWANCE * self._settings.max_wait:
                    raise self.refusal("wait")
            request = next(self._ids)
            self.queued[request], self._owners[request] = _Queued(body_bytes), owner
            self.bytes += body_bytes
            self.unprepared += 1
            return request

    def resize(self, request: int, size: int) -> None:
        with self._lock:
            if entry := self.queued.get(request):
                if size > entry.size and self.bytes + size - entry.size > self._max_bytes and not self._empty(entry):
                    raise self.refusal("queue_bytes")
                self.bytes += size - entry.size
                entry.size = size

    def lapse(self, request: int, size: int) -> None:
        """A slow upload gives up its place, and all but the bytes that have come. It may never send the rest."""
        with self._lock:
            if entry := self.queued.get(request):
                self.resize(request, size)
                self.lapsed += not entry.lapsed
                entry.lapsed = True

    def arrive(self, request: int) -> None:
        """From now on it waits for this server alone: its body has come, or the media that it was paused for."""
        with self._lock:
            if entry := self.queued.get(request):
                if entry.lapsed and self._places >= self._settings.max_queue:
                    raise self.refusal("queue_requests")
                self.paused -= entry.paused
                self.lapsed -= entry.lapsed
                entry.paused = entry.lapsed = False
                self.forecast.arrive(request, self._clock())

    def pause(self, request: int) -> None:
        with self._lock:
            if entry := self.queued.get(request):
                self.paused += not entry.paused
                entry.paused = True
                self.forecast.leave(request, self._clock())

    def prepare(self, request: int, tile_bytes: int) -> None:
        with self._lock:
            if entry := self.queued.get(request):
                self.unprepared -= not entry.prepared
                entry.prepared = True
                self._tile_bytes.append(tile_bytes)
                self.resize(request, entry.size + tile_bytes)

    def start(self, request: int) -> None:
        with self._lock:
            if self._dequeue(request):
                self.forecast.start(request, self._clock())

    def leave(self, request: int) -> None:
        with self._lock:
            self._dequeue(request)
            self._owners.pop(request, None)
            self.forecast.leave(request, self._clock())

    def release(self, owner: int) -> None:
        """Gives up the places of a front end that has died."""
        with self._lock:
            for request in [request for request, other in self._owners.items() if other == owner]:
                self.leave(request)

    def refusal(self, reason: str) -> ApiError:
        settings = self._settings
        cause = {
            "queue_requests": f"{settings.max_queue} requests are waiting (--max-queue)",
            "queue_bytes": f"the requests that are waiting fill {self._max_bytes / 2**20:g} MiB (--max-queue-mb)",
            "wait": f"this request would not start within {settings.max_wait:g} s (--max-wait)",
            "deadline": f"this request did not start within {settings.max_wait:g} s (--max-wait)",
            "fetches": "it is fetching as much media as it can",
            "memory": "other requests' prompts and replies fill its spare memory",
        }[reason]
        with self._lock:
            wait = self._wait()
            until_room = max(wait - ALLOWANCE * settings.max_wait, wait / (self._places + 1))
        seconds = min(max(math.ceil(until_room), 1), _MAX_RETRY_SECONDS)
        message = f"The server is busy: {cause}. Try again in {seconds} s."
        return ApiError(429, message, {"retry-after": str(seconds)}, reason=reason)

    @property
    def _places(self) -> int:
        return len(self.queued) - self.lapsed

    def _empty(self, apart_from: _Queued | None = None) -> bool:
        places, size = (not apart_from.lapsed, apart_from.size) if apart_from else (0, 0)
        return self._places == places and self.bytes - size <= _TRICKLE * self._max_bytes

    def _wait(self) -> float:
        return self.forecast.wait(self._places - self.paused, self._clock())

    def _dequeue(self, request: int) -> bool:
        if entry := self.queued.pop(request, None):
            self.bytes -= entry.size
            self.unprepared -= not entry.prepared
            self.paused -= entry.paused
            self.lapsed -= entry.lapsed
        return entry is not None


class Forecast:
    """Predicts how long a new request would wait to start, from how others have lately started and ended.

    It sees a request once its body has arrived, since a slow upload says nothing of the server.
    """

    def __init__(self, slots: int, out_of_pages: Callable[[], bool]) -> None:
        """`out_of_pages` tells whether those that run are all that the KV cache has room for."""
        self._slots, self._out_of_pages, self._starts = slots, out_of_pages, 0
        # Both are oldest first. For each request, the time of its arrival and the starts until then, or of its start.
        self._waiting: dict[int, tuple[float, int]] = {}
        self._running: dict[int, float] = {}
        self._durations: deque[float] = deque(maxlen=_REMEMBERED)

    @property
    def running(self) -> int:
        return len(self._running)

    def wait(self, queued: int, now: float) -> float:
        """The seconds until a request behind `queued` others would start."""
        return max(self._by_rate(queued, now), self._by_slots(queued, now))

    def arrive(self, request: int, now: float) -> None:
        self._waiting[request] = now, self._starts

    def start(self, request: int, now: float) -> None:
        del self._waiting[request]
        self._running[request], self._starts = now, self._starts + 1

    def leave(self, request: int, now: float) -> None:
        self._waiting.pop(request, None)
        if request in self._running:
            self._durations.append(now - self._running.pop(request))

    def _by_rate(self, queued: int, now: float) -> float:
        """From the starts since the oldest arrived. It sees any bottleneck, and follows a change within one wait."""
        if not self._waiting:
            return 0
        arrived, starts = next(iter(self._waiting.values()))
        return (queued + 1) * (now - arrived) / max(self._starts - starts + 1, min(self._slots, _WAVE))

    def _by_slots(self, queued: int, now: float) -> float:
        """From when a slot is due to be free. It judges a burst at once, and foresees the pause after a wave."""
        if not self._durations:
            return 0
        duration, slots = (
            sum(self._durations) / len(self._durations),
            max(1 if self._out_of_pages() else self._slots, self.running),
        )
        rounds, place = divmod(queued, slots)
        if (place := place - (slots - self.running)) < 0:
            return rounds * duration
        return rounds * duration + max(next(itertools.islice(self._running.values(), place, None)) + duration - now, 0)
