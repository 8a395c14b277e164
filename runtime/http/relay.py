"""Carries a request's tokens from the engine's thread to the event loop, and its client's departure back."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from runtime.answers.results import Delta, Reply, Usage
from runtime.generation.pending import Pending

# A write costs far more than an event in it, and holds the GIL against an engine whose step can be under 1 ms.
PACE_SECONDS = 0.005


class Pacer:
    """Wakes all streams that have news with one call from the engine's thread, at most once every `PACE_SECONDS`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._awake = False

    def set_now(self, event: asyncio.Event) -> None:
        """Sets `event` from any thread."""
        self._call(event.set)

    def set_soon(self, event: asyncio.Event) -> None:
        """Sets `event` from any thread, together with the others that are due."""
        self._due.append(event)
        if not self._awake:
            self._awake = True
            self._call(self._tick)

    def _call(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # A forced exit closes the event loop while the engine still runs.
            self._loop.call_soon_threadsafe(function)

    def _tick(self) -> None:
        self._awake = False  # Before the look, so that an event added meanwhile is seen here or calls for itself.
        if self._due:
            self._awake = True
            while self._due:
                self._due.popleft().set()
            self._loop.call_later(PACE_SECONDS, self._tick)


class Relay:
    """The replies of one request. A worker thread submits them, and then the event loop takes what they produce."""

    def __init__(self, pacer: Pacer) -> None:
        self.usages: list[Usage] = []
        """What each reply has cost so far."""
        self._pacer = pacer
        self._news = asyncio.Event()
        self._pendings: list[Pending] = []
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._ended: list[Future[Reply]] = []
        self._watcher: asyncio.Task[None] | None = None
        self._closed = False

    def watch(self, receive: Receive) -> None:
        """Closes when the client leaves. Call once the body has been read."""

        async def wait() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.close()

        self._watcher = asyncio.create_task(wait())

    def check(self) -> None:
        """Raises if nobody waits for the answer any more."""
        if self._closed:
            raise ClientDisconnect

    def submit(self, start: Callable[[Callable[[Delta], None]], Pending], stream: bool) -> None:
        """Adds a reply, which `start` begins when it is given a listener."""
        self.check()
        index = len(self.usages)
        self.usages.append(Usage(0, 0, 0))

        def listen(delta: Delta) -> None:
            self.usages[index] = delta.usage
            if stream:
                self._deltas.append((index, delta))
                (self._pacer.set_now if delta.usage.completion_tokens == 1 else self._pacer.set_soon)(self._news)

        pending = start(listen)
        self._pendings.append(pending)
        pending.reply.add_done_callback(self._end)
        if self._closed:  # The client left while this was prepared.
            pending.cancel()

    async def take(self) -> tuple[list[tuple[int, Delta]], list[Reply] | None]:
        """Waits for new deltas, each with its reply's index, or for the end, which also gives the replies.

        A failure is raised once the deltas ahead of it have been taken.
        """
        while True:
            await self._news.wait()
            self._news.clear()
            self.check()
            ended = self._ended.copy()  # First, since all of a reply's deltas come before its end.
            deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
            if failure := next(filter(None, map(Future.exception, ended)), None):
                if not deltas:
                    raise failure
                self._news.set()
            elif len(ended) == len(self._pendings):
                return deltas, [pending.reply.result() for pending in self._pendings]
            if deltas:
                return deltas, None

    def close(self) -> None:
        """Cancels whatever still runs."""
        self._closed = True
        self._news.set()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        while self._pendings:
            self._pendings.pop().cancel()
        self._ended.clear()  # Each future refers back to this relay, and a cycle would wait for the collector.

    def _end(self, reply: "Future[Reply]") -> None:
        if not self._closed:
            self._ended.append(reply)
            self._pacer.set_now(self._news)
