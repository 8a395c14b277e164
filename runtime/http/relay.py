"""Carries a request's tokens from the engine's thread to the event loop, and its client's departure back."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from runtime.answers.results import Delta, Reply, Usage
from runtime.http.admission import Ticket

_T = TypeVar("_T")

# A write costs far more than an event in it, and holds the GIL against an engine whose step can be under 1 ms.
PACE_SECONDS = 0.005
# With many streams the pause grows to so many times what their writes took, which leaves the engine most of the GIL.
_PAUSE_RATIO, _LONGEST_PAUSE = 3, 0.1


class Pacer:
    """Wakes all streams that have news with one call from the engine's thread, at most once every `PACE_SECONDS`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._awake = False

    def set_now(self, event: asyncio.Event) -> None:
        """Sets `event` from any thread."""
        self.call(event.set)

    def set_soon(self, event: asyncio.Event) -> None:
        """Sets `event` from any thread, together with the others that are due."""
        self._due.append(event)
        if not self._awake:
            self._awake = True
            self.call(self._tick)

    def call(self, function: Callable[[], None]) -> None:
        """Calls `function` on the event loop, from any thread."""
        with contextlib.suppress(RuntimeError):  # A forced exit closes the event loop while the engine still runs.
            self._loop.call_soon_threadsafe(function)

    def _tick(self) -> None:
        self._awake = False  # Before the look, so that an event added meanwhile is seen here or calls for itself.
        if self._due:
            self._awake = True
            start = time.monotonic()
            for event in {self._due.popleft() for _ in range(len(self._due))}:
                event.set()
            self._loop.call_soon(self._pause, start)  # It runs after the streams that have just been woken.

    def _pause(self, start: float) -> None:
        pause = _PAUSE_RATIO * (time.monotonic() - start)
        self._loop.call_later(min(max(pause, PACE_SECONDS), _LONGEST_PAUSE), self._tick)


class Relay:
    """The replies of one request. A worker thread submits them, and then the event loop takes what they produce."""

    def __init__(self, pacer: Pacer) -> None:
        self.usages: list[Usage] = []
        """What each reply has cost so far."""
        self.ticket: Ticket | None = None
        self.arrived_at = time.monotonic()
        self.first_token_at: float | None = None
        self.refused: str | None = None
        """The reason, if it was."""
        self._pacer = pacer
        self._failure: Exception | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._news = asyncio.Event()
        self._pendings: list[Future[Reply]] = []
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._ended: list[Future[Reply]] = []
        self._watcher: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def watching(self) -> bool:
        return self._deadline is not None

    def watch(self, receive: Receive) -> None:
        """Closes when the client leaves, and fails at the ticket's deadline. Call once the body has been read."""

        async def wait() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.close()

        assert self.ticket
        self.ticket.received()
        self._time(self.ticket)
        self._watcher = asyncio.create_task(wait())

    def fail(self, error: Exception) -> None:
        """Makes `error` the answer, from any thread."""
        self._failure = error
        self._pacer.set_now(self._news)

    async def outcome(self, work: "Future[_T]", then: Callable[[], None]) -> _T:
        """Waits for a worker, unless the request ends first. Either way, `then` is called when the work has ended."""

        def ended() -> None:
            then()
            self._news.set()

        work.add_done_callback(lambda _: self._pacer.call(ended))
        while True:
            done = work.done()  # First, since a worker that is turned away fails the request before it ends.
            self._interrupt()
            if done:
                self._news.set()  # Tokens may have come meanwhile.
                return work.result()
            await self._news.wait()
            self._news.clear()

    def check(self) -> None:
        """Raises if nobody waits for the answer any more."""
        if self._closed:
            raise ClientDisconnect

    def submit(self, start: Callable[[Callable[[Delta], None], Ticket | None], Future[Reply]], stream: bool) -> None:
        """Adds a reply, which `start` begins when it is given a listener and the ticket."""
        self.check()
        index = len(self.usages)
        self.usages.append(Usage(0, 0, 0))

        def listen(delta: Delta) -> None:
            self.usages[index] = delta.usage
            if first := self.first_token_at is None:
                self.first_token_at = time.monotonic()
            if stream:
                self._deltas.append((index, delta))
                (self._pacer.set_now if first else self._pacer.set_soon)(self._news)

        if index and self.ticket:
            pending = _behind(self.ticket.follower(), functools.partial(start, listen))
        else:
            pending = start(listen, self.ticket)
        self._pendings.append(pending)
        pending.add_done_callback(self._end)
        if self._closed:  # The client left while this was prepared.
            pending.cancel()

    async def take(self) -> tuple[list[tuple[int, Delta]], list[Reply] | None]:
        """Waits for new deltas, each with its reply's index, or for the end, which also gives the replies.

        A failure is raised once the deltas ahead of it have been taken.
        """
        while True:
            await self._news.wait()
            self._news.clear()
            self._interrupt()
            ended = self._ended.copy()  # First, since all of a reply's deltas come before its end.
            deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
            if ended and (failure := next(filter(None, map(Future.exception, ended)), None)):
                if not deltas:
                    raise failure
                self._news.set()
            elif len(ended) == len(self._pendings):
                return deltas, [pending.result() for pending in self._pendings]
            if deltas:
                return deltas, None

    def close(self) -> None:
        """Cancels whatever still runs."""
        self._closed = True
        self._news.set()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        if self._deadline:
            self._deadline.cancel()
        if self.ticket:
            self.ticket.close()
        self._failure = None
        while self._pendings:
            self._pendings.pop().cancel()
        self._ended.clear()  # Each future refers back to this relay, and a cycle would wait for the collector.

    def _time(self, ticket: Ticket) -> None:
        def look() -> None:
            if ticket.seconds_left > 0:  # A fetch has put its deadline off.
                self._time(ticket)
            else:
                ticket.expire()

        self._deadline = asyncio.get_running_loop().call_later(max(ticket.seconds_left, PACE_SECONDS), look)

    def _interrupt(self) -> None:
        self.check()
        if self._failure:
            raise self._failure

    def _end(self, reply: "Future[Reply]") -> None:
        if not self._closed:
            self._ended.append(reply)
            self._pacer.set_now(self._news)


def _behind(ticket: Ticket, start: Callable[[Ticket], Future[Reply]]) -> Future[Reply]:
    """Starts a reply whose ticket ends with it."""
    try:
        pending = start(ticket)
    except BaseException:
        ticket.close()
        raise
    pending.add_done_callback(lambda _: ticket.close())
    return pending
