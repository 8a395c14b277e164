"""The binding to the CUDA driver API. It uses ctypes, so it needs no package, only the driver's own `libcuda`."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from runtime.errors import StillframeError
from runtime.platform.system import Gpu


@dataclass(frozen=True)
class Out:
    """A parameter through which a function returns a value. `Driver.call` supplies it, and returns the value."""

    type: Any


_DEVICE = c_int  # CUdevice
_ADDRESS = c_uint64  # CUdeviceptr
_CONTEXT = _STREAM = _EVENT = _GRAPH = _GRAPH_EXEC = _NODE = _MODULE = _FUNCTION = _HOST = c_void_p

# Each function's parameters, by its exported symbol. A test compares them with cuda.h.
# cuda.h maps many names to a `_v2` symbol, and the bare one is then an older function, often with 32-bit sizes.
# Every symbol must exist from CUDA 12.6, which JetPack 6.2 has, to CUDA 13.
FUNCTIONS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, Out(c_char_p)],
    "cuDriverGetVersion": [Out(c_int)],
    # Devices and contexts
    "cuDeviceGet": [Out(_DEVICE), c_int],
    "cuDeviceGetName": [c_char_p, c_int, _DEVICE],
    "cuDeviceGetAttribute": [Out(c_int), c_int, _DEVICE],
    "cuDeviceTotalMem_v2": [Out(c_size_t), _DEVICE],
    "cuDevicePrimaryCtxGetState": [_DEVICE, Out(c_uint), Out(c_int)],
    "cuDevicePrimaryCtxRetain": [Out(_CONTEXT), _DEVICE],
    "cuDevicePrimaryCtxRelease_v2": [_DEVICE],
    "cuCtxPushCurrent_v2": [_CONTEXT],
    "cuCtxPopCurrent_v2": [Out(_CONTEXT)],
    "cuCtxSetCurrent": [_CONTEXT],
    "cuCtxGetDevice": [Out(_DEVICE)],
    "cuCtxSetLimit": [c_int, c_size_t],
    "cuCtxSynchronize": [],
    # Memory
    "cuMemGetInfo_v2": [Out(c_size_t), Out(c_size_t)],
    "cuMemAlloc_v2": [Out(_ADDRESS), c_size_t],
    "cuMemFree_v2": [_ADDRESS],
    "cuMemAllocHost_v2": [Out(_HOST), c_size_t],
    "cuMemFreeHost": [_HOST],
    "cuMemsetD8Async": [_ADDRESS, c_ubyte, c_size_t, _STREAM],
    "cuMemcpyHtoD_v2": [_ADDRESS, _HOST, c_size_t],
    "cuMemcpyDtoH_v2": [_HOST, _ADDRESS, c_size_t],
    "cuMemcpyHtoDAsync_v2": [_ADDRESS, _HOST, c_size_t, _STREAM],
    "cuMemcpyDtoHAsync_v2": [_HOST, _ADDRESS, c_size_t, _STREAM],
    "cuMemcpyDtoDAsync_v2": [_ADDRESS, _ADDRESS, c_size_t, _STREAM],
    # Streams and events
    "cuStreamCreate": [Out(_STREAM), c_uint],
    "cuStreamSynchronize": [_STREAM],
    "cuStreamDestroy_v2": [_STREAM],
    "cuEventCreate": [Out(_EVENT), c_uint],
    "cuEventRecord": [_EVENT, _STREAM],
    "cuEventQuery": [_EVENT],
    "cuEventSynchronize": [_EVENT],
    "cuEventElapsedTime": [Out(c_float), _EVENT, _EVENT],  # Its `_v2` came only with CUDA 12.8.
    "cuEventDestroy_v2": [_EVENT],
    # Graphs
    "cuStreamBeginCapture_v2": [_STREAM, c_int],
    "cuStreamEndCapture": [_STREAM, Out(_GRAPH)],
    "cuGraphInstantiateWithFlags": [Out(_GRAPH_EXEC), _GRAPH, c_uint64],
    "cuGraphUpload": [_GRAPH_EXEC, _STREAM],
    "cuGraphLaunch": [_GRAPH_EXEC, _STREAM],
    "cuGraphExecDestroy": [_GRAPH_EXEC],
    "cuGraphDestroy": [_GRAPH],
    "cuGraphGetNodes": [_GRAPH, _HOST, _HOST],
    "cuGraphGetEdges_v2": [_GRAPH, _HOST, _HOST, _HOST, _HOST],
    "cuGraphNodeGetType": [_NODE, Out(c_int)],
    "cuGraphKernelNodeGetParams_v2": [_NODE, _HOST],
    "cuGraphKernelNodeGetAttribute": [_NODE, c_int, _HOST],
    # Kernels
    "cuModuleLoadData": [Out(_MODULE), _HOST],
    "cuModuleGetFunction": [Out(_FUNCTION), _MODULE, c_char_p],
    "cuModuleUnload": [_MODULE],
    "cuFuncGetName": [Out(c_char_p), _FUNCTION],
    "cuFuncGetParamInfo": [_FUNCTION, c_size_t, Out(c_size_t), Out(c_size_t)],
    "cuFuncSetAttribute": [_FUNCTION, c_int, c_int],
    "cuLaunchKernelEx": [_HOST, _FUNCTION, _HOST, _HOST],
    # Green contexts
    "cuDeviceGetDevResource": [_DEVICE, _HOST, c_int],
    "cuDevSmResourceSplitByCount": [_HOST, _HOST, _HOST, _HOST, c_uint, c_uint],
    "cuDevResourceGenerateDesc": [Out(_HOST), _HOST, c_uint],
    "cuGreenCtxCreate": [Out(_CONTEXT), _HOST, _DEVICE, c_uint],
    "cuGreenCtxStreamCreate": [Out(_STREAM), _CONTEXT, c_uint, c_int],
}

CUDA_ERROR_NO_DEVICE = 100
CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEV_RESOURCE_TYPE_SM = 1
CU_EVENT_BLOCKING_SYNC = 1
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_GRAPH_NODE_TYPE_KERNEL = 0
CU_GREEN_CTX_DEFAULT_STREAM = 1
CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2
CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_LIMIT_STACK_SIZE = 0
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
CU_STREAM_NON_BLOCKING = 1

DEFAULT_SHARED_BYTES = 48 << 10
"""A kernel must opt in to more shared memory than this."""
CONFINE_VARIABLE = "STILLFRAME_MULTIPROCESSORS"
"""Confines this process's streams to so many multiprocessors. The benchmark and the compiler set it for their own."""


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))  # The id has four bytes, and then four of padding.


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("hStream", _STREAM),
        ("attrs", ctypes.POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


class KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("func", _FUNCTION),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("kernelParams", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", _CONTEXT),
    )


class DevResource(ctypes.Structure):
    _fields_ = (("header", c_uint64 * 12), ("smCount", c_uint), ("rest", c_uint * 11))


class CudaError(RuntimeError):
    """The CUDA driver or cuBLAS is missing, or failed a call. The message has CUDA's own name for the error."""


class NoGpuError(StillframeError):
    """No NVIDIA GPU can be used."""


class Driver:
    """The driver API, opened for one GPU. Get one from `open_driver` or `require_driver`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._functions: dict[str, Any] = {}
        self.device = 0
        """The GPU's CUdevice."""

    def call(self, name: str, *inputs: object) -> Any:
        """Calls one of `FUNCTIONS` without its `Out` parameters, and returns their values: one alone, or a tuple."""
        arguments, outputs = list(inputs), []
        for position, parameter in enumerate(FUNCTIONS[name]):
            if isinstance(parameter, Out):
                outputs.append(parameter.type())
                arguments.insert(position, ctypes.byref(outputs[-1]))
        if status := self.status(name, *arguments):
            error = c_char_p()
            self.status("cuGetErrorName", status, ctypes.byref(error))
            raise CudaError(f"{name} failed with {error.value.decode() if error.value else status}")
        values = tuple(output.value for output in outputs)
        return values[0] if len(values) == 1 else values

    def status(self, name: str, *arguments: object) -> int:
        """Calls one of `FUNCTIONS` with all its arguments, and returns its CUresult unchecked."""
        if name not in self._functions:  # Bound on first use, so that an old driver can still describe its GPU.
            if not (function := getattr(self._library, name, None)):
                raise CudaError(f"the driver is too old to have {name}")
            function.argtypes = [ctypes.POINTER(p.type) if isinstance(p, Out) else p for p in FUNCTIONS[name]]
            self._functions[name] = function
        return int(self._functions[name](*arguments))

    def describe(self) -> Gpu:
        """The GPU's name and size."""
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self.device)
        major = self.call("cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self.device)
        minor = self.call("cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self.device)
        multiprocessors = self.call("cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, self.device)
        memory = self.call("cuDeviceTotalMem_v2", self.device)
        cuda = self.call("cuDriverGetVersion")
        return Gpu(name.value.decode(), (major, minor), multiprocessors, memory, (cuda // 1000, cuda % 1000 // 10))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Makes the GPU's primary context current for the block. The methods below need a current context."""
        with contextlib.ExitStack() as stack:
            context = self.call("cuDevicePrimaryCtxRetain", self.device)
            stack.callback(self.call, "cuDevicePrimaryCtxRelease_v2", self.device)
            self.call("cuCtxPushCurrent_v2", context)
            stack.callback(self.call, "cuCtxPopCurrent_v2")
            yield

    @contextlib.contextmanager
    def allocate(self, size: int) -> Iterator[int]:
        """The address of `size` bytes on the GPU, which are freed when the block ends."""
        address = self.call("cuMemAlloc_v2", size)
        try:
            yield address
        finally:
            self.call("cuMemFree_v2", address)

    def free_bytes(self) -> int:
        """The free memory of the whole GPU."""
        return int(self.call("cuMemGetInfo_v2")[0])

    def create_stream(self) -> int:
        """A stream that does not synchronize with the default stream. If confined, it is a green context's."""
        if not (count := confinement()):
            return int(self.call("cuStreamCreate", CU_STREAM_NON_BLOCKING))
        whole, part, groups = DevResource(), DevResource(), c_uint(1)
        self.call("cuDeviceGetDevResource", self.device, ctypes.byref(whole), CU_DEV_RESOURCE_TYPE_SM)
        if count <= whole.smCount:
            self.call("cuDevSmResourceSplitByCount", *map(ctypes.byref, (part, groups, whole)), None, 0, count)
        if part.smCount != count:
            raise StillframeError(
                f"This GPU cannot set aside exactly {count} of its {whole.smCount} multiprocessors. "
                f"Ask for {part.smCount or 'fewer'}."
            )
        description = self.call("cuDevResourceGenerateDesc", ctypes.byref(part), 1)
        context = self.call("cuGreenCtxCreate", description, self.device, CU_GREEN_CTX_DEFAULT_STREAM)
        return int(self.call("cuGreenCtxStreamCreate", context, CU_STREAM_NON_BLOCKING, 0))


def confinement() -> int:
    """How many multiprocessors this process's streams run on, or 0 for all."""
    return int(os.environ.get(CONFINE_VARIABLE) or 0)


def open_driver(ordinal: int = 0) -> Driver | None:
    """The driver for a GPU, or None on a machine with no driver or no GPU. Raises CudaError if it does not start."""
    try:
        driver = Driver(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return None
    if driver.status("cuInit", 0) == CUDA_ERROR_NO_DEVICE:
        return None
    driver.call("cuInit", 0)  # Raises any other failure.
    driver.device = driver.call("cuDeviceGet", ordinal)
    return driver


def require_driver(ordinal: int = 0) -> Driver:
    """The driver for a GPU. Raises NoGpuError if that GPU cannot be used, whatever the cause."""
    with contextlib.suppress(CudaError):
        if driver := open_driver(ordinal):
            return driver
    raise NoGpuError


def current_gpu() -> Gpu:
    """The GPU of this thread's current context, or the first if it has none."""
    driver = require_driver()
    with contextlib.suppress(CudaError):
        driver.device = driver.call("cuCtxGetDevice")
    return driver.describe()
