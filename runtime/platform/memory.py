"""Host memory: how much is available, and returning what is no longer used to the system."""

import ctypes
import gc
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from runtime.platform.system import ROOT, is_jetson, read_number, read_text

_LARGE_MAPPING = 16 << 20
_M_ARENA_MAX = -8
_GPU_RESERVE = 1 << 30
# For cgroup v2 and v1: the line of /proc/self/cgroup, the mount, the limit, and the usage that cannot be reclaimed.
_CGROUP_VERSIONS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


@dataclass(frozen=True)
class Memory:
    """Host memory in bytes. A Jetson's GPU has no other."""

    total: int
    available: int
    """What a new process can have, the page cache included."""
    free: int
    """What nothing uses, not even the page cache. CUDA reports this figure on a Jetson."""


def read_memory(root: Path = ROOT) -> Memory:
    """The host's memory now."""
    kibibytes = dict(re.findall(r"^(\w+): +(\d+) kB", read_text(root / "proc/meminfo") or "", re.MULTILINE))
    if "MemAvailable" in kibibytes:
        return Memory(*(int(kibibytes[key]) * 1024 for key in ("MemTotal", "MemAvailable", "MemFree")))
    memory = psutil.virtual_memory()
    return Memory(memory.total, memory.available, memory.free)


def available_bytes(root: Path = ROOT) -> int:
    """What this process can still allocate: MemAvailable, or less under a cgroup's limit. Page cache counts as free."""
    return max(0, min([read_memory(root).available, *_cgroup_headroom(root)]))


def data_headroom() -> int:
    """What `ulimit -d`, or systemd's `LimitDATA`, leaves this process."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(0, limit - psutil.Process().memory_info().data)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """What each limit leaves, for the process's own cgroup and its ancestors, as a container or systemd sets them."""
    memberships = read_text(root / "proc/self/cgroup") or ""
    for pattern, mount, limit_file, counters in _CGROUP_VERSIONS:
        found = re.search(pattern, memberships, re.MULTILINE)
        own = Path(found[1] if found else "")
        # A container may see only its own cgroup, at the top of the mount, under a path that is the host's.
        for folder in (root / mount / group for group in (own, *own.parents)):
            if (limit := read_number(folder / limit_file)) is not None:
                usage = dict(line.split() for line in (read_text(folder / "memory.stat") or "").splitlines())
                yield limit - sum(int(usage.get(counter, 0)) for counter in counters)


def gigabytes(size: float) -> str:
    """A size for a message, in GB or, if small, in MB."""
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def page_cache_crowds_gpu(root: Path = ROOT) -> bool:
    """Whether this is a Jetson with little memory outside the page cache, which its GPU cannot always reclaim."""
    return is_jetson(root) and read_memory(root).free < _GPU_RESERVE


def drop_page_cache(path: Path, start: int = 0, length: int = 0) -> None:
    """Evicts a file, or a range of its bytes, from the page cache. Pages that a process has mapped stay."""
    with path.open("rb") as file:
        with suppress(OSError):  # A read-only file system may refuse, and has nothing to write.
            os.fdatasync(file)  # Pages that are yet to be written would stay too.
        os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def trim() -> None:
    """Returns freed memory to the system. glibc keeps it otherwise, and loading frees a few hundred megabytes."""
    gc.collect()
    if release := getattr(ctypes.CDLL(None), "malloc_trim", None):
        release(0)


def unmap_idle_code() -> None:
    """Unmaps large shared libraries' clean pages, most of which only loading reads. Those in use fault back in.

    They stay in the page cache, where a Jetson's GPU can claim them more readily than while they are mapped.
    """
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    pattern = r"^(\w+)-(\w+) r-[-x]p .* /.*\.so[.\d]*\n(?:[A-Z].*\n)*?Anonymous: +(\d+)"
    for start, end, written in re.findall(pattern, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE):
        size = int(end, 16) - int(start, 16)
        if size >= _LARGE_MAPPING and written == "0":  # Pages that the loader relocated exist nowhere else.
            advise(int(start, 16), size, mmap.MADV_DONTNEED)


def reduce_overhead() -> None:
    """Call it before CUDA or any thread starts, and only in a process that is ours."""
    # One hardware queue in place of eight saves 47 MiB. An engine uses one stream.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)  # Or each thread would keep what it freed in a malloc arena of its own.
