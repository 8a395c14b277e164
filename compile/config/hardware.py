"""This machine: each stage's device and dtype, whether a build fits its memory and disk, and how long a call takes."""

import functools
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from compile.config.settings import Settings
from runtime.device.driver import confinement, require_driver
from runtime.errors import StillframeError
from runtime.package.manifest import Placement
from runtime.package.ranks import share_gpu
from runtime.platform.memory import available_bytes, gigabytes
from runtime.platform.system import is_jetson, read_processor

# The peak memory of a process that compiles a block, with its compilers, and that of a process that serves.
PROCESS_BYTES = 2_000_000_000
SERVING_BYTES = 900_000_000
_FEW_MULTIPROCESSORS = 16


def choose_placement(settings: Settings, stage: str) -> Placement:
    wanted, gpus = settings.devices[stage], torch.cuda.device_count() if torch.cuda.is_available() else 0
    device, _, ordinal = (wanted if wanted != "auto" else "cuda" if gpus else "cpu").partition(":")
    if device == "cuda" and int(ordinal or 0) >= gpus:
        key, seen = settings.key(stage, "device"), f"only {gpus}, numbered from 0" if gpus else "no GPU"
        remedy = f"Use {key}={'cuda' if gpus else 'cpu'}, or run python -m runtime.doctor."
        raise StillframeError(f"{key}={wanted}, but torch sees {seen}. {remedy}")
    return Placement(device, int(ordinal or 0), choose_dtype(settings.dtype, device))


def count_gpus(first: Placement) -> int | None:
    """How many tensor-parallel ranks could have a GPU each, from this one on. None if they need none of their own."""
    return torch.cuda.device_count() - first.ordinal if first.device == "cuda" and not share_gpu() else None


def enter(placement: Placement) -> str:
    """Makes its GPU the one that `cuda` means on this thread, and returns the device's kind."""
    if placement.device == "cuda":
        torch.cuda.set_device(placement.ordinal)
    return placement.device


def timing_stream() -> torch.cuda.Stream:
    """A stream of the current GPU, which heeds `confinement`."""
    return _stream_of(torch.cuda.current_device())


@functools.cache
def _stream_of(ordinal: int) -> torch.cuda.Stream:
    torch.cuda.synchronize()  # Makes the GPU's context current on this thread.
    return torch.cuda.ExternalStream(require_driver(ordinal).create_stream())


def confine_torch(device: str) -> None:
    """Has this thread's work heed `confinement`."""
    if device == "cuda" and confinement():
        torch.cuda.set_stream(timing_stream())


def multiprocessors() -> int:
    """Those that kernels are tuned for."""
    return confinement() or torch.cuda.get_device_properties("cuda").multi_processor_count


def choose_dtype(wanted: str, device: str) -> str:
    """A CPU without BF16 instructions emulates them, several times slower than it runs FP32."""
    if wanted != "auto":
        return wanted
    if device == "cuda":
        return "float16"
    return "bfloat16" if re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", _cpuinfo()) else "float32"


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{read_processor()}, {torch.get_num_threads()} threads"


def check_memory(device: str, needed: int, remedy: str = "") -> None:
    """`needed` is the package's weights and working memory. Verification, which loads it, is a build's peak."""
    shared = device == "cpu" or is_jetson()
    # This process holds the same imports as a server would, and will have ended by then.
    host = available_bytes() + SERVING_BYTES
    budgets = [("memory", max(PROCESS_BYTES, SERVING_BYTES + needed * shared), host)]
    if not shared:
        budgets.append(("GPU memory", needed, torch.cuda.mem_get_info()[0]))
    for kind, size, free in budgets:
        if size > free:
            raise StillframeError(
                f"This build needs {gigabytes(size)} of {kind}, and {gigabytes(free)} is free. "
                "Stop other programs, or choose a smaller model, a 16-bit dtype or a smaller shapes.max_pixels."
                f"{remedy}"
            )


def check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StillframeError(
            f"This build needs {gigabytes(needed)} on the output's disk, and {gigabytes(free)} is free. "
            "Free some, or set output to a folder on another disk."
        )


def count_jobs(device: str) -> int:
    """How many blocks can be compiled in parallel, with one process's memory to spare."""
    free = available_bytes()
    if device == "cuda" and not is_jetson():
        free = min(free, torch.cuda.mem_get_info()[0])
    return max(1, min(len(os.sched_getaffinity(0)), free // PROCESS_BYTES - 1))


def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text()


def seconds_per_call(run: Callable[[], object], device: str, duration: float = 0.1, calls: int = 0) -> float:
    """The minimum of many runs, as other work and a cold clock only add time.

    On a GPU, it replays a CUDA graph of so many calls. By default that is four, which hide the launch, or one where
    calls are long, as another process's time slice would then fall into every replay.
    """
    run()
    times: list[float] = []
    if device == "cpu":
        deadline = time.perf_counter() + 10 * duration
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return min(times)

    calls = calls or (1 if multiprocessors() <= _FEW_MULTIPROCESSORS else 4)
    graph, stream = torch.cuda.CUDAGraph(), timing_stream()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            run()
    deadline = time.perf_counter() + duration
    while len(times) < 10 or time.perf_counter() < deadline:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(stream):
            begin.record()
            graph.replay()
            end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) / 1e3 / calls)
    return min(times)
