"""Predicts how long a new request would wait to start, from how others have lately started and ended."""

import itertools
from collections import deque
from collections.abc import Callable

_REMEMBERED = 32
# A batch's replies may all end together, so a pause in its starts says little until about so many have been seen.
_WAVE = 8


class Forecast:
    """Sees requests once their bodies have arrived, since a slow upload says nothing of the server. Not thread-safe."""

    def __init__(self, slots: int, cramped: Callable[[], bool]) -> None:
        """`cramped` tells whether those that run are all that the cache has room for."""
        self._slots, self._cramped, self._starts = slots, cramped, 0
        # Both are oldest first. For each request, the time of its arrival and the starts until then, or of its start.
        self._waiting: dict[object, tuple[float, int]] = {}
        self._running: dict[object, float] = {}
        self._stays: deque[float] = deque(maxlen=_REMEMBERED)

    @property
    def running(self) -> int:
        return len(self._running)

    def wait(self, queued: int, now: float) -> float:
        """The seconds until a request behind `queued` others would start."""
        return max(self._by_rate(queued, now), self._by_slots(queued, now))

    def arrive(self, request: object, now: float) -> None:
        self._waiting[request] = now, self._starts

    def start(self, request: object, now: float) -> None:
        del self._waiting[request]
        self._running[request], self._starts = now, self._starts + 1

    def leave(self, request: object, now: float) -> None:
        self._waiting.pop(request, None)
        if request in self._running:
            self._stays.append(now - self._running.pop(request))

    def _by_rate(self, queued: int, now: float) -> float:
        """From the starts since the oldest arrived. It sees any bottleneck, and follows a change within one wait."""
        if not self._waiting:
            return 0
        arrived, starts = next(iter(self._waiting.values()))
        return (queued + 1) * (now - arrived) / max(self._starts - starts + 1, min(self._slots, _WAVE))

    def _by_slots(self, queued: int, now: float) -> float:
        """From when a slot is due to be free. It judges a burst at once, and foresees the pause after a wave."""
        if not self._stays:
            return 0
        stay, slots = sum(self._stays) / len(self._stays), max(1 if self._cramped() else self._slots, self.running)
        rounds, place = divmod(queued, slots)
        if (place := place - (slots - self.running)) < 0:
            return rounds * stay
        return rounds * stay + max(next(itertools.islice(self._running.values(), place, None)) + stay - now, 0)
