"""The routes."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.http.chat import complete_chat
from runtime.http.completions import complete
from runtime.http.decisions import decide
from runtime.http.failures import Refusal, error_response
from runtime.http.key import check_key
from runtime.http.log import log_request
from runtime.http.page import page_routes
from runtime.http.service import Handler, Service
from runtime.http.settings import Settings
from runtime.responder import Responder


def create_app(responder: Responder, settings: Settings) -> Starlette:
    """An ASGI application that answers from `responder`, which stays the caller's to close."""
    service = Service(responder, settings)
    model: dict[str, Any] = {
        "id": responder.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "stillframe",
        "max_model_len": responder.max_tokens,
    }

    def post(path: str, handler: Handler) -> Route:
        return Route(path, _Endpoint(functools.partial(service.serve, path, handler)), methods=["POST"])

    def get(path: str, answer: Callable[[], Response], logged: bool = True) -> Route:
        async def serve(request: Request) -> Response:
            try:
                check_key(request, settings.api_key)
            except Refusal as refusal:
                service.metrics.refusals[refusal.reason] += 1
                log_request(request.scope, path, refusal.status_code, refused=refusal.reason)
                return error_response(refusal)
            if logged:
                log_request(request.scope, path, 200)
            return answer()

        return Route(path, serve)

    async def health(_: Request) -> Response:
        try:
            service.check_health()
        except HTTPException as error:
            return error_response(error)
        return JSONResponse({"status": "ok"})

    routes = [
        post("/v1/decisions", decide),
        post("/v1/chat/completions", complete_chat),
        post("/v1/completions", complete),
        get("/v1/models", lambda: JSONResponse({"object": "list", "data": [model]})),
        Route("/health", health),
        get("/metrics", service.metrics.response, logged=False),
    ]
    listed = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        log_request(request.scope, "-", error.status_code)
        message = f"There is no {request.method} {request.scope['path']}. The routes are {listed}."
        return error_response(HTTPException(error.status_code, message, error.headers))

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(service):
            yield

    routes += page_routes(responder)
    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route}, lifespan=lifespan)
    app.state.service = service
    return app


class _Endpoint:
    """Starlette calls an object as plain ASGI, where a function would have to return its response in one piece."""

    def __init__(self, serve: ASGIApp) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)
