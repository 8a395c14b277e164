"""Answers requests from an engine. The event loop only moves bytes: a pool of threads parses, decodes and tokenizes."""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from starlette.responses import Response

from runtime.frontend.frontend import Frontend
from runtime.frontend.lifecycle import REPLY_TOKEN_BYTES
from runtime.frontend.messages import Fetch
from runtime.http.admission import ALLOWANCE, Admission
from runtime.http.body import check_values
from runtime.http.capacity import Capacity, TokenBudget
from runtime.http.embeddings import Vectors
from runtime.http.errors import ApiError, explain
from runtime.http.fetching import Fetcher, read_host
from runtime.http.lane import LaneFullError, LongLane
from runtime.http.log import log_request
from runtime.http.metrics import Metrics, Record
from runtime.http.replies import Delivery, Pacer, Relay
from runtime.http.service import Exchange, Service
from runtime.http.settings import Settings
from runtime.media.pictures import PixelBudget
from runtime.platform import memory

Handler = Callable[[Frontend, bytearray, Fetch | None, Relay], Response | Delivery | Vectors]
"""Prepares and submits one request, on a worker thread."""

# Decoding releases the GIL, so workers follow the cores. In scoring, two more wait on the device. A request that
# generates gives its worker back as soon as it is submitted.
MAX_WORKERS = 16
# A worker that waits for another host takes no core, so there are so many more for that.
MAX_FETCHES = 64
# glibc keeps what a burst of so many requests has freed, until it is told to return it.
BURST = 8
TRIM_SECONDS = 1


