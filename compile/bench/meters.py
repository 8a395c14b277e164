"""Reads how much memory a process takes on the host and on the GPU."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from compile.bench.results import Memory
from runtime.board.driver import CudaError, open_driver
from runtime.board.kernel_files import read_text
from runtime.board.system import is_jetson
from runtime.memory import available_bytes

MIB = 1 << 20

Free = Callable[[], int | None]


@contextlib.contextmanager
def gpu_gauge(device: str) -> Iterator[Free]:
    """Opens a bare CUDA context on this thread, and yields what reads the whole GPU's free bytes.

    A container hides each process's own figure, so every measurement is a difference between two of these.
    """
    free: Free = _unknown
    with contextlib.ExitStack() as stack:
        if device == "cuda" and is_jetson():
            free = available_bytes  # CUDA's own figure counts the page cache as used.
        elif device == "cuda":
            with contextlib.suppress(CudaError):  # The engine's other figures are still wanted.
                if driver := open_driver():
                    stack.enter_context(driver.context())
                    free = driver.free_bytes
        yield free


def free_beside_context(device: str) -> int | None:
    """Run in a new process, this is the baseline for another that has yet to start."""
    with gpu_gauge(device) as free:
        return free()


def _unknown() -> None:
    return None


class Meter:
    """Watches a process that has yet to load its model. `baseline` is the GPU's free bytes beside a bare context."""

    def __init__(self, pid: int, free: Free, baseline: int | None) -> None:
        self._process, self._free, self._baseline = psutil.Process(pid), free, baseline
        self._peak = 0
        self._stop = threading.Event()

    def __enter__(self) -> "Meter":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def read(self) -> Memory:
        """On the thread that opened the gauge."""
        folder, resident, free = Path(f"/proc/{self._process.pid}"), self._process.memory_info().rss, self._free()
        kept = re.search(r"VmHWM:\s*(\d+)", read_text(folder / "status") or "")
        return Memory(
            host_mib=resident / MIB,
            host_peak_mib=max(resident, self._peak, int(kept[1]) * 1024 if kept else 0) / MIB,
            gpu_mib=None if free is None or self._baseline is None else (self._baseline - free) / MIB,
            torch_imported="libtorch" in (read_text(folder / "maps") or ""),
        )

    def _watch(self) -> None:
        """Some sandboxes' kernels keep no peak."""
        with contextlib.suppress(psutil.Error):
            while not self._stop.wait(0.1):
                self._peak = max(self._peak, self._process.memory_info().rss)
