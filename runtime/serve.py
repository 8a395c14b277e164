"""Serves a package over HTTP, in OpenAI's protocol."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from runtime import memory
from runtime.command import command
from runtime.errors import StillframeError
from runtime.http.log import logging_to_stderr
from runtime.http.process import server_parser, settle, take_port
from runtime.http.server import Server
from runtime.http.settings import Settings, read_flags
from runtime.package.building import cached_or_built
from runtime.package.folder import last_built
from runtime.responder import Responder

_log = logging.getLogger("runtime.serve")

_MAX_EXIT_SECONDS = 20


@command
def main(arguments: Sequence[str]) -> None:
    """Serves until a signal comes."""
    parser = server_parser("stillframe-serve", __doc__)
    parser.add_argument(
        "package",
        nargs="*",
        metavar="FOLDER | key=value",
        help="a package (default: the one built last), or the compiler's keys, to build one unless it is cached",
    )
    options = parser.parse_intermixed_args(arguments)
    settings = read_flags(options)

    memory.share_one_heap()
    with take_port(options, settings) as listener:
        folder = _find(options.package)
        print(f"Loading {folder}", flush=True)
        with contextlib.closing(Responder(folder)) as responder:
            _serve(responder, settings, listener)


def _find(words: Sequence[str]) -> Path:
    folders = [word for word in words if "=" not in word or Path(word).is_dir()]
    if folders and len(words) > 1:
        raise StillframeError(f"Give one package's folder, such as {folders[0]}, or only key=value pairs to build one.")
    return Path(folders[0]) if folders else cached_or_built(words) if words else last_built()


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
