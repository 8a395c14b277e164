"""The default transport: a queue to a core on a thread of this process. A board has no memory for a second process."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from runtime.core.loop import Loop, open_executor, open_workload
from runtime.core.protocol import Abort, Dispatch, Output, Request, Stats
from runtime.core.workload import Send, Workload
from runtime.package.folder import Package
from runtime.package.tokenizer import Tokenizer

_THREAD = "stillframe-core"


def start_core(package: Package, tokenizer: Tokenizer) -> "ThreadClient":
    """Loads the package and captures every program, so that the first request is as fast as the rest."""
    return ThreadClient(lambda send: open_workload(open_executor(package), tokenizer, send))


class QueueTransport:
    """Outputs are dispatched on the core's own thread. Another would have to be woken, and win the GIL, every step."""

    def __init__(self, dispatch: Dispatch) -> None:
        self.inbox: queue.SimpleQueue[Request | Abort | None] = queue.SimpleQueue()
        self.dispatch, self.closed = dispatch, False

    def receive(self, timeout: float | None) -> list[Request | Abort]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self.inbox.get(timeout=timeout))
            while True:
                messages.append(self.inbox.get_nowait())
        self.closed |= None in messages
        return [message for message in messages if message is not None]

    def send(self, outputs: list[Output], stats: Stats) -> None:
        self.dispatch([stats, *outputs])


class ThreadClient:
    def __init__(self, load: Callable[[Send], Workload]) -> None:
        self._queues = QueueTransport(lambda _: None)
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), name=_THREAD, daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:  # Such as Ctrl-C in a notebook, after which the thread would keep the weights.
            self.close()
            raise

    def send(self, message: Request | Abort) -> None:
        self._queues.inbox.put(message)

    def listen(self, dispatch: Dispatch) -> None:
        dispatch([self.loop.workload.snapshot()])  # The core is idle, as nothing has been sent to it.
        self._queues.dispatch = dispatch

    def close(self) -> None:
        """Waits while the core finishes its requests and frees the device."""
        self._queues.inbox.put(None)
        # The garbage collector may close an engine on a core's thread, which must wait neither for itself nor another.
        if threading.current_thread().name != _THREAD:
            self._thread.join()

    def _run(self, load: Callable[[Send], Workload], loaded: "Future[None]") -> None:
        try:
            self.loop = Loop(load, self._queues)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        self.loop.run()
