"""Stillframe as it is deployed: starts `runtime.serve`, meters its processes, and is its client over loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from compile.bench.embedding import Batch
from compile.bench.engines import Scored, last_lines
from compile.bench.meters import Meter, free_beside_context, gpu_gauge, metering
from compile.bench.requests import Chat, Stream
from compile.steps import Children
from runtime.errors import StillframeError
from runtime.http.settings import KEY_VARIABLE
from runtime.package.folder import Package
from runtime.platform.process import module_command
from runtime.platform.system import is_jetson

CHAT_ROUTE = "/v1/chat/completions"
_TIMEOUT_SECONDS, _HEALTH_SECONDS, _METRICS_SECONDS, _EXIT_SECONDS = 600, 60, 5, 5


class Reading(NamedTuple):
    """One scrape of `/metrics`."""

    moment: float
    values: dict[tuple[str, str], float]
    """By a sample's name without its prefix, and its labels' values."""


@dataclass
class Server:
    """A running server, as the `http` engine."""

    kind = "http"

    client: httpx.Client
    readers: Executor
    """A thread for each concurrent stream."""
    pid: int
    meter: Meter
    started: float
    """`time.monotonic()` just before it was started."""

    def score(self, chat: Chat) -> Scored:
        usage = json.loads(b"".join(self.post(CHAT_ROUTE, chat.body(max_tokens=1))))["usage"]
        return Scored({}, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])

    def embed(self, batch: Batch) -> int:
        return int(json.loads(b"".join(self.post("/v1/embeddings", batch.body())))["usage"]["prompt_tokens"])

    def generate(self, chats: Sequence[Chat], tokens: int) -> list[Stream]:
        return list(self.readers.map(self._stream, [chat.streaming_body(tokens) for chat in chats]))

    def post(self, route: str, body: bytes) -> Iterator[bytes]:
        """Yields a successful response's body as it arrives."""
        try:
            with self.client.stream("POST", route, content=body) as response:
                if response.is_error:
                    raise StillframeError(f"The server answered {response.status_code}: {response.read().decode()}")
                yield from response.iter_bytes()
        except httpx.TransportError as error:
            raise StillframeError(f"The server stopped answering: {error!r}") from None

    def healthy(self) -> bool:
        try:
            return self.client.get("/health", timeout=_HEALTH_SECONDS).is_success
        except httpx.TransportError:
            return False

    def scrape(self) -> list[Reading]:
        """One reading, or none if the server does not answer in time."""
        try:
            text = self.client.get("/metrics", timeout=_METRICS_SECONDS).raise_for_status().text
        except httpx.HTTPError:
            return []
        return [parse_metrics(time.monotonic(), text)]

    def _stream(self, body: bytes) -> Stream:
        stream = Stream(time.perf_counter())
        # Parsed afterwards, so that the clients keep up with the server.
        pieces = [(time.perf_counter(), piece) for piece in self.post(CHAT_ROUTE, body)]
        for moment, piece in pieces:
            stream.read(moment, piece)
        return stream


def parse_metrics(moment: float, text: str) -> Reading:
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return Reading(
        moment, {(s.name.removeprefix("stillframe_"), ",".join(s.labels.values())): s.value for s in samples}
    )


@contextlib.contextmanager
def serve(package: Package, children: Children, flags: Sequence[str]) -> Iterator[Server]:
    """Starts a server with these flags, and ends all of its processes with the block. It logs to `children.log`."""
    device, unlimited = package.manifest.device, httpx.Limits(max_connections=None)
    command = [*module_command("runtime.serve"), str(package.folder.absolute()), "--port", "0", *flags]
    # A proxy named in the environment must not come between the clients and a local server.
    client = httpx.Client(
        headers={"content-type": "application/json"}, timeout=_TIMEOUT_SECONDS, limits=unlimited, trust_env=False
    )
    with client, gpu_gauge(device) as free, ThreadPoolExecutor(package.manifest.limits.batch or 1) as readers:
        baseline, context = free(), None
        if (before := baseline) is not None and not is_jetson():
            baseline = children.alone(free_beside_context, package)
            context = None if baseline is None else before - baseline
        started = time.monotonic()
        with (
            process_group(command, children.log) as server,
            metering(server.pid, free, baseline, tree=True, context=context) as meter,
        ):
            client.base_url = httpx.URL(_wait_for_url(server, children.log))
            yield Server(client, readers, server.pid, meter, started)


@contextlib.contextmanager
def process_group(command: Sequence[str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a command in a process group of its own, which is killed at the end of the block."""
    keyless = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}  # The clients send no key.
    # A signal to the benchmark's group no longer reaches the server, so Linux must kill it when the benchmark dies.
    tied = ["setpriv", "--pdeathsig", "KILL", *command]
    with log.open("wb") as output:
        leader = subprocess.Popen(tied, stdout=output, stderr=output, env=keyless, start_new_session=True)
    try:
        yield leader
    finally:
        descendants = psutil.Process(leader.pid).children(recursive=True) if leader.poll() is None else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)  # It has nothing to save, and a stuck one would ignore SIGTERM.
        leader.wait()
        psutil.wait_procs(descendants, _EXIT_SECONDS)  # The next engine needs their GPU memory.


def _wait_for_url(server: "subprocess.Popen[bytes]", log: Path) -> str:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (found := re.search(rb"Serving .* at (http://\S+)\n", log.read_bytes())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise StillframeError(f"The server did not start: {''.join(last_lines(log, 1)).removeprefix('error: ')}")
        time.sleep(0.02)
    return found[1].decode()
