"""Runs the engine core and each front end in a process of its own, so that HTTP never takes the core's GIL.

This process holds what the front ends share: the listening socket, the admission bound, the metrics and any cameras.
It replaces a front end that dies, and ends them all when the core does.
"""

import contextlib
import logging
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any, cast

from runtime.core.loop import Loop, open_executor, open_workload
from runtime.core.sockets import SocketClient, SocketTransport
from runtime.errors import StillframeError
from runtime.frontend.frontend import Frontend
from runtime.frontend.lifecycle import Tracker
from runtime.frontend.template import load_tokenizer
from runtime.http.admission import Admission
from runtime.http.cameras import SHARED_METHODS, Cameras
from runtime.http.log import logging_to_stderr
from runtime.http.metrics import Metrics
from runtime.http.server import HURRY, LAST_WRITES_SECONDS, MAX_EXIT_SECONDS, Server, announce, tune_process
from runtime.http.settings import Settings
from runtime.http.workers import EngineService, count_workers
from runtime.package.folder import Package
from runtime.platform import memory
from runtime.platform.process import die_with_parent

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# The path of a Unix socket has 107 bytes at most.
_LONGEST_TEMPORARY_FOLDER = 64


@dataclass(frozen=True)
class _Deployment:
    """What every child is told."""

    package: Package
    """Already open, so that a front end which starts after a rebuild of its folder is refused."""
    settings: Settings
    core_address: str
    shared_address: str
    has_cameras: bool


class _Shared(BaseManager):
    """Serves `Admission`, `Metrics` and `Cameras` to the front ends."""

    admission: Callable[[], Admission]
    metrics: Callable[[], Metrics]
    cameras: Callable[[], Cameras]


