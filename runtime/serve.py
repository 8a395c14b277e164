"""Serves a package over HTTP, in OpenAI's protocol."""

import argparse
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence

from runtime import memory
from runtime.command import command
from runtime.http.budget import share_one_heap
from runtime.http.log import logging_to_stderr
from runtime.http.server import Server, listen, url_of
from runtime.http.settings import KEY_VARIABLE, Settings, add_flags, read_flags
from runtime.package.folder import last_built
from runtime.responder import Responder

_log = logging.getLogger("runtime.serve")

# The engine's thread gives up the GIL in every call to the device, and by default may wait 5 ms to have it back.
_SWITCH_SECONDS = 0.0005
_MAX_EXIT_SECONDS = 20


@command
def main(arguments: Sequence[str]) -> None:
    """Takes the port first, so that a busy one fails before the slow load, then serves until a signal comes."""
    parser = argparse.ArgumentParser(prog="stillframe-serve", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", nargs="?", help="the package (default: the one built last)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add_flags(parser)
    options = parser.parse_args(arguments)
    settings = read_flags(options)

    share_one_heap()
    folder = last_built() if options.folder is None else options.folder
    with listen(options.host, options.port) as listener:
        if warning := exposure(listener.getsockname()[0], settings):
            print(f"warning: {warning}", file=sys.stderr, flush=True)
        print(f"Loading {folder}", flush=True)
        with contextlib.closing(Responder(folder)) as responder:
            _serve(responder, settings, listener)


def exposure(address: str, settings: Settings) -> str | None:
    """What to tell the owner of a server that others can reach with no key."""
    if settings.api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"{address} is open to other machines, and there is no API key. Set {KEY_VARIABLE} or --api-key."


def _serve(responder: Responder, settings: Settings, listener: socket.socket) -> None:
    server = Server(responder, settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with contextlib.suppress(ValueError, OSError):  # The usual 1,024 files are too few for a large batch and its queue.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.collect()
    gc.freeze()  # Or each full collection stalls a request while it walks all that the libraries imported.
    memory.unmap_idle_code()
    for number in (signal.SIGTERM, signal.SIGINT):  # Before the announcement, which a signal may follow at once.
        signal.signal(number, server.handle_exit)
    with logging_to_stderr():
        print(f"Serving {responder.name} at {url_of(listener)}", flush=True)
        server.run([listener])
        signal.alarm(_MAX_EXIT_SECONDS)  # The kernel ends the process then, whatever holds the GIL.
        if failure := responder.failure:
            _log.critical("%s", failure)
    if failure or not server.drained:
        os._exit(1 if failure else 0)  # An orderly exit would wait for the device, and a GPU library may never return.


if __name__ == "__main__":
    main()
