"""A request's lifecycle in a server, where it also holds a place in the bounded queue and has a deadline."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from runtime.errors import InputError
from runtime.frontend.lifecycle import Lifecycle
from runtime.http.admission import Admission
from runtime.http.errors import ApiError
from runtime.media.pictures import Reserve

MAX_DECODE_SECONDS = 120
_LONG_DECODE_SECONDS = 0.5


class Ticket(Lifecycle):
    """From a request's headers to its end. Its client gets either its answer or a refusal, never both."""

    def __init__(
        self, admission: Admission, size: int, max_wait: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Raises the refusal, if there is no room. With an endless `max_wait` there always is."""
        super().__init__()
        self._id = admission.admit(os.getpid(), size, max_wait == math.inf)
        self._admission, self._max_wait, self._clock = admission, max_wait, clock
        self.size = size
        """The bytes that the queue counts for its body and its fetched media."""
        self.since = clock()
        """When its wait began: its arrival, put off by the time that its body and its media took to come."""
        self.prepared_at: float | None = None
        self.started_at: float | None = None
        self.pixel_share: Reserve | None = None
        self.token_share: Callable[[int], bool] | None = None
        self.enter_lane: Callable[[], None] | None = None
        self._compiled: threading.Event | None = None
        self._patience = max_wait
        self._long = self._set_aside = False
        self._paused_at: float | None = None
        self._decoding_at: float | None = None
        self._decode_seconds, self._excused = 0.0, False
        self._lock = threading.Lock()

    @property
    def waiting_since(self) -> float:
        """`since`, put off by a long decoding of its own media, which an idle server would take too."""
        return self.since + (self._decode_seconds if self._excused else 0)

    @property
    def deadline(self) -> float | None:
        if self._max_wait == math.inf or self.started_at is not None:
            return None
        return self.waiting_since + self._patience

    @property
    def seconds_left(self) -> float:
        now = next((at for at in (self._paused_at, self._decoding_at) if at is not None), self._clock())
        return self.waiting_since + self._patience - now

    def grow(self, size: int) -> None:
        """Counts a body of unstated length, or fetched media, as it arrives."""
        if size > self.size:
            self._admission.resize(self._id, size)
            self.size = size

    def lapse(self, size: int) -> None:
        """Its upload is slow, so it holds only the `size` bytes that have come, and no place until the rest has."""
        self._admission.lapse(self._id, size)
        self.size = size

    def received(self) -> None:
        """The whole body is here. After a lapse, this may raise a refusal."""
        self._admission.arrive(self._id)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a wait for another host, which says nothing of this server."""
        self._paused_at = start = self._clock()
        self._admission.pause(self._id)
        try:
            yield
        finally:
            self.since += self._clock() - start
            self._paused_at = None
            self._admission.arrive(self._id)

    def follower(self) -> "Ticket":
        """A place for one more prompt of this request. It has no deadline, and others must wait behind it."""
        ticket = Ticket(self._admission, 0, math.inf, self._clock)
        ticket.token_share = self.token_share
        ticket.received()
        return ticket

    def refusal(self, reason: str) -> ApiError:
        return self._admission.refusal(reason)

    def expire(self) -> bool:
        """Call at the deadline. True if it had not started, and now never counts as started."""
        with self._lock:
            self.aborted |= self.started_at is None
            return self.started_at is None

    def abort(self) -> None:
        """Also how a request that has been answered gives up its place."""
        super().abort()
        self._admission.leave(self._id)

    def reserve(self, pixels: int) -> None:
        super().reserve(pixels)
        if self._decoding_at is not None:
            self._decode_seconds += self._clock() - self._decoding_at
            if self._decode_seconds > min(_LONG_DECODE_SECONDS, self._max_wait / 2) and not self._excused:
                self._excused = True
                self._leave_forecast()
            self._decoding_at = None  # Last, since the event loop may read `seconds_left` at any moment.
        if pixels and self._decode_seconds > (most := max(MAX_DECODE_SECONDS, self._max_wait)):
            raise InputError(f"The request's media take more than {most:g} s to decode. Send less, or shrink them.")
        if self.pixel_share:
            self.pixel_share(pixels)
        if pixels:
            self._decoding_at = self._clock()

    def may_pass(self, small: bool) -> bool:
        """For the `PixelBudget`. Even a clip of small frames may not, as it would keep their lane for long."""
        if not small:
            self.on_long()
        return not self._long

    def on_long(self) -> None:
        if not self._long and self.prepared_at is None:  # What has reached the core cannot start again.
            self._long = True
            self._leave_forecast()
            if self.enter_lane:
                self.enter_lane()

    def on_slow_grammar(self, seconds: float) -> None:
        """An idle server would take that time too, so it puts the deadline off."""
        self._compiled, self._patience = threading.Event(), self._max_wait + seconds
        self.on_long()

    def await_grammar(self, future: "Future[Any]") -> None:
        """It keeps its turn in the long lane meanwhile, so that slow grammars cannot fill the queue."""
        if compiled := self._compiled:
            future.add_done_callback(lambda _: compiled.set())
            compiled.wait()

    def on_accepted(self) -> None:
        if self._compiled:
            self._compiled.set()

    def hold(self, size: int) -> None:
        if self.token_share and not self.token_share(size):
            raise self.refusal("memory")

    def on_prepared(self, size: int) -> None:
        if self.prepared_at is None:  # Many queries go to the core in several batches.
            self.prepared_at = self._clock()
            if self._set_aside:
                self._admission.arrive(self._id)
            self._admission.prepare(self._id, size)

    def on_started(self) -> None:
        with self._lock:
            if self.aborted or self.started_at is not None:
                return
            self.started_at = self._clock()
        self._admission.start(self._id)

    def on_expired(self) -> Exception:
        return self.refusal("deadline")

    def _leave_forecast(self) -> None:
        """Until it is prepared. Others pass it, so they must not be expected to wait as long."""
        self._set_aside = True
        self._admission.pause(self._id)
