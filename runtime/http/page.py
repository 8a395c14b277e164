"""The web page at `/`."""

from starlette.routing import Route

from runtime.responder import Responder


def page_routes(responder: Responder) -> list[Route]:
    return []
