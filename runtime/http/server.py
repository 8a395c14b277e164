"""Puts the routes on a port."""

import errno
import os
import socket

import uvicorn

from runtime.errors import StillframeError
from runtime.http.app import create_app
from runtime.responder import Responder

MAX_STALL_SECONDS = 30


def listen(host: str, port: int) -> socket.socket:
    """Takes the port. Clients that connect before a server runs on it wait their turn."""
    if not 0 <= port <= 65535:
        raise StillframeError(f"There is no port {port}. Give --port a number up to 65535, or 0 for any free one.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        busy = error.errno in (errno.EADDRINUSE, errno.EACCES)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        remedy = "Choose another with --port" if busy else "Give --host an address of this machine"
        raise StillframeError(f"Cannot listen on port {port} of {host}: {cause}. {remedy}.") from None
    # Connections inherit this. asyncio does not set it on a socket like this one, and without it each reply's body
    # waits up to 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A client that lost its network never closes. Its stream would hold a slot, and a shutdown, for a quarter hour.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, int(MAX_STALL_SECONDS * 1000))
    return listener


def url_of(listener: socket.socket) -> str:
    """Where clients reach `listener`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(responder: Responder) -> uvicorn.Server:
    """A server to be started with `run([listener])`. On a signal, it finishes the requests under way."""
    # Clients drop an idle connection after 5 s, uvicorn's own default. Closing at the same moment resets requests.
    config = uvicorn.Config(create_app(responder), ws="none", log_level="warning", timeout_keep_alive=75)
    return uvicorn.Server(config)
