"""Puts an application on a port, and drains it on a signal."""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from runtime.errors import StillframeError
from runtime.http import connections
from runtime.http.app import create_app
from runtime.http.cameras import Cameras
from runtime.http.origins import allowing
from runtime.http.service import Service
from runtime.http.settings import KEY_VARIABLE, Settings
from runtime.http.workers import EngineService
from runtime.platform.process import allow_many_files

_log = logging.getLogger(__name__)

LAST_WRITES_SECONDS = 5
_FAILED_SECONDS = 1  # For which /health reports a failed device, before the port closes.
_FIRST_REQUEST_SECONDS = 1
MAX_EXIT_SECONDS = 20
_BACKLOG = 2048
HURRY = signal.SIGUSR1
"""From a supervisor to a front end, in place of a second SIGTERM."""
# The core's thread gives up the GIL in every call to the device, and by default may wait 5 ms to have it back.
_SWITCH_SECONDS = 0.0005


def take_port(host: str, port: int, settings: Settings) -> socket.socket:
    """Call before the slow load, so that a busy port fails at once."""
    listener = listen(host, port)
    if warning := exposure(listener.getsockname()[0], settings):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    return listener


def exposure(address: str, settings: Settings) -> str | None:
    """What to tell the owner of a server that others can reach with no key."""
    local = ipaddress.ip_address(address).is_loopback
    if settings.api_key or (local and "*" not in settings.allow_origin):
        return None
    others = "every site that this machine's browser visits" if local else "other machines"
    return f"{address} is open to {others}, and there is no API key. Set {KEY_VARIABLE} or --api-key."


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
        listener.setsockopt(socket.IPPROTO_TCP, option, int(connections.MAX_STALL_SECONDS * 1000))
    return listener


def url_of(listener: socket.socket) -> str:
    """Where clients reach `listener`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def announce(name: str, listener: socket.socket) -> None:
    print(f"Serving {name} at {url_of(listener)}", flush=True)


def tune_process() -> None:
    """Sets Python up for serving. Call once all is loaded."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    allow_many_files()
    gc.collect()
    gc.freeze()  # Or each full collection stalls a request while it walks all that the libraries imported.


class Server(uvicorn.Server):
    """To be started with `run([listener])`. It drains and returns on a signal, or when the device has failed."""

    def __init__(self, app: ASGIApp, service: Service, failed: Callable[[], bool] = lambda: False) -> None:
        self._drain, self._max_drain, self._failed = service.drain, service.settings.max_drain, failed
        self._supervised = False
        self._hurried = False
        self.drained = False
        """Whether every request that was accepted ran to its end."""
        config = uvicorn.Config(
            allowing(service.settings.allow_origin, app),
            http=connections.Connection,
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            # Clients drop an idle connection after 5 s, uvicorn's own default. Closing at that moment resets requests.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=LAST_WRITES_SECONDS,
            h11_max_incomplete_event_size=connections.MAX_HEADER_BYTES,
        )
        super().__init__(config)

    @classmethod
    def of(cls, service: EngineService, cameras: Cameras | None = None) -> "Server":
        return cls(create_app(service, cameras), service, lambda: service.frontend.core.failure is not None)

    def announce_and_run(self, name: str, listener: socket.socket) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):  # Before the announcement, which a signal may follow at once.
            signal.signal(number, self.handle_exit)
        announce(name, listener)
        self.run([listener])

    def obey_supervisor(self) -> None:
        """A terminal or systemd signals every process, so a signal may come twice and mean no hurry."""
        self._supervised = True
        self.config.backlog = 1  # asyncio accepts this many at a time, and one front end would take a whole burst.
        for number in (signal.SIGTERM, HURRY):
            signal.signal(number, self.handle_exit)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and a supervisor would read that as a crash."""
        self._hurried |= sig == HURRY if self._supervised else self.should_exit
        self.should_exit |= not self._supervised or sig != signal.SIGINT

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._failed()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open meanwhile, so that a balancer learns why from /health, and a client from its 503."""
        deadline = time.monotonic() + self._max_drain
        if self._failed():
            await asyncio.sleep(_FAILED_SECONDS)
        else:
            _log.info("Shutting down. Accepted requests have %g s to finish.", self._max_drain)
        self.drained = await self._drain(lambda: self._hurried or time.monotonic() > deadline or self._failed())
        await self._stop_accepting()
        await super().shutdown(sockets)

    async def _stop_accepting(self) -> None:
        """Lets each new connection be answered. uvicorn would close one whose request it has yet to read as idle."""
        for server in self.servers:
            server.close()
        deadline = time.monotonic() + _FIRST_REQUEST_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.01)  # First, as a connection is listed a few turns of the loop after it is accepted.
            if all(getattr(connection, "cycle", None) for connection in self.server_state.connections):
                return
