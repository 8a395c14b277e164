"""Runs the real server on a free loopback port, inside the test's process."""

import contextlib
import http.client
import json
import threading
from collections.abc import Iterator

import httpx
from prometheus_client.parser import text_string_to_metric_families

from runtime.http.server import Server, listen, url_of
from runtime.http.settings import Settings
from runtime.responder import Responder
from tests.support.replies import ENDLESS, until

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
MAX_WAIT = 600  # Under the default, a busy machine would refuse requests by its forecast.


@contextlib.contextmanager
def serving(responder: Responder, **settings) -> Iterator[str]:
    """Yields the server's URL. The port already listens, so there is nothing to wait for."""
    server = Server.of(responder, Settings(**{"max_wait": MAX_WAIT, **settings}))
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def connected(responder: Responder, **settings) -> Iterator[httpx.Client]:
    """A client of a new server."""
    with serving(responder, **settings) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as raw:
        yield raw


@contextlib.contextmanager
def sent(url, route=CHAT, **request):
    """A request whose client leaves at the end of the block."""
    address = httpx.URL(url)
    with contextlib.closing(http.client.HTTPConnection(address.host, address.port, timeout=60)) as connection:
        connection.request("POST", route, json.dumps({**HELLO, **ENDLESS, **request}))
        yield connection


def figures(raw):
    """The metrics, by name and label values."""
    families = text_string_to_metric_families(raw.get("/metrics").text)
    return {(s.name.removeprefix("stillframe_"), *s.labels.values()): s.value for f in families for s in f.samples}


def settled(raw):
    """The metrics, once no request is left."""
    return until(lambda: not (now := figures(raw))["requests_in_progress",] and now)
