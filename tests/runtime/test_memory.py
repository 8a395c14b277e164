import platform
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.memory import available_bytes


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_threads_share_one_heap():
    code = """
import ctypes, threading
from runtime.memory import share_one_heap
share_one_heap()
thread = threading.Thread(target=bytearray, args=(100_000,))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert run.stderr.count(b"Arena") == 1


def test_a_containers_limit_bounds_what_is_available_and_its_page_cache_counts_as_free(tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    assert available_bytes(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert available_bytes(tmp_path) > 1000
