"""Serves a package over HTTP, in OpenAI's protocol."""

import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from runtime.errors import StillframeError
from runtime.frontend.frontend import Frontend
from runtime.http.cameras import Cameras
from runtime.http.log import logging_to_stderr
from runtime.http.server import MAX_EXIT_SECONDS, Server, take_port, tune_process
from runtime.http.settings import Settings, read_flags, server_parser
from runtime.http.workers import EngineService
from runtime.package.building import cached_or_built
from runtime.package.folder import Package, last_built
from runtime.package.manifest import Manifest
from runtime.platform import memory
from runtime.platform.process import command
from runtime.platform.system import is_jetson

_log = logging.getLogger("runtime.serve")

MAX_FRONTENDS = 64
# By default, a front end for every few cores, which its threads use to decode pictures.
_USUAL_FRONTENDS, _CORES_EACH = 4, 4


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
    parser.add_argument(
        "--frontends",
        type=int,
        metavar="N",
        help="serve HTTP from N processes beside the engine's, or with 0 from that one "
        f"(default: up to {_USUAL_FRONTENDS} under workload=throughput, and otherwise 0)",
    )
    parser.add_argument("--cameras", metavar="FILE", help="also watch the cameras of this site's file")
    options = parser.parse_intermixed_args(arguments)
    settings = read_flags(options)
    if options.frontends is not None and not 0 <= options.frontends <= MAX_FRONTENDS:
        raise StillframeError(f"--frontends must be from 0 to {MAX_FRONTENDS}, not {options.frontends}.")

    memory.reduce_overhead()
    with contextlib.ExitStack() as stack:
        listener, site = stack.enter_context(take_port(options.host, options.port, settings)), None
        if options.cameras is not None:
            from runtime.camera.site import Site  # Its libraries take memory.

            with logging_to_stderr():
                site = stack.enter_context(contextlib.closing(Site(options.cameras, _log.info)))
        folder = _find(options.package)
        print(f"Loading {folder}", flush=True)
        package = Package.open(folder)
        frontends = default_frontends(package.manifest) if options.frontends is None else options.frontends
        if site:
            site.check_package(package)
        if frontends:
            _serve_apart(package, settings, listener, frontends, site)
        else:
            _serve_together(package, settings, listener, site)


def default_frontends(manifest: Manifest) -> int:
    """A board has no memory for a second process."""
    if manifest.workload != "throughput" or is_jetson():
        return 0
    return max(1, min(_USUAL_FRONTENDS, len(os.sched_getaffinity(0)) // _CORES_EACH))


def _find(words: Sequence[str]) -> Path:
    folders = [word for word in words if "=" not in word or Path(word).is_dir()]
    if folders and len(words) > 1:
        raise StillframeError(f"Give one package's folder, such as {folders[0]}, or only key=value pairs to build one.")
    return Path(folders[0]) if folders else cached_or_built(words) if words else last_built()


def _serve_together(package: Package, settings: Settings, listener: socket.socket, cameras: Cameras | None) -> None:
    with contextlib.closing(Frontend(package)) as frontend:
        server = Server.of(EngineService.alone(frontend, settings), cameras)
        tune_process()
        memory.unmap_idle_code()
        with logging_to_stderr(), cameras.watching(frontend) if cameras else contextlib.nullcontext():
            server.announce_and_run(frontend.name, listener)
            signal.alarm(MAX_EXIT_SECONDS)  # The kernel ends the process then, whatever holds the GIL.
            if failure := frontend.core.failure:
                _log.critical("%s", failure)
        if failure or not server.drained:
            os._exit(1 if failure else 0)  # An orderly exit would wait for the device, which may never answer.


def _serve_apart(
    package: Package, settings: Settings, listener: socket.socket, frontends: int, cameras: Cameras | None
) -> None:
    from runtime.http.supervisor import supervise  # One process has no use for ZeroMQ's memory.

    with logging_to_stderr():
        if failure := supervise(package, settings, listener, frontends, cameras):
            _log.critical("%s", failure)
    if failure:
        sys.exit(1)


if __name__ == "__main__":
    main()