def count_workers(frontends: int) -> int:
    """Of each front end."""
    return min(MAX_WORKERS, len(os.sched_getaffinity(0)) // max(frontends, 1) + 2)


class EngineService(Service):
    def __init__(self, frontend: Frontend, settings: Settings, admission: Admission, metrics: Metrics) -> None:
        frontends, workers = metrics.layout()
        capacity = Capacity.measure(frontends)
        super().__init__(admission, settings, capacity)
        self.frontend, self.metrics = frontend, metrics
        threads = workers + MAX_FETCHES if settings.allow_media_host else workers
        self._workers = ThreadPoolExecutor(threads, "stillframe-request")
        self._cores, self._fetches = threading.Semaphore(workers), threading.Semaphore(MAX_FETCHES)
        self._lane = LongLane(workers, ALLOWANCE * settings.max_wait)
        self._pixels = PixelBudget(capacity.pixels)
        self._tokens = TokenBudget(capacity.tokens, REPLY_TOKEN_BYTES * frontend.prompter.limit.max_model_len)
        self._values_room = capacity.values // workers
        self._hosts = frozenset(map(read_host, settings.allow_media_host))
        self._recorded_cpu = 0.0
        self._peak = 0
        self._trimming: asyncio.TimerHandle | None = None

    @classmethod
    def alone(cls, frontend: Frontend, settings: Settings) -> "EngineService":
        """The only front end of its server, so the queue and the metrics are its own."""
        core = frontend.core
        admission = Admission(settings, frontend.manifest.slots, lambda: core.stats.out_of_pages)
        metrics = Metrics(frontend.manifest, core, admission, 0, count_workers(0))
        return cls(frontend, settings, admission, metrics)

    async def answer(self, handler: Handler, exchange: Exchange) -> None:
        await self.receive(exchange)
        relay = Relay(exchange, self._pacer)
        answer = await self._prepare(handler, exchange, relay)
        await (exchange.respond(answer) if isinstance(answer, Response) else answer.send(relay))

    def unhealthy(self) -> ApiError | None:
        if self.frontend.core.healthy:
            return None
        return ApiError(503, "The engine has stopped. See the server's log for the cause, and restart it.")

    def accept(self, exchange: Exchange) -> None:
        super().accept(exchange)
        self._peak = max(self._peak, len(self.in_progress))
        self.metrics.accept(os.getpid())

    def record(self, route: str, exchange: Exchange) -> None:
        now, cpu, usages = time.monotonic(), time.thread_time(), exchange.usages
        record = Record(route, exchange.status, now - exchange.arrived_at, usages, cpu - self._recorded_cpu)
        self._recorded_cpu = cpu
        record.refused, record.prepare = exchange.failure.reason if exchange.failure else None, exchange.prepare_seconds
        record.first_token = exchange.first_token_at and exchange.first_token_at - exchange.arrived_at
        if exchange.admitted:
            ticket, record.owner = exchange.ticket, os.getpid()
            record.wait = ticket.started_at and ticket.started_at - ticket.waiting_since
            record.queue = (ticket.started_at or now) - ticket.prepared_at if ticket.prepared_at else 0.0
        self.metrics.record(record)
        facts = {name: getattr(record, name) for name in ("refused", "wait", "first_token", "seconds")}
        log_request(exchange.request.scope, route, exchange.status, usages, **facts)
        if self._burst_has_passed and not self._trimming:
            self._trimming = asyncio.get_running_loop().call_later(TRIM_SECONDS, self._trim)

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    @functools.cached_property
    def _pacer(self) -> Pacer:
        return Pacer()  # Made late, since it belongs to the running event loop.

    @property
    def _burst_has_passed(self) -> bool:
        return self._peak >= BURST * max(len(self.in_progress), 1)

    def _trim(self) -> None:
        self._trimming = None
        if self._burst_has_passed:  # Or the next has come, and reuses the pages.
            self._peak = len(self.in_progress)
            asyncio.get_running_loop().run_in_executor(None, memory.trim)

    async def _prepare(self, handler: Handler, exchange: Exchange, relay: Relay) -> Response | Delivery | Vectors:
        """The body, its turns, the worker and the room for pixels are all given back when the work ends."""
        body, turns, ticket = exchange.take_body(), exchange.upload.pop_all(), exchange.ticket
        ticket.enter_lane = functools.partial(self._lane.enter, ticket, turns)
        self._tokens.open(key := object())
        exchange.cleanup.callback(self._tokens.close, key)
        ticket.token_share = functools.partial(self._tokens.add, key)
        attempt = functools.partial(self._work, handler, body, [], relay)
        work = self._workers.submit(attempt)
        try:
            while isinstance(answer := await asyncio.wrap_future(work), Future):
                exchange.usages.clear()
                self._tokens.open(key)
                await asyncio.wrap_future(answer)
                work = self._workers.submit(attempt)
        finally:
            if work.cancel():
                body.clear()  # The pool keeps even cancelled work until a worker is free.
            work.add_done_callback(lambda _: self._pacer.call(turns.close))
        if isinstance(answer, ApiError):
            raise explain(answer)  # A copy, as this one would keep the body in a cycle with its own traceback.
        return answer

    def _work(
        self, handler: Handler, body: bytearray, fetched: list[bytes], relay: Relay
    ) -> Response | Delivery | Vectors | ApiError | Future[None]:
        """Gives a turn to wait for, if the long lane is full. `fetched` keeps the media for the second attempt."""
        ticket, earlier = relay.exchange.ticket, deque(fetched)

        def hold(size: int) -> None:
            ticket.check()
            ticket.grow(len(body) + size)

        def fetch(url: str) -> bytes:
            if earlier:
                return earlier.popleft()
            if not self._fetches.acquire(blocking=False):
                raise ticket.refusal("fetches")
            with contextlib.ExitStack() as stack:
                self._cores.release()
                stack.callback(self._cores.acquire)
                stack.callback(self._fetches.release)
                with ticket.paused():
                    fetched.append(fetcher(url))
                    return fetched[-1]

        with self._cores, self._pixels.share(ticket.check, ticket.may_pass) as ticket.pixel_share:
            start, since, fetcher = time.monotonic(), ticket.since, Fetcher(self._hosts, hold)
            try:
                ticket.check()
                check_values(body, self._values_room)
                return handler(self.frontend, body, fetch if self._hosts else None, relay)
            except LaneFullError as full:
                return full.turn
            except Exception as error:  # Its traceback holds the picture, so it must not outlive the share.
                return explain(error)
            finally:  # Less any wait for the device or for another host.
                end = ticket.prepared_at or time.monotonic()
                relay.exchange.prepare_seconds += end - start - (ticket.since - since)