class _Child:
    def __init__(self, name: str, run: Callable[..., None], *arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.news, theirs = spawn.Pipe(duplex=False)
        """Gives None once the child is ready, or the error that kept it from starting."""
        self.process = spawn.Process(target=_child_main, args=(run, theirs, *arguments), name=name)
        with theirs:
            self.process.start()
        self.pid, self._was_ready = self.process.pid or 0, False

    def wait_until_ready(self) -> None:
        try:
            error = self.news.recv()
        except EOFError:
            error = StillframeError(f"The {self.process.name} ended as it started, most often for lack of memory.")
        if error:
            raise error
        self._was_ready = True

    def start_error(self) -> StillframeError | None:
        """Of a child that has ended: what kept it from starting, if anything did."""
        with contextlib.suppress(EOFError):
            return None if self._was_ready else cast("StillframeError | None", self.news.recv())
        return None


def supervise(
    package: Package, settings: Settings, listener: socket.socket, count: int, cameras: Cameras | None = None
) -> str | None:
    """Serves from `count` front ends until a signal comes. If it stops for another reason, it returns that."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until it serves, so that it clears up.
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with contextlib.ExitStack() as stack:
        # Only this user can enter the folder, and so reach the sockets.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stillframe-", dir=parent))
        deployment = _Deployment(package, settings, f"ipc://{folder}/core", f"{folder}/shared", bool(cameras))
        _Shared.register("cameras", lambda: cameras, exposed=SHARED_METHODS)
        supervisor = _Supervisor(deployment, listener, count, stack)
        if cameras:  # To the core, they are one more front end.
            stack.enter_context(cameras.watching(Frontend(package, lambda *_: SocketClient(deployment.core_address))))
        announce(package.manifest.model.title, listener)
        return supervisor.run()


class _Supervisor:
    def __init__(
        self, deployment: _Deployment, listener: socket.socket, count: int, stack: contextlib.ExitStack
    ) -> None:
        """Returns once every child is ready. Closing `stack` ends them."""
        self._deployment, self._listener, self._stopping = deployment, listener, False
        self._kill_at = math.inf
        _Shared.register("admission", lambda: self._admission)
        _Shared.register("metrics", lambda: self._metrics)
        shared = _Shared(deployment.shared_address).get_server()  # A front end that connects now waits until it runs.
        stack.enter_context(contextlib.suppress(FileNotFoundError))  # Closing removes the socket, which may be gone.
        stack.callback(shared.listener.close)  # type: ignore[attr-defined]
        self._frontends: list[_Child] = []
        self._core = _Child("engine core", _run_core, deployment)
        stack.callback(self._kill_children)
        for _ in range(count):  # They load while the core does.
            self._start_frontend()
        self._core.wait_until_ready()

        manifest = deployment.package.manifest
        self._tracker = tracker = Tracker(SocketClient(deployment.core_address), manifest)
        self._admission = Admission(deployment.settings, manifest.slots, lambda: tracker.stats.out_of_pages)
        self._metrics = Metrics(manifest, tracker, self._admission, count, count_workers(count))
        threading.Thread(target=shared.serve_forever, name="stillframe-shared", daemon=True).start()
        for child in self._frontends:
            child.wait_until_ready()
        tune_process()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)

    def run(self) -> str | None:
        while self._frontends:
            wait([child.process.sentinel for child in self._frontends], _POLL_SECONDS)
            if time.monotonic() > self._kill_at:
                return "A front end did not stop in time, and was killed."
            if not self._stopping and not Path(address := self._deployment.shared_address).exists():
                return f"The server's socket {address} was removed. Start it again, or set TMPDIR to a safer folder."
            if self._tracker.failure and not self._stopping:
                self._stop()
                signal.alarm(MAX_EXIT_SECONDS)  # The kernel ends this process then, and so its children.
            for child in [child for child in self._frontends if not child.process.is_alive()]:
                self._replace(child)
        return self._tracker.failure or (None if self._stopping else "No front end is left.")

    def _start_frontend(self) -> None:
        self._frontends.append(_Child("front end", _run_frontend, self._deployment, self._listener))

    def _replace(self, child: _Child) -> None:
        self._frontends.remove(child)
        self._admission.release(child.pid)
        self._metrics.release(child.pid)
        if self._stopping or self._tracker.failure:
            return
        if error := child.start_error():  # Another would fail alike, and the rest still serve.
            _log.error("A front end could not be replaced. %s", error)
        else:
            _log.warning("Front end %d ended with status %s. Starting another.", child.pid, child.process.exitcode)
            self._start_frontend()

    def _stop(self, *_: object) -> None:
        """The first signal drains the front ends, and a second cuts that short."""
        for child in self._frontends:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, HURRY if self._stopping else signal.SIGTERM)
        grace = LAST_WRITES_SECONDS + 1 if self._stopping else self._deployment.settings.max_drain + MAX_EXIT_SECONDS
        self._stopping, self._kill_at = True, min(self._kill_at, time.monotonic() + grace)

    def _kill_children(self) -> None:
        for child in (*self._frontends, self._core):
            child.process.kill()
        self._core.process.join(MAX_EXIT_SECONDS)  # So that a server which is started next finds the GPU's memory free.


def _child_main(run: Callable[..., None], news: Connection, *arguments: Any) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to all of us, and the supervisor acts on it.
    memory.reduce_overhead()
    status = 1
    with logging_to_stderr():
        try:
            run(news, *arguments)
            status = 0
        except (StillframeError, OSError) as error:
            news.send(StillframeError(str(error)))
        except Exception as error:
            _log.exception("The %s failed.", name := multiprocessing.current_process().name)
            news.send(StillframeError(f"The {name} failed with {type(error).__name__}: {error}"))
        finally:
            os._exit(status)  # An orderly exit would wait for the core.


def _run_core(news: Connection, deployment: _Deployment) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all of us, and the front ends must drain first.
    package = deployment.package
    tokenizer = load_tokenizer(package)
    transport = SocketTransport(deployment.core_address)
    loop = Loop(lambda send: open_workload(open_executor(package), tokenizer, send), transport)
    memory.trim()
    tune_process()
    memory.unmap_idle_code()
    news.send(None)
    loop.run()
    signal.pause()  # The device has failed. To exit now could lose the message that tells the others why.


def _run_frontend(news: Connection, deployment: _Deployment, listener: socket.socket) -> None:
    frontend = Frontend(deployment.package, lambda *_: SocketClient(deployment.core_address))
    _Shared.register("admission")
    _Shared.register("metrics")
    _Shared.register("cameras")
    shared = _Shared(deployment.shared_address)
    shared.connect()
    service = EngineService(frontend, deployment.settings, shared.admission(), shared.metrics())
    server = Server.of(service, shared.cameras() if deployment.has_cameras else None)
    server.obey_supervisor()
    tune_process()
    news.send(None)
    server.run([listener])
