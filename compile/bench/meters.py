"""Reads the host and GPU memory that a process or a process tree takes, and the GPU's utilisation."""

import contextlib
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator

import psutil
from msgspec import Struct

from runtime.device.cuda_device import CudaDevice
from runtime.device.driver import CudaError, open_driver
from runtime.device.loading import needs_torch
from runtime.package.folder import Package
from runtime.platform.memory import available_bytes, reduce_overhead
from runtime.platform.system import ROOT, is_jetson, read_text

MIB = 1 << 20

FreeBytes = Callable[[], int | None]


class Memory(Struct):
    host_mib: float
    """Resident memory, summed over a server's processes. A shared page counts once for each process that maps it."""
    host_peak_mib: float
    gpu_mib: float | None
    """Beyond a bare CUDA context, weights included. On a Jetson, all that was taken from the unified memory."""
    torch_imported: bool
    context_mib: float | None = None
    """A server's bare CUDA context, on a GPU with memory of its own."""


Meter = Callable[[], Memory]
"""Call it on the thread that opened the `gpu_gauge`."""


@contextlib.contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` at this interval on another thread, until the block ends."""
    stop = threading.Event()

    def poll() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def gpu_gauge(device: str) -> Iterator[FreeBytes]:
    """Opens a bare CUDA context on this thread, and yields a function that reads the whole GPU's free bytes.

    A container hides each process's own figure, so every measurement is a difference between two such readings.
    """
    free: FreeBytes = lambda: None  # noqa: E731
    with contextlib.ExitStack() as stack:
        if device == "cuda" and is_jetson():
            free = available_bytes  # CUDA's own figure counts the page cache as used.
        elif device == "cuda":
            with contextlib.suppress(CudaError):  # The engine's other figures are still wanted.
                if driver := open_driver():
                    stack.enter_context(driver.context())
                    free = driver.free_bytes
        yield free


def free_beside_context(package: Package) -> int | None:
    """Run in a new process, this gives the baseline for a server that has yet to start: a context like its own."""
    reduce_overhead()
    if not needs_torch(package):
        return CudaDevice().free_bytes()
    with gpu_gauge(package.manifest.device) as free:
        return free()


@contextlib.contextmanager
def metering(
    pid: int, free: FreeBytes, baseline: int | None, tree: bool = False, context: int | None = None
) -> Iterator[Meter]:
    """Watches a process that has yet to load its model, and with `tree` its descendants too.

    `baseline` is the GPU's free bytes beside a bare context, and `context` the bytes of that.
    """
    root, peak = psutil.Process(pid), 0
    processes = [root]

    def find_descendants() -> None:
        with contextlib.suppress(psutil.Error):
            processes[1:] = root.children(recursive=True) if tree else []

    def resident_bytes() -> int:
        nonlocal peak
        total = 0
        for process in processes.copy():
            with contextlib.suppress(psutil.Error):  # It has ended.
                total += process.memory_info().rss
        peak = max(peak, total)
        return total

    def read_proc(name: str) -> str:
        return "".join(read_text(ROOT / f"proc/{process.pid}/{name}") or "" for process in processes.copy())

    def read() -> Memory:
        find_descendants()
        resident, left = resident_bytes(), free()
        kernel_peaks = [1024 * int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", read_proc("status"))]
        return Memory(
            host_mib=resident / MIB,
            host_peak_mib=max([peak, *kernel_peaks]) / MIB,
            gpu_mib=None if left is None or baseline is None else (baseline - left) / MIB,
            torch_imported="libtorch" in read_proc("maps"),
            context_mib=None if context is None else context / MIB,
        )

    # The kernel keeps no peak for a tree, and in some sandboxes none at all. Finding descendants reads all of /proc.
    with every(0.1, resident_bytes), every(1, find_descendants):
        yield read


def read_gpu_utilization() -> float | None:
    """The share of nvidia-smi's last sample period in which a kernel ran on the first visible GPU, if it can tell."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    try:
        return float(subprocess.run(command, capture_output=True, check=True, timeout=10).stdout) / 100
    except (OSError, ValueError, subprocess.SubprocessError):  # With MIG, for one, it prints "[N/A]".
        return None
