"""The CUDA driver's API through `cuda-bindings`, with its status codes turned into exceptions."""

from typing import Any

from cuda.bindings import driver

from runtime.backends import NoGpuError


def call(function: str, *arguments: Any) -> Any:
    """Calls a driver function, and returns its one result or a tuple of them."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def find_gpu(ordinal: int) -> Any:
    try:
        call("cuInit", 0)
        return call("cuDeviceGet", ordinal)
    except RuntimeError:  # Also what the bindings raise when there is no driver to load.
        raise NoGpuError from None


def gpu_name() -> str:
    """Of this thread's current GPU, or the first if it has none."""
    first, (status, current) = find_gpu(0), driver.cuCtxGetDevice()
    name: bytes = call("cuDeviceGetName", 128, current if status == driver.CUresult.CUDA_SUCCESS else first)
    return name.split(b"\0")[0].decode()
