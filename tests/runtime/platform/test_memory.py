import platform
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.platform.memory import Memory, available_bytes, page_cache_crowds_gpu, read_memory
from tests.support.boards import DESKTOP, MEMINFO, ORIN_NANO, meminfo, write_files


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_threads_share_one_heap():
    code = """
import ctypes, threading
from runtime.platform.memory import reduce_overhead
reduce_overhead()
thread = threading.Thread(target=bytearray, args=(100_000,))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], capture_output=True, check=True)
    assert run.stderr.count(b"Arena") == 1


def test_available_memory_includes_the_page_cache(tmp_path):
    memory = read_memory(write_files(tmp_path, DESKTOP))
    assert memory == Memory(total=32_000_000 * 1024, available=30_000_000 * 1024, free=2_000_000 * 1024)


def test_memory_is_known_without_proc(tmp_path):
    memory = read_memory(tmp_path)
    assert 0 < memory.available <= memory.total


def v2(path, limit, used=300):
    stat = f"anon {used}\nfile 500\nshmem 100\n"
    return {f"sys/fs/cgroup/{path}/memory.max": f"{limit}\n", f"sys/fs/cgroup/{path}/memory.stat": stat}


def v1(path, limit):
    folder, stat = f"sys/fs/cgroup/memory/{path}", "rss 1\ntotal_cache 500\ntotal_rss 300\ntotal_shmem 100\n"
    return {f"{folder}/memory.limit_in_bytes": f"{limit}\n", f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        pytest.param("0::/", v2(".", 1000), 600, id="a container"),
        pytest.param(None, v2(".", 1000), 600, id="no membership file"),
        pytest.param("0::/docker/abc", v2(".", 1000), 600, id="a container that is shown the host's path"),
        pytest.param("0::/a.slice/b", v2("a.slice/b", 1000) | v2("a.slice", "max"), 600, id="a service"),
        pytest.param("0::/a.slice/b", v2("a.slice/b", 1000) | v2("a.slice", 2000, 1700), 200, id="a fuller parent"),
        pytest.param("0::/a", v2("a", 350), 0, id="over the limit"),
        pytest.param("0::/a", v2("a", "max") | v2("b", 1000), 30_000_000 * 1024, id="another's limit"),
        pytest.param("5:cpu:/\n4:memory:/a/b\n0::/", v1("a/b", 2**63 - 4096) | v1("a", 1000), 600, id="cgroup v1"),
    ],
)
def test_a_cgroups_limit_bounds_what_is_available_and_page_cache_is_free(tmp_path, membership, limits, expected):
    assert available_bytes(write_files(tmp_path, {**DESKTOP, "proc/self/cgroup": membership, **limits})) == expected


@pytest.mark.parametrize(
    ("board", "free", "crowded"), [(ORIN_NANO, 500_000, True), (ORIN_NANO, 3_000_000, False), (DESKTOP, 500_000, False)]
)
def test_the_page_cache_crowds_only_a_jetsons_gpu_and_only_when_little_else_is_free(tmp_path, board, free, crowded):
    assert page_cache_crowds_gpu(write_files(tmp_path, {**board, MEMINFO: meminfo(6_000_000, free)})) == crowded
