"""The real server in a process of its own, and a client of it."""

import base64
import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from compile.bench.meters import Meter, free_beside_context, gpu_gauge
from compile.bench.trial import last_lines
from compile.children import Children
from runtime.board.system import is_jetson
from runtime.command import module_command
from runtime.errors import StillframeError
from runtime.http.settings import KEY_VARIABLE
from runtime.package.folder import Package

_PATIENCE = 600


@contextlib.contextmanager
def serve(
    package: Package, children: Children, flags: Sequence[str] = ()
) -> Iterator[tuple[httpx.Client, Meter, float]]:
    """Yields a client, the server's meter, and `time.monotonic()` just before the server was started."""
    device, unlimited = package.manifest.device, httpx.Limits(max_connections=None)
    # A proxy named in the environment must not come between the clients and a local server.
    client = httpx.Client(
        headers={"content-type": "application/json"}, timeout=_PATIENCE, limits=unlimited, trust_env=False
    )
    with client, gpu_gauge(device) as free:
        if (baseline := free()) is not None and not is_jetson():
            baseline = children.alone(free_beside_context, device)
        started = time.monotonic()
        with _server(package.folder, flags, children.log) as server, Meter(server.pid, free, baseline) as meter:
            client.base_url = httpx.URL(_wait_for_url(server, children.log))
            yield client, meter, started


@contextlib.contextmanager
def post(client: httpx.Client, path: str, body: bytes) -> Iterator[httpx.Response]:
    """A successful response, whose body is yet to be read."""
    try:
        with client.stream("POST", path, content=body) as response:
            if response.is_error:
                raise StillframeError(f"The server answered {response.status_code}: {response.read().decode()}")
            yield response
    except httpx.TransportError as error:
        raise StillframeError(f"The server stopped answering: {error!r}") from None


def data_url(frame: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(frame).decode()}"


def image_part(frame: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(frame)}}


@contextlib.contextmanager
def _server(folder: Path, flags: Sequence[str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    command = [*module_command("runtime.serve"), str(folder.absolute()), "--port", "0", *flags]
    keyless = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}  # Its clients send none.
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, env=keyless) as server:
        try:
            yield server
        finally:
            server.kill()  # It holds nothing to save, and a stuck one would never heed a gentler signal.


def _wait_for_url(server: "subprocess.Popen[bytes]", log: Path) -> str:
    deadline = time.monotonic() + _PATIENCE
    while not (found := re.search(rb"Serving .* at (http://\S+)\n", log.read_bytes())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise StillframeError(f"The server did not start: {''.join(last_lines(log, 1)).removeprefix('error: ')}")
        time.sleep(0.02)
    return found[1].decode()
