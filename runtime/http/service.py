"""A request's way from its headers to its last byte. The event loop only moves bytes: workers parse and decode."""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.http.admission import Admission, Ticket
from runtime.http.body import BodyReader, answer_unread, stated_size
from runtime.http.delivery import Delivery
from runtime.http.failures import Refusal, error_response, shutting_down
from runtime.http.fetching import Fetcher, read_host
from runtime.http.key import check_key
from runtime.http.log import log_request
from runtime.http.metrics import Metrics
from runtime.http.relay import Pacer, Relay
from runtime.http.settings import Settings
from runtime.inputs.budget import PixelBudget
from runtime.inputs.messages import Fetch
from runtime.inputs.pictures import Reserve
from runtime.responder import Responder

Handler = Callable[[Responder, bytearray, Reserve, Fetch | None, Relay], Response | Delivery]

# Decoding releases the GIL, so workers follow the cores. In scoring, two more wait on the device. A request that
# generates gives its worker back as soon as it is submitted.
MAX_WORKERS = 16
# A worker that waits for another host takes no core, so there are so many more for that.
MAX_FETCHES = 64


class Service:
    """Lives on one event loop."""

    def __init__(self, responder: Responder, settings: Settings) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(MAX_WORKERS, cores + 2)
        self._responder = responder
        self._admission = Admission(settings, responder.slots, cramped=lambda: responder.cramped)
        self.metrics = Metrics(responder.loop, self._admission, workers)
        threads = workers + MAX_FETCHES if settings.allow_media_host else workers
        self._workers = ThreadPoolExecutor(threads, "stillframe-request")
        self._cores, self._fetches = threading.Semaphore(workers), threading.Semaphore(MAX_FETCHES)
        self._bodies, self._pixels = BodyReader(), PixelBudget()
        self._key = settings.api_key
        self._hosts = frozenset(map(read_host, settings.allow_media_host))
        self._relays: set[Relay] = set()
        self._draining = False

    def check_health(self) -> None:
        """Raises unless new work can be answered."""
        if not self._responder.healthy:
            raise _stopped()
        if self._draining:
            raise shutting_down()

    async def drain(self, give_up: Callable[[], bool]) -> bool:
        """Refuses new work, and waits for the rest until `give_up()`. False if any had to be cut short."""
        self._draining = True
        while self._relays and not give_up():  # noqa: ASYNC110 (a signal handler and a hung device can set no event)
            await asyncio.sleep(0.02)
        for relay in self._relays:
            relay.fail(shutting_down() if self._responder.healthy else _stopped())
        return not self._relays

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    async def serve(self, route: str, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one POST, and counts and logs it."""
        request, relay = Request(scope, receive), Relay(self._pacer)
        try:
            status = await self._answer(request, handler, relay, send)
        finally:
            relay.close()
            self._relays.discard(relay)
            self.metrics.in_progress = len(self._relays)
        seconds, ticket = time.monotonic() - relay.arrived_at, relay.ticket
        wait = ticket.started_at - ticket.since if ticket and ticket.started_at else None
        first_token = relay.first_token_at - relay.arrived_at if relay.first_token_at else None
        self.metrics.count(route, status, seconds, relay.usages)
        if ticket and ticket.prepared_at:
            self.metrics.seconds["queue"] += (ticket.started_at or time.monotonic()) - ticket.prepared_at
        if wait is not None:
            self.metrics.wait.observe(wait)
        if first_token is not None:
            self.metrics.first_token.observe(first_token)
        facts = {"refused": relay.refused, "wait": wait, "first_token": first_token, "seconds": seconds}
        log_request(scope, route, status, relay.usages, **facts)

    @functools.cached_property
    def _pacer(self) -> Pacer:
        return Pacer()  # Made late, since it belongs to the running event loop.

    async def _answer(self, request: Request, handler: Handler, relay: Relay, send: Send) -> int:
        try:
            answer = await self._prepare(request, handler, relay)
            if isinstance(answer, Delivery):
                if answer.stream:
                    return await answer.send_events(relay, send)
                answer = await answer.whole(relay)
        except Exception as error:
            answer = error_response(error)
            if isinstance(error, Refusal):
                relay.refused = error.reason
                self.metrics.refusals[error.reason] += 1
        read = relay.watching
        relay.close()  # Before a slow client can keep the place.
        await (answer(request.scope, request.receive, send) if read else answer_unread(request, answer, send))
        return answer.status_code

    async def _prepare(self, request: Request, handler: Handler, relay: Relay) -> Response | Delivery:
        """The body, the worker and the room for pixels are all given back when the work ends."""
        check_key(request, self._key)
        self.check_health()
        relay.ticket = ticket = self._admission.admit(stated_size(request), relay.fail)
        self._relays.add(relay)
        self.metrics.in_progress = len(self._relays)
        with contextlib.ExitStack() as turn:
            body = await self._bodies.read(request, ticket, turn)
            relay.watch(request.receive)
            work = self._workers.submit(self._work, handler, body, relay, ticket)
            end_turn = turn.pop_all().close
        try:
            answer, seconds = await relay.outcome(work, end_turn)
        finally:
            if work.cancel():
                body.clear()  # The pool keeps even cancelled work until a worker is free.
        self.metrics.seconds["prepare"] += seconds
        return answer

    def _work(
        self, handler: Handler, body: bytearray, relay: Relay, ticket: Ticket
    ) -> tuple[Response | Delivery, float]:
        """Also gives the time that it took, less any wait for the device or for another host."""

        def reserve(pixels: int) -> None:
            if pixels:
                relay.check()  # So that a request which has ended decodes no more.
            share(pixels)

        def hold(fetched: int) -> None:
            relay.check()
            ticket.grow(len(body) + fetched)

        def fetch(url: str) -> bytes:
            if not self._fetches.acquire(blocking=False):
                raise ticket.refusal("fetches")
            self._cores.release()
            try:
                with ticket.paused():
                    return fetcher(url)
            finally:
                self._fetches.release()
                self._cores.acquire()

        with self._cores, self._pixels.share() as share:
            start, since, fetcher = time.monotonic(), ticket.since, Fetcher(self._hosts, hold)
            try:
                relay.check()
                answer = handler(self._responder, body, reserve, fetch if self._hosts else None, relay)
            except Exception as error:  # Its traceback holds the picture, so it must not outlive the share.
                answer = error_response(error)
                if isinstance(error, Refusal):
                    relay.fail(error.with_traceback(None))
        return answer, (ticket.prepared_at or time.monotonic()) - start - (ticket.since - since)


def _stopped() -> HTTPException:
    return HTTPException(503, "The engine has stopped. See the server's log for the cause, and restart it.")
