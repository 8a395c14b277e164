"""The one lifecycle of a request, whoever made it: preparing, waiting in the core, running, and ended.

Its caller's thread prepares it. From then on one thread follows the core's outputs for all requests.
"""

import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from runtime.core.protocol import Abort, CoreClient, Event, Output, Request, Stats
from runtime.errors import InputError, StillframeError
from runtime.package.manifest import Manifest

_T = TypeVar("_T")

# A GPU takes seconds at most for a step, and a lost one may never answer. A CPU can be slower, and is not timed.
MAX_STEP_SECONDS = 120
# A list of more inputs counts as long, since its thread waits while the device works through it.
LONG_TEXTS, LONG_PICTURES = 256, 8
# What a request holds for a token of a reply, or one of its alternatives, with the JSON that describes it.
REPLY_TOKEN_BYTES = 700


class AbortedError(StillframeError):
    """Ends the preparation of a request that nobody waits for any more."""


class Lifecycle:
    """Any thread may abort it, in any phase. A server subclasses it, to bound its queue."""

    def __init__(self) -> None:
        self.aborted = False
        self._futures: set[Future[Any]] = set()

    @property
    def deadline(self) -> float | None:
        """When it must have started, by `time.monotonic`."""
        return None

    def abort(self) -> None:
        """Preparation stops at its next `check`, and the core frees the slot and pages at its next step."""
        self.aborted = True
        for future in self._futures.copy():
            future.cancel()

    def check(self) -> None:
        """Preparation calls this before each picture, frame and question."""
        if self.aborted:
            raise AbortedError("The request was aborted.")

    def reserve(self, pixels: int) -> None:
        """Preparation is about to hold so many decoded pixels, in place of any that it held."""
        if pixels:
            self.check()

    def expect_list(self, texts: int, pictures: int) -> None:
        """Preparation is about to start on so many separate inputs."""
        if texts > LONG_TEXTS or pictures > LONG_PICTURES:
            self.on_long()

    def on_long(self) -> None:
        """Its preparation will take long, as a clip's does. This may raise to put it off."""

    def on_slow_grammar(self, seconds: float) -> None:
        """Compiling its schema may take this long. This may raise to put it off."""

    def await_grammar(self, future: "Future[Any]") -> None:
        """Its thread has sent the core a slow grammar, and may wait here until that has compiled or `future` ends."""

    def hold(self, size: int) -> None:
        """Its prompts, queries or replies keep so many more bytes, until it ends. This may raise to refuse it."""

    def on_prepared(self, size: int) -> None:
        """It is about to go to the core, with so many bytes of tiles. This may raise to refuse it."""

    def on_accepted(self) -> None:
        """The core has compiled its schema."""

    def on_started(self) -> None:
        """The core has given it to the device."""

    def on_expired(self) -> Exception:
        """Its error, if its deadline passed first."""
        return StillframeError("The request did not start by its deadline.")

    def follow(self, future: "Future[Any]") -> None:
        """Adds one of its jobs in the core. A list of inputs has several there at once."""
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self.aborted:  # While it was being sent.
            self.abort()


@dataclass
class _Tracked:
    lifecycle: Lifecycle
    read: Callable[[Output], Any]
    future: "Future[Any]"
    in_core: bool = True


class Tracker:
    """The requests that the core holds for this front end, and the core's latest stats. Thread-safe."""

    def __init__(self, client: CoreClient, manifest: Manifest) -> None:
        self.client, self.stats = client, Stats()
        self._patience = math.inf if "cpu" in manifest.devices else MAX_STEP_SECONDS
        self._heard_at = time.monotonic()
        self._failure: str | None = None
        self._refusal: str | None = None
        self._tracked: dict[int, _Tracked] = {}
        self._lock = threading.RLock()  # The garbage collector may close this while its thread holds the lock.
        client.listen(self.dispatch)

    @property
    def failure(self) -> str | None:
        """What became of the core, if only a new process could answer now."""
        if not self._failure and self.stats.busy and time.monotonic() - self._heard_at > self._patience:
            self._failure = f"The device has not answered for {MAX_STEP_SECONDS} s. Start a new process."
        return self._failure

    @property
    def healthy(self) -> bool:
        """Whether a request can be answered now."""
        return not (self._refusal or self.failure)

    def submit(self, request: Request, lifecycle: Lifecycle, read: Callable[[Output], _T | None]) -> "Future[_T]":
        """`read` takes each result, and ends the request with anything but None. Cancelling the future aborts it."""
        lifecycle.check()
        lifecycle.on_prepared(sum(tile.pixels.nbytes for tile in request.job.tiles))
        future: Future[_T] = Future()
        with self._lock:
            if self._refusal:
                raise StillframeError(self._refusal)
            self._tracked[request.id] = _Tracked(lifecycle, read, future)
            future.add_done_callback(functools.partial(self._forget, request.id))
            try:
                self.client.send(request)
            except BaseException:
                future.cancel()
                raise
        lifecycle.follow(future)
        return future

    def dispatch(self, messages: list[Output | Stats]) -> None:
        self._heard_at = time.monotonic()
        for message in messages:
            if isinstance(message, Stats):
                self.stats = message
            elif tracked := self._tracked.get(message.id):
                tracked.in_core = not message.finished
                try:
                    outcome = _outcome(tracked, message)
                except Exception as error:  # It is this request's alone.
                    outcome = error
                if outcome is not None:
                    _settle(tracked.future, outcome)
        if self.stats.failure:
            with self._lock:
                self._failure = self._refusal = self.stats.failure
            for tracked in list(self._tracked.values()):
                _settle(tracked.future, StillframeError(self._failure))

    def close(self, abort: bool = False) -> None:
        """Finishes the requests submitted so far, or aborts them, and frees the device."""
        with self._lock:
            self._refusal = self._refusal or "This engine is closed. Load the package again."
        for tracked in list(self._tracked.values()) if abort else ():
            tracked.future.cancel()
        self.client.close()

    def _forget(self, request_id: int, _: "Future[Any]") -> None:
        if self._tracked.pop(request_id).in_core:  # It was cancelled, met a stop string or failed here.
            self.client.send(Abort(request_id))


def _outcome(tracked: _Tracked, output: Output) -> Any:
    match output.event:
        case Event.RESULT:
            return tracked.read(output)
        case Event.COMPILED:
            tracked.lifecycle.on_accepted()
        case Event.STARTED:
            tracked.lifecycle.on_started()
        case Event.EXPIRED:
            return tracked.lifecycle.on_expired()
        case Event.REFUSED:
            return InputError(output.error, output.param)
        case Event.FAILED:
            return StillframeError(output.error)
    return None


def _settle(future: "Future[Any]", outcome: Any) -> None:
    """Gives a future its result or its error, unless it was cancelled."""
    with suppress(InvalidStateError):
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
