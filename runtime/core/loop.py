"""The engine loop, on the one thread that touches the device."""

import importlib.util
import logging
import time
from collections import deque
from collections.abc import Callable

from runtime.core.embedder import Embedder
from runtime.core.generator import Generator
from runtime.core.protocol import Abort, CoreTransport, Output
from runtime.core.scorer import Scorer
from runtime.core.workload import Send, Step, Workload
from runtime.device.executor import Executor
from runtime.device.interface import Device
from runtime.device.loading import default_device
from runtime.errors import StillframeError
from runtime.package.folder import Package
from runtime.package.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def open_executor(package: Package, opener: Callable[[Package], Device] = default_device) -> Executor:
    if package.manifest.ranks == 1:
        return Executor(package, opener)
    if not importlib.util.find_spec("torch"):
        raise StillframeError("A package with tensor_parallel needs torch, which is not installed here. Install it.")
    from runtime.device.tensor_parallel import ParallelExecutor

    return ParallelExecutor(package, opener)


def open_workload(executor: Executor, tokenizer: Tokenizer, send: Send) -> Workload:
    manifest = executor.manifest
    return (Generator if manifest.generates else Embedder if manifest.embeds else Scorer)(executor, tokenizer, send)


class Loop:
    """Launches the next step before it waits for the last, so that the device never idles."""

    def __init__(self, load: Callable[[Send], Workload], transport: CoreTransport) -> None:
        self.workload, self._transport = load(self._send), transport
        self._in_flight: deque[Step] = deque()
        self._busy = False
        self._loading_seconds = time.thread_time()

    def run(self) -> None:
        """Serves until the transport has closed and every request has finished, or until the device fails."""
        try:
            self._send([])
            check_seconds = self.workload.executor.check_seconds
            while self._busy or self.workload.poll_seconds or not self._transport.closed:
                self.receive(0 if self._busy else self.workload.poll_seconds or check_seconds)
                if check_seconds:
                    self.workload.executor.check()
                self._set_busy(True)
                busy = self.step()
                if self._in_flight and self._in_flight[0].ready():  # Always so on a CPU.
                    self.workload.collect(self._in_flight.popleft())
                self._set_busy(busy)
            self.workload.close()
        except Exception as error:  # The device's state is unknown now, so no later answer could be trusted.
            _log.exception("The engine core stopped.")
            self.workload.stats.failure = f"The device failed: {error}. Load the package again, in a new process."
            self._send([])
        finally:
            del self.workload  # It refers back to this loop, and the cycle would keep its memory until a collection.

    def receive(self, timeout: float | None) -> None:
        for message in self._transport.receive(timeout):
            if not isinstance(message, Abort):
                with self.workload.isolated(message.id):
                    self.workload.add(message)
            elif message.index is None:
                self.workload.abort(message.id)
            else:
                self.workload.abort_reply(message.id, message.index)

    def step(self) -> bool:
        """Launches a step, and collects the one before it. False if there was nothing to do."""
        in_flight = self._in_flight
        if launched := self.workload.launch():
            in_flight.append(launched)
        if not in_flight:
            return False
        if not launched or len(in_flight) > 1:
            self.workload.collect(in_flight.popleft())
        return True

    def _set_busy(self, busy: bool) -> None:
        """A front end takes a core that is busy and silent for hung."""
        if busy != self._busy:
            self._busy = busy
            self._send([])

    def _send(self, outputs: list[Output]) -> None:
        stats = self.workload.snapshot()
        stats.busy, stats.cpu_seconds = self._busy, time.thread_time() - self._loading_seconds
        self._transport.send(outputs, stats)
