import platform
import subprocess
import sys
from pathlib import Path

import pytest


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
