"""Measures the matrix-product rate, which bounds how fast any engine can answer on this machine."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runtime.board.cublas import open_product
from runtime.board.driver import CudaError, Driver

LARGE_GPU = 64  # multiprocessors; a smaller GPU is filled by matrices that take a quarter of the memory
_QUEUED = 10  # products between waits, so that a fast GPU never idles
_CHECKED = 64  # elements of the result


@dataclass(frozen=True)
class Rate:
    """The sustained rate of square matrix products on random data."""

    tflops: float
    size: int
    method: str


def measure_gpu_rate(driver: Driver, size: int | None = None, seconds: float = 1.5) -> Rate:
    """Times cuBLAS in FP16 for `seconds`, after as long a warm-up, because a Jetson's clocks take a second to ramp."""
    gpu = driver.describe()
    size = size or (8192 if gpu.multiprocessors >= LARGE_GPU else 4096)
    x, weight = (_random_matrix(size, seed).astype(np.float16) for seed in (0, 1))
    last_row = np.empty(size, np.float16)
    with driver.context(), open_product(gpu.cuda[0]) as multiply, contextlib.ExitStack() as stack:
        x_address, weight_address, out_address = (stack.enter_context(driver.allocate(x.nbytes)) for _ in range(3))
        driver.upload(x_address, x)
        driver.upload(weight_address, weight)

        def run() -> None:
            for _ in range(_QUEUED):
                multiply(x_address, weight_address, out_address, size)
            driver.synchronize()

        duration = _time(run, seconds) / _QUEUED
        driver.download(out_address + x.nbytes - last_row.nbytes, last_row)
    expected = weight[:_CHECKED].astype(np.float32) @ x[-1].astype(np.float32)
    if not np.allclose(last_row[:_CHECKED], expected, rtol=0.01, atol=0.01 * size**0.5):
        raise CudaError("cuBLAS returned a wrong product, so it does not suit this GPU or driver")
    return Rate(2 * size**3 / duration / 1e12, size, "cuBLAS, FP16 with FP32 accumulation")


def measure_cpu_rate(size: int = 2048, seconds: float = 0.5) -> Rate:
    """Times numpy in FP32 for `seconds`, after as long a warm-up."""
    x, weight = _random_matrix(size, 0), _random_matrix(size, 1)
    out = np.empty_like(x)
    duration = _time(lambda: np.matmul(x, weight.T, out=out), seconds)
    return Rate(2 * size**3 / duration / 1e12, size, "numpy on the CPU, FP32")


def _random_matrix(size: int, seed: int) -> NDArray[np.float32]:
    # Zeros would flatter the figure: they draw less power, so the clocks stay higher.
    return np.random.default_rng(seed).standard_normal((size, size), dtype=np.float32)


def _time(run: Callable[[], object], seconds: float) -> float:
    """The mean seconds of a run, after a warm-up."""
    run()  # loads the kernels, which may take longer than the whole warm-up
    _repeat(run, seconds)
    return _repeat(run, seconds)


def _repeat(run: Callable[[], object], seconds: float) -> float:
    start, runs = time.perf_counter(), 0
    while runs == 0 or time.perf_counter() - start < seconds:
        run()
        runs += 1
    return (time.perf_counter() - start) / runs
