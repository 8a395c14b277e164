"""Runs the real server on a free loopback port, inside the test's process."""

import contextlib
import threading
from collections.abc import Iterator

from runtime.http.server import Server, listen, url_of
from runtime.http.settings import Settings
from runtime.responder import Responder


@contextlib.contextmanager
def serving(responder: Responder, **settings) -> Iterator[str]:
    """Yields the server's URL. The port already listens, so there is nothing to wait for."""
    server = Server(responder, Settings(**settings))
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
