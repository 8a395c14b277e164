"""Hands each request to a replica. Ray's own proxy bounds no body, and reports a lost replica in plain text."""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from runtime.cluster.metrics import merged
from runtime.http.admission import Admission
from runtime.http.body import BodyReader, answer_unread, stated_size
from runtime.http.failures import Refusal, error_response, shutting_down, unavailable
from runtime.http.key import check_key
from runtime.http.log import log_request
from runtime.http.settings import Settings

# Ray takes far longer over a message than a socket does. With more streams, each sends its tokens in larger batches.
_MESSAGES_A_SECOND = 1000
_MAX_PAUSE_SECONDS = 0.25
_PROBE_SECONDS = 10
_SCRAPE = ("GET", "/metrics")
_FORWARDED = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers", "client")

_Batches = AsyncIterator[list[Message]]


class Gateway:
    """An ASGI application. A request is in its queue from its headers until a replica takes it."""

    def __init__(self, replicas: DeploymentHandle, count: int, settings: Settings) -> None:
        self._replicas, self._streaming = replicas, replicas.options(stream=True)
        self._admission = Admission(dataclasses.replace(settings, max_queue=settings.max_queue * count), count)
        self._bodies = BodyReader()
        self._key = settings.api_key
        self._failures: Counter[str] = Counter()
        self._accepted: set[asyncio.Future[None]] = set()
        self._draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # uvicorn takes this to mean that there is nothing to start or stop.
            return
        exchange = _Exchange(Request(scope, receive), send)
        work = asyncio.create_task(self._answer(exchange))
        work.add_done_callback(lambda _: work.cancelled() or work.exception())  # Ray raises its own when cancelled.
        self._accepted.add(exchange.stop)
        try:
            await asyncio.wait([work, exchange.stop], return_when=asyncio.FIRST_COMPLETED)
            (work if work.done() else exchange.stop).result()
        except ClientDisconnect:
            pass
        except Exception as error:
            work.cancel()
            failure = _explained(error)
            response = error_response(failure)
            reason = failure.reason if isinstance(failure, Refusal) else "other"
            self._failures[reason] += 1
            log_request(scope, "-", response.status_code, refused=reason)
            await exchange.fail(response)
        finally:
            work.cancel()
            exchange.close()
            self._accepted.discard(exchange.stop)

    async def drain(self, give_up: Callable[[], bool]) -> bool:
        self._draining = True
        while self._accepted and not give_up():  # noqa: ASYNC110 (a signal handler can set no event)
            await asyncio.sleep(0.02)
        for stop in self._accepted:
            _end(stop, shutting_down())
        return not self._accepted

    async def _answer(self, exchange: "_Exchange") -> None:
        request = exchange.request
        scrape = (request.method, request.scope["path"].removeprefix(request.scope.get("root_path", ""))) == _SCRAPE
        if scrape or request.method == "POST":
            check_key(request, self._key)  # The replicas do too, but a stranger's body must take no place here.
        if scrape:
            await merged(await self._reports(), self._failures)(request.scope, request.receive, exchange.send)
            return
        if self._draining:
            raise shutting_down()
        with contextlib.ExitStack() as call:
            if request.method == "POST":
                batches = await self._queue(exchange, call)
            else:  # It costs a replica nothing, and a full queue must not fail /health.
                try:
                    batches = await asyncio.wait_for(self._hand_over(request.scope, b"", call), _PROBE_SECONDS)
                except (asyncio.TimeoutError, BackPressureError):
                    raise _no_replica() from None
            async for batch in batches:
                for message in batch:
                    await exchange.send(message)

    async def _queue(self, exchange: "_Exchange", call: contextlib.ExitStack) -> _Batches:
        request = exchange.request
        with contextlib.ExitStack() as place:
            ticket = self._admission.admit(stated_size(request), lambda refusal: _end(exchange.stop, refusal))
            place.callback(ticket.close)
            body = bytes(await self._bodies.read(request, ticket, place))
            exchange.watch()
            try:
                return await asyncio.wait_for(self._hand_over(request.scope, body, call), ticket.seconds_left)
            except asyncio.TimeoutError:
                raise ticket.refusal("deadline") from None
            except BackPressureError:
                raise ticket.refusal("queue_requests") from None

    async def _hand_over(self, scope: Scope, body: bytes, call: contextlib.ExitStack) -> _Batches:
        """Tries until a replica takes the request. Closing `call` cancels it there.

        One that was taken is never sent again: if it is what ended its replica, it would end them all.
        """
        forwarded = {key: scope[key] for key in _FORWARDED if key in scope}
        pause = min(len(self._accepted) / _MESSAGES_A_SECOND, _MAX_PAUSE_SECONDS)
        while True:
            batches: _Batches = self._streaming.answer.remote(forwarded, body, pause)
            call.callback(_cancel, batches)
            with contextlib.suppress(StopAsyncIteration, ActorDiedError, ActorUnavailableError):
                await anext(batches)
                return batches

    async def _reports(self) -> list[tuple[str, bytes]]:
        try:
            reports = await self._replicas.broadcast("metrics").results_async(
                timeout_s=_PROBE_SECONDS, return_exceptions=True
            )
        except (TimeoutError, RayServeException):
            return []
        return [report for report in reports if not isinstance(report, BaseException)]


class _Exchange:
    """One client's connection, and how far its request and its response have come."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Fails with the reason to give the request up."""
        self._send = send
        self._watcher: asyncio.Task[None] | None = None
        self._started = self._ended = False

    def watch(self) -> None:
        """Stops when the client leaves. Call once the body has been read."""

        async def wait() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            if not self._ended:  # A server also says so when the response is complete.
                _end(self.stop, ClientDisconnect())

        self._watcher = asyncio.create_task(wait())

    async def send(self, message: Message) -> None:
        self._started = True
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def fail(self, response: Response) -> None:
        """Only a stream is ever left unfinished, and it ends with the error as its last event."""
        if self._started:
            if not self._ended:
                await self.send({"type": "http.response.body", "body": b"data: %s\n\n" % response.body})
        elif self._watcher:
            await response(self.request.scope, self.request.receive, self.send)
        else:
            await answer_unread(self.request, response, self.send)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if not self.stop.cancel():
            self.stop.exception()  # Or asyncio logs one that came with the reply's end.


def _cancel(call: DeploymentResponseGenerator[Any]) -> None:
    with contextlib.suppress(RayError, RayServeException):  # It raises again whatever kept it from a replica.
        call.cancel()


def _end(stop: "asyncio.Future[None]", reason: Exception) -> None:
    if not stop.done():
        stop.set_exception(reason)


def _explained(error: Exception) -> Exception:
    if isinstance(error, RayServeException):
        return _no_replica()
    if isinstance(error, RayError) and not isinstance(error, RayTaskError):
        return unavailable("replica_lost", "The replica that held this request was lost. Send it again.")
    return error


def _no_replica() -> Refusal:
    return unavailable("no_replica", "No replica can answer. The server's log has the cause.")
