"""Settles the device and the type, and refuses a build that cannot fit."""

import os
import re
import shutil
from pathlib import Path

import torch

from compile.settings import Settings
from runtime.board.system import is_jetson, read_processor
from runtime.errors import StillframeError
from runtime.memory import available_bytes, gigabytes
from runtime.package.manifest import Site

# A process that lowers a block, with its compilers, at its peak. One that serves takes under half.
PROCESS_BYTES = 2_000_000_000
SERVING_BYTES = 900_000_000


def choose_site(settings: Settings, stage: str) -> Site:
    wanted, gpus = settings.devices[stage], torch.cuda.device_count() if torch.cuda.is_available() else 0
    device, _, ordinal = (wanted if wanted != "auto" else "cuda" if gpus else "cpu").partition(":")
    if device == "cuda" and int(ordinal or 0) >= gpus:
        key, seen = settings.key(stage, "device"), f"only {gpus}, numbered from 0" if gpus else "no GPU"
        remedy = f"Use {key}={'cuda' if gpus else 'cpu'}, or run python -m runtime.doctor."
        raise StillframeError(f"{key}={wanted}, but torch sees {seen}. {remedy}")
    return Site(device, int(ordinal or 0), choose_dtype(settings.dtype, device))


def enter(site: Site) -> str:
    """Makes its GPU the one that `cuda` means on this thread, and returns the device's kind."""
    if site.device == "cuda":
        torch.cuda.set_device(site.ordinal)
    return site.device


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
    # This process has imported what serving would, and will have ended by then.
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
    """How many blocks can be lowered side by side, with a process's worth of memory to spare."""
    free = available_bytes()
    if device == "cuda" and not is_jetson():
        free = min(free, torch.cuda.mem_get_info()[0])
    return max(1, min(len(os.sched_getaffinity(0)), free // PROCESS_BYTES - 1))


def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text()
