"""Serves a package over HTTP from a replica on each GPU, of this host or of a Ray cluster."""

import argparse
import logging
import signal
import socket
import sys
from collections.abc import Sequence

from runtime.cluster.placement import check_count
from runtime.cluster.session import import_ray, joined_ray, private_ray
from runtime.command import command
from runtime.http.log import logging_to_stderr
from runtime.http.server import listen, url_of
from runtime.http.settings import add_flags, read_flags
from runtime.package.folder import Package, last_built
from runtime.serve import exposure


@command
def main(arguments: Sequence[str]) -> None:
    """Checks all that it can before Ray's slow start, then serves until a signal comes."""
    parser = argparse.ArgumentParser(prog="stillframe-cluster", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", nargs="?", help="the package (default: the one built last)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    parser.add_argument("--replicas", type=int, help="default: one a free GPU, or for a CPU package one a node")
    parser.add_argument("--address", help="a Ray cluster's HOST:PORT, or auto (default: start Ray on this host)")
    add_flags(parser)
    options = parser.parse_args(arguments)
    settings = read_flags(options)
    check_count(options.replicas)

    with listen(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        if warning := exposure(host, settings):
            print(f"warning: {warning}", file=sys.stderr, flush=True)
        package = Package.open(last_built() if options.folder is None else options.folder)
        import_ray()
        from runtime.cluster.deployments import deployed
        from runtime.cluster.server import Server

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        print(f"Loading {package.folder}", flush=True)
        name = f"stillframe-{socket.gethostname()}-{host}-{port}"
        with (
            private_ray() if options.address is None else joined_ray(options.address),
            deployed(name, package, options.replicas, settings) as gateway,
        ):
            server = Server(gateway, settings)
            for number in (signal.SIGTERM, signal.SIGINT):  # Before the announcement, which one may follow at once.
                signal.signal(number, server.handle_exit)
            with logging_to_stderr():
                print(f"Serving {package.manifest.model.title} at {url_of(listener)}", flush=True)
                server.run([listener])


if __name__ == "__main__":
    main()
