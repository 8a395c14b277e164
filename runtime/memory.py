"""How much host memory is there to take, and giving back what is no longer used."""

import ctypes
import gc
import mmap
import re
from pathlib import Path

import psutil

_LARGE_MAPPING = 16 << 20
_M_ARENA_MAX = -8


def available_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """MemAvailable, which counts the page cache as free, or what a container's limit leaves if that is less."""
    available = int(psutil.virtual_memory().available)
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]) - int(usage["shmem"]))
    except (OSError, ValueError, KeyError):  # No container, or no limit.
        return available


def trim() -> None:
    """Returns freed memory to the system. glibc keeps it otherwise, and loading frees a few hundred megabytes."""
    gc.collect()
    if release := getattr(ctypes.CDLL(None), "malloc_trim", None):
        release(0)


def unmap_idle_code() -> None:
    """Lets go of the libraries' pages, most of which only loading reads. Those that requests read come back.

    They stay in the page cache, where a Jetson's GPU can claim them more readily than while they are mapped.
    """
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    pattern = r"^(\w+)-(\w+) r-[-x]p .* /.*\.so[.\d]*\n(?:[A-Z].*\n)*?Anonymous: +(\d+)"
    for start, end, written in re.findall(pattern, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE):
        size = int(end, 16) - int(start, 16)
        if size >= _LARGE_MAPPING and written == "0":  # Pages that the loader relocated exist nowhere else.
            advise(int(start, 16), size, mmap.MADV_DONTNEED)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def share_one_heap() -> None:
    """Call before starting threads. glibc gives each a heap of its own otherwise, which keeps what that one freed."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)
