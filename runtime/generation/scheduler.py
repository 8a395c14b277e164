"""Decides which tokens of which sequences each step computes. It knows nothing of devices."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from runtime.generation.columns import PAGE
from runtime.generation.pages import Pages
from runtime.generation.sequence import Sequence


class Chunk(NamedTuple):
    """A sequence's tokens in one step."""

    sequence: Sequence
    start: int
    stop: int
    draws: bool
    stay: int


class Scheduler:
    """First come, first served. Every sequence that is replying gets its token, and prompts share what is left.

    A prompt's pages are reserved when it joins, and a reply's as it grows. When none is left, the youngest sequence
    goes back to the head of the queue. Its pages stay in the cache until they are needed, so it seldom loses them all.
    """

    def __init__(self, slots: int, pages: int, step_tokens: int) -> None:
        self.pages = Pages(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.cramped = False
        """Whether the next in line has a slot to go to, and waits for pages."""
        self._slots, self._step_tokens = list(range(slots))[::-1], step_tokens
        self._cancelled: deque[weakref.ref[Sequence]] = deque()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        # A future keeps its callbacks, and through them it would keep the pixels until a full collection.
        cancelled, weak = self._cancelled, weakref.ref(sequence)
        sequence.future.add_done_callback(lambda future: cancelled.append(weak) if future.cancelled() else None)

    def plan(self, reach: Callable[[Sequence, int, int], int]) -> list[Chunk]:
        """The next step. `reach` gives how far from a start toward a stop a prompt's pictures can be made ready."""
        while self._cancelled:
            if cancelled := self._cancelled.popleft()():
                self.remove(cancelled)
        if any(sequence.guide and sequence.flying for sequence in self.running):
            return []  # What a grammar allows next depends on the token in flight.
        chunks: list[Chunk] = []
        room, index, short = self._step_tokens, 0, False
        while room and (index < len(self.running) or (not short and self._admit())):
            sequence, index = self.running[index], index + 1
            start, end = sequence.computed, sequence.known + sequence.flying
            if sequence.drawn == sequence.limit:
                continue
            if start == len(sequence.pages) * PAGE:
                short = short or not self.pages.free
                while not self.pages.free and self.running[-1] is not sequence:
                    self.requeue(self.running[-1])
                    self.preemptions += 1
                if not self.pages.free:
                    break
                sequence.pages.append(self.pages.take())
            stop = min(end, start + room)
            if start < sequence.given and (stop := reach(sequence, start, stop)) == start:
                break
            chunks.append(Chunk(sequence, start, stop, stop == end, sequence.stay))
            sequence.computed, sequence.flying = stop, sequence.flying + (stop == end)
            if stop - start > 1:
                # A step with such a chunk writes all its keys before it attends, so they can be shared even in it.
                self._publish(sequence)
            room = room - (stop - start) if stop == end else 0
        return chunks

    def remove(self, sequence: Sequence, sound: bool = True) -> None:
        """Frees its slot and pages. Steps run in order, so one still in flight cannot disturb their next user."""
        if sequence.slot < 0:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        if sound:
            self._publish(sequence)
        else:
            self.pages.forget(sequence.pages)
        self.pages.release(sequence.pages)
        self._slots.append(sequence.slot)
        self.running.remove(sequence)
        sequence.slot, sequence.pages, sequence.flying, sequence.stay = -1, [], 0, sequence.stay + 1

    def requeue(self, sequence: Sequence, sound: bool = True) -> None:
        self.remove(sequence, sound)
        self.waiting.appendleft(sequence)

    def _admit(self) -> bool:
        while True:
            if not self.waiting or not self._slots:
                self.cramped = False
                return False
            sequence = self.waiting[0]
            # The last token is computed again, for its logits. A spare page for each that runs averts its eviction.
            keys = sequence.keys(sequence.known - 1 if sequence.shares else 0)
            if (claimed := self.pages.claim(keys, -(-sequence.known // PAGE), len(self.running))) is None:
                self.cramped = True
                return False
            if not sequence.ticket or sequence.ticket.start():
                break
            self.pages.release(claimed[0])
            self.waiting.popleft()
        sequence.pages, sequence.computed, sequence.slot = claimed[0], claimed[1] * PAGE, self._slots.pop()
        sequence.borrowed |= claimed[1] > 0
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _publish(self, sequence: Sequence) -> None:
        self.pages.publish(sequence.pages, list(sequence.keys(min(sequence.computed, sequence.known))))
