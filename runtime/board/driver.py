"""The few calls of NVIDIA's driver that describe and time a GPU, through ctypes, so that no package is needed."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from runtime.errors import StillframeError

# The names without `_v2` are older functions that take 32-bit addresses.
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxSynchronize": [],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
}
_NO_DEVICE = 100
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


class CudaError(StillframeError):
    """NVIDIA's driver or cuBLAS is missing or refused a call."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int
    cuda: tuple[int, int]
    """The newest CUDA that the driver supports."""


class Driver:
    """One GPU's driver. `open_driver` makes one."""

    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self._library = library
        self._call("cuInit", 0)
        self._device = self._query("cuDeviceGet", c_int, ordinal)

    def describe(self) -> Gpu:
        """The GPU's name and size."""
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._device)
        major, minor, multiprocessors = (
            self._query("cuDeviceGetAttribute", c_int, attribute, self._device)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT)
        )
        memory = self._query("cuDeviceTotalMem_v2", c_size_t, self._device)
        cuda = self._query("cuDriverGetVersion", c_int)
        return Gpu(name.value.decode(), (major, minor), multiprocessors, memory, (cuda // 1000, cuda % 1000 // 10))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Makes the GPU's primary context current, which the methods below and cuBLAS need."""
        with contextlib.ExitStack() as stack:
            context = self._query("cuDevicePrimaryCtxRetain", c_void_p, self._device)
            stack.callback(self._call, "cuDevicePrimaryCtxRelease_v2", self._device)
            self._call("cuCtxPushCurrent_v2", context)
            stack.callback(self._query, "cuCtxPopCurrent_v2", c_void_p)
            yield

    @contextlib.contextmanager
    def allocate(self, size: int) -> Iterator[int]:
        """The address of `size` bytes on the GPU."""
        address = self._query("cuMemAlloc_v2", c_uint64, size)
        try:
            yield address
        finally:
            self._call("cuMemFree_v2", address)

    def free_bytes(self) -> int:
        """Of the whole GPU."""
        return self._query("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copies a contiguous array to the GPU."""
        self._call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        """Fills a contiguous array from the GPU."""
        self._call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        """Waits for the GPU's work."""
        self._call("cuCtxSynchronize")

    def _query(self, name: str, kind: Any, *arguments: object) -> int:
        result = kind()
        self._call(name, byref(result), *arguments)
        return int(result.value)

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            error = c_char_p()
            self._library.cuGetErrorName(status, byref(error))
            raise CudaError(f"{name} failed with {error.value.decode() if error.value else status}")


def open_driver(ordinal: int = 0) -> Driver | None:
    """The driver, or None on a machine that has none or shows it no GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    for name, arguments in _SIGNATURES.items():
        if not hasattr(library, name):
            raise CudaError(f"the driver is too old to have {name}")
        getattr(library, name).argtypes = arguments
    return None if library.cuInit(0) == _NO_DEVICE else Driver(library, ordinal)
