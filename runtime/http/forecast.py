"""Predicts how long a new request would wait to start, from the rate at which others have started."""

import itertools
from collections import deque

_REMEMBERED = 32
# A batch's replies may all end together, so a pause in its starts says little until about so many have been seen.
_WAVE = 8


class Forecast:
    """Sees requests once their bodies have arrived, since a slow upload says nothing of the server. Not thread-safe."""

    def __init__(self, slots: int) -> None:
        self.running = 0
        self._slots, self._starts, self._last_start = slots, 0, 0.0
        # In order of arrival: when, the count of starts then, and whether it had others in its way.
        self._waiting: dict[object, tuple[float, int, bool]] = {}
        self._unhindered: dict[object, float] = {}
        self._gaps: deque[float] = deque(maxlen=_REMEMBERED)

    def wait(self, queued: int, now: float) -> float:
        """The seconds until a request behind `queued` others would start."""
        remembered = current = 0.0
        # Memory judges a burst at once. It may be stale, so it has no say over requests for which a slot is free.
        if self._gaps and (turns := queued + 1 - max(self._slots - self.running, 0)) > 0:
            gap = sum(self._gaps) / len(self._gaps)
            remembered = turns * gap - (min(now - self._last_start, gap) if self.running else 0)
        # The starts since the oldest arrived follow a change of load within one wait, and need no past.
        for arrived, starts, _ in itertools.islice(self._waiting.values(), 1):
            current = (queued + 1) * (now - arrived) / max(self._starts - starts + 1, min(self._slots, _WAVE))
        return max(remembered, current)

    def arrive(self, request: object, now: float) -> None:
        hindered = bool(self._waiting) or self.running >= self._slots
        if not hindered:
            self._last_start = now  # The time before was idle, and is no part of a gap.
        self._waiting[request] = now, self._starts, hindered

    def start(self, request: object, now: float) -> None:
        if self._waiting.pop(request)[2]:
            self._gaps.append(now - self._last_start)
        else:
            self._unhindered[request] = now
        self.running, self._starts, self._last_start = self.running + 1, self._starts + 1, now

    def leave(self, request: object, started: bool, now: float) -> None:
        self._waiting.pop(request, None)
        self.running -= started
        if (start := self._unhindered.pop(request, None)) is not None:
            self._gaps.append((now - start) / self._slots)  # The gap that full slots would leave, by Little's law.
