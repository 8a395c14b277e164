"""The engine loop: the one thread that touches the device."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol

from runtime.errors import InputError, StillframeError


class Request(Protocol):
    @property
    def future(self) -> "Future[Any]": ...


class Ticket(Protocol):
    """A request's place in a bounded queue. Whoever issued it answers the request if it may not start."""

    def prepared(self, future: "Future[Any]", size: int) -> None:
        """Hears of work that holds `size` bytes and is about to be submitted. It may raise, or later cancel it."""

    def start(self) -> bool:
        """Asked on the loop's thread, when the work's turn has come. If False, the work is dropped."""


class Step(Protocol):
    """Work that the device has been given."""

    def ready(self) -> bool: ...

    def land(self) -> None:
        """Waits for it, and answers the requests that it completes."""


class Workload(Protocol):
    seconds: dict[str, float]
    """The device's time so far, by kind of program."""
    steps: int
    rows: int
    tokens: int
    padding: int
    """The steps so far, and their sequences, real tokens and tokens of padding."""

    def add(self, request: Any) -> None:
        """Queues a request, or raises `InputError`."""

    def launch(self) -> Step | None:
        """Gives the device its next step, if there is one before the last has landed."""

    def close(self) -> None: ...


class Loop:
    """Launches the next step before it waits for the last, so that the device never idles."""

    workload: Workload

    def __init__(self, load: Callable[[], Workload]) -> None:
        self.failure: str | None = None
        """Why the device stopped, if it was not closed."""
        self.cpu_seconds = 0.0
        """Its thread's, since the load."""
        self.busy_since: float | None = None
        """When the step under way began, by `time.monotonic`."""
        self._queue: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # The garbage collector may close the loop while its thread holds this.
        self._refusal: str | None = None
        self._unanswered: set[Future[Any]] = set()
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), name="stillframe-loop", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:  # Such as Ctrl-C in a notebook, after which the thread would keep the weights.
            self.close()
            raise

    @property
    def running(self) -> bool:
        return self._refusal is None

    def submit(self, request: Request) -> None:
        with self._lock:
            if self._refusal:
                raise StillframeError(self._refusal)
            self._unanswered.add(request.future)
            request.future.add_done_callback(self._unanswered.discard)
            self._queue.put(request)

    def close(self, cancel: bool = False) -> None:
        """Finishes the requests submitted so far, or cancels them, and frees the device."""
        self._refuse("This engine is closed. Load the package again.")
        for future in self._unanswered.copy() if cancel else ():
            future.cancel()
        if threading.current_thread() is not self._thread:  # The garbage collector may call this from any.
            self._thread.join()

    def _refuse(self, reason: str) -> None:
        with self._lock:
            if not self._refusal:
                self._refusal = reason
                self._queue.put(None)

    def _run(self, load: Callable[[], Workload], loaded: "Future[None]") -> None:
        try:
            self.workload = load()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._serve()
            self.workload.close()
        except Exception as error:  # The device's state is unknown now, so no later answer could be trusted.
            failure = StillframeError(f"The device failed: {error}. Load the package again, in a new process.")
            failure.__cause__ = error
            self.failure = str(failure)
            self._refuse(str(failure))
            for future in self._unanswered.copy():
                settle(future, failure)

    def _serve(self) -> None:
        flying: deque[Step] = deque()
        idle = closing = False
        loading = time.thread_time()
        while not (idle and closing):
            closing = self._receive(wait=idle) or closing
            self.busy_since = time.monotonic()
            if step := self.workload.launch():
                flying.append(step)
            idle = not flying
            if flying and (not step or len(flying) > 1):
                flying.popleft().land()
            if flying and flying[0].ready():
                flying.popleft().land()
            self.busy_since, self.cpu_seconds = None, time.thread_time() - loading

    def _receive(self, wait: bool) -> bool:
        """Passes on the requests that have come. True if the last has."""
        while wait or not self._queue.empty():
            wait = False
            if (request := self._queue.get()) is None:
                return True
            try:
                self.workload.add(request)
            except InputError as error:
                settle(request.future, error)
        return False


def settle(future: "Future[Any]", outcome: Any) -> None:
    """Gives a future its result or its error, unless it was cancelled."""
    with suppress(InvalidStateError):
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
