"""The web page at `/`. It is plain files, and asks its questions through the public routes like any other client."""

from importlib import resources
from pathlib import PurePath

import xxhash
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from runtime.inputs.layouts.text import TextLayout
from runtime.responder import Responder

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With no trusted type allowed, the browser itself refuses to make markup of any text.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # The next server on this port may have another package.
}


def page_routes(responder: Responder) -> list[Route]:
    """They need no API key, so they tell what kind of package this is, and not its name."""
    manifest = responder.manifest
    traits = {
        "sees": not isinstance(manifest.model.layout, TextLayout),
        "generates": manifest.limits.context > 0,
        "thinks": responder.prompter.template_thinks,
        "random": manifest.model.random_weights,
    }
    held = " ".join(name for name, holds in traits.items() if holds)
    folder = resources.files("runtime.http") / "static"
    files = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}
    page = files.pop("index.html").replace(b'data-package=""', f'data-package="{held}"'.encode())
    return [
        _route("/", page, ".html"),
        *(_route(f"/static/{name}", body, PurePath(name).suffix) for name, body in files.items()),
    ]


def _route(path: str, body: bytes, suffix: str) -> Route:
    headers = _HEADERS | {"etag": f'"{xxhash.xxh3_64_hexdigest(body)}"'}

    async def serve(request: Request) -> Response:
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type=_TYPES[suffix])

    return Route(path, serve)
