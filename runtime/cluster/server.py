"""Puts the gateway on a port, with the single server's limits on connections."""

import logging
import socket
import time
from types import FrameType

import uvicorn

from runtime.cluster.gateway import Gateway
from runtime.http import connections
from runtime.http.settings import Settings

_log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """To be started with `run([listener])`. It drains and returns on a signal, and a second one cuts that short."""

    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self._gateway, self._max_drain = gateway, settings.max_drain
        self._hurried = False
        config = uvicorn.Config(
            gateway,
            http=connections.Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
            h11_max_incomplete_event_size=connections.MAX_HEADER_BYTES,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Shutting down. Accepted requests have %g s to finish.", self._max_drain)
        deadline = time.monotonic() + self._max_drain
        await self._gateway.drain(lambda: self._hurried or time.monotonic() > deadline)
        await super().shutdown(sockets)
