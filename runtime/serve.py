"""Serves a package over HTTP, in OpenAI's protocol."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence

from runtime import memory
from runtime.command import command
from runtime.http.budget import share_one_heap
from runtime.http.log import logging_to_stderr
from runtime.http.process import server_parser, settle, take_port
from runtime.http.server import Server
from runtime.http.settings import Settings, read_flags
from runtime.package.folder import last_built
from runtime.responder import Responder

_log = logging.getLogger("runtime.serve")

_MAX_EXIT_SECONDS = 20


@command
def main(arguments: Sequence[str]) -> None:
    """Serves until a signal comes."""
    parser = server_parser("stillframe-serve", __doc__)
    parser.add_argument("folder", nargs="?", help="the package (default: the one built last)")
    options = parser.parse_args(arguments)
    settings = read_flags(options)

    share_one_heap()
    folder = last_built() if options.folder is None else options.folder
    with take_port(options, settings) as listener:
        print(f"Loading {folder}", flush=True)
        with contextlib.closing(Responder(folder)) as responder:
            _serve(responder, settings, listener)


def _serve(responder: Responder, settings: Settings, listener: socket.socket) -> None:
    server = Server.of(responder, settings)
    settle()
    memory.unmap_idle_code()
    with logging_to_stderr():
        server.announce_and_run(responder.name, listener)
        signal.alarm(_MAX_EXIT_SECONDS)  # The kernel ends the process then, whatever holds the GIL.
        if failure := responder.failure:
            _log.critical("%s", failure)
    if failure or not server.drained:
        os._exit(1 if failure else 0)  # An orderly exit would wait for the device, and a GPU library may never return.


if __name__ == "__main__":
    main()
