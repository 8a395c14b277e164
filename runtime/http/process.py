"""What every process that serves does around its server: flags, a warning, and Python's own settings."""

import argparse
import gc
import ipaddress
import socket
import sys

from runtime.command import allow_many_files
from runtime.http.server import listen
from runtime.http.settings import KEY_VARIABLE, Settings, add_flags

# The engine's thread gives up the GIL in every call to the device, and by default may wait 5 ms to have it back.
_SWITCH_SECONDS = 0.0005


def server_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add_flags(parser)
    return parser


def take_port(options: argparse.Namespace, settings: Settings) -> socket.socket:
    """Call before the slow load, so that a busy port fails at once."""
    listener = listen(options.host, options.port)
    if warning := exposure(listener.getsockname()[0], settings):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    return listener


def exposure(address: str, settings: Settings) -> str | None:
    """What to tell the owner of a server that others can reach with no key."""
    if settings.api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"{address} is open to other machines, and there is no API key. Set {KEY_VARIABLE} or --api-key."


def settle() -> None:
    """Call once all is loaded."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    allow_many_files()
    gc.collect()
    gc.freeze()  # Or each full collection stalls a request while it walks all that the libraries imported.
