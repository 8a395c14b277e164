"""The routes. The event loop only moves bytes: requests are parsed and decoded on worker threads."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.http.body import BodyReader
from runtime.http.budget import PixelBudget
from runtime.http.chat import complete_chat
from runtime.http.completions import complete
from runtime.http.decisions import decide
from runtime.http.delivery import Delivery
from runtime.http.failures import error_response
from runtime.http.metrics import Metrics
from runtime.http.page import page_routes
from runtime.http.relay import Pacer, Relay
from runtime.http.settings import Settings
from runtime.inputs.pictures import Reserve
from runtime.responder import Responder

_Handler = Callable[[Responder, bytearray, Reserve, Relay], Response | Delivery]

# In scoring, one worker waits on the device, one has the next request ready, and the rest decode. A request that
# generates gives its worker back as soon as it is submitted.
_MAX_WORKERS = 8


def create_app(responder: Responder, settings: Settings | None = None) -> Starlette:
    """An ASGI application that answers from `responder`, which stays the caller's to close."""
    service = _Service(responder, settings or Settings())
    routes = [
        service.post("/v1/decisions", decide),
        service.post("/v1/chat/completions", complete_chat),
        service.post("/v1/completions", complete),
        Route("/v1/models", service.models),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    listed = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"There is no {request.method} {request.scope['path']}. The routes are {listed}."
        return error_response(HTTPException(error.status_code, message, error.headers))

    routes += page_routes(responder)
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route}, lifespan=service.lifespan)


class _Endpoint:
    """Starlette calls an object as plain ASGI, where a function would have to return its response in one piece."""

    def __init__(self, serve: ASGIApp) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


class _Service:
    def __init__(self, responder: Responder, settings: Settings) -> None:
        self._responder, self._settings = responder, settings
        self._metrics = Metrics()
        self._workers = ThreadPoolExecutor(min(_MAX_WORKERS, (os.cpu_count() or 1) + 2), "stillframe-request")
        self._bodies = BodyReader()
        self._pixels = PixelBudget()
        self._started = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._workers:
            yield

    def post(self, path: str, handler: _Handler) -> Route:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()
            with self._metrics.in_progress.track_inprogress(), contextlib.closing(Relay(self._pacer)) as relay:
                status = await self._answer(Request(scope, receive), handler, relay, send)
            self._metrics.count(path, status, time.perf_counter() - start, relay.usages)

        return Route(path, _Endpoint(serve), methods=["POST"])

    async def models(self, _: Request) -> Response:
        model = {
            "id": self._responder.name,
            "object": "model",
            "created": self._started,
            "owned_by": "stillframe",
            "max_model_len": self._responder.max_tokens,
        }
        return JSONResponse({"object": "list", "data": [model]})

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"}) if self._responder.healthy else error_response(_stopped())

    async def metrics(self, _: Request) -> Response:
        return self._metrics.response()

    @functools.cached_property
    def _pacer(self) -> Pacer:
        return Pacer()  # Made late, since it belongs to the running event loop.

    async def _answer(self, request: Request, handler: _Handler, relay: Relay, send: Send) -> int:
        try:
            answer = await self._prepare(request, handler, relay)
            if isinstance(answer, Delivery):
                if answer.stream:
                    return await answer.send_events(relay, send)
                answer = await answer.whole(relay)
        except Exception as error:
            answer = error_response(error)
        await answer(request.scope, request.receive, send)
        return answer.status_code

    async def _prepare(self, request: Request, handler: _Handler, relay: Relay) -> Response | Delivery:
        """The body, the worker and the room for pixels are all given back when this returns."""
        if not self._responder.healthy:
            raise _stopped()
        async with self._bodies.read(request) as body:
            relay.watch(request.receive)
            return await asyncio.wrap_future(self._workers.submit(self._work, handler, body, relay))

    def _work(self, handler: _Handler, body: bytearray, relay: Relay) -> Response | Delivery:
        with self._pixels.share() as reserve:
            try:
                relay.check()
                return handler(self._responder, body, reserve, relay)
            except Exception as error:  # Its traceback holds the picture, so it must not outlive the share.
                return error_response(error)


def _stopped() -> HTTPException:
    return HTTPException(503, "The engine has stopped. See the server's log for the cause, and restart it.")
