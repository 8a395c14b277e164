"""A driver and a cuBLAS that run on the host. They are C callbacks, so arguments cross ctypes as with the real ones."""

import ctypes
import functools
import itertools
from collections import deque
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

NO_DEVICE, OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN = 100, 2, 201, 999
_INVALID_DEVICE, _INVALID_HANDLE, _NOT_READY = 101, 400, 600
_ERRORS = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY", UNKNOWN: b"CUDA_ERROR_UNKNOWN"}
_CONTEXT, _HANDLE = 0x7F00_0000_1000, 0x7F00_0000_2000  # wider than an int, to catch truncation
_MEMORY = 7_990_000_000
_MATRIX = (c_void_p, c_int, c_int)


class FakeCuda:
    """An Orin Nano with CUDA 12.6. `load` stands in for `ctypes.CDLL`.

    A stream does its work only when the host waits for it, and each piece takes a millisecond.
    """

    def __init__(self) -> None:
        self.init_status = 0
        self.allocations_left = 3
        self.miscalculates = False
        self.cublas_names = {"libcublas.so.12", "libcublasLt.so.12"}
        self.loaded: list[str] = []
        self.buffers: dict[int, ctypes.Array] = {}
        self.contexts: list[int] = []
        self.context_active = False
        self.limits: dict[int, int] = {}
        self.products = 0
        self.gpus = [b"Orin"]
        self.streams: dict[int, deque] = {}
        self.events: dict[int, int | None] = {}
        """The time at which each was reached."""
        self.graphs: dict[int, list] = {}
        self.executables: dict[int, list] = {}
        self._capturing: dict[int, list] = {}
        self._handles = itertools.count(_HANDLE + 1)
        self._milliseconds = 0

    def enqueue(self, stream: int, work, *arguments) -> None:
        """Adds work to a stream, or to the graph that it is capturing."""
        self._capturing.get(stream, self.streams[stream]).append(functools.partial(work, *arguments))

    def load(self, name: str) -> SimpleNamespace:
        if name != "libcuda.so.1" and name not in self.cublas_names:
            raise OSError(f"{name}: cannot open shared object file")
        self.loaded.append(name)
        functions = self._driver() if name == "libcuda.so.1" else self._cublas()
        return SimpleNamespace(**{key: _export(*value) for key, value in functions.items()})

    def _driver(self) -> dict:
        attributes, handle = {16: 8, 75: 8, 76: 7}, POINTER(c_void_p)
        return {
            "cuInit": (lambda _: self.init_status, c_uint),
            "cuGetErrorName": (lambda status, out: _put(out, _ERRORS.get(status)), c_int, POINTER(c_char_p)),
            "cuDriverGetVersion": (lambda out: _put(out, 12060), POINTER(c_int)),
            "cuDeviceGet": (self._device, POINTER(c_int), c_int),
            "cuDeviceGetName": (
                lambda out, _, n: _copy(out, self.gpus[n], len(self.gpus[n]) + 1),
                c_void_p,
                c_int,
                c_int,
            ),
            "cuDeviceGetAttribute": (lambda out, key, _: _put(out, attributes[key]), POINTER(c_int), c_int, c_int),
            "cuDeviceTotalMem_v2": (lambda out, _: _put(out, _MEMORY), POINTER(c_size_t), c_int),
            "cuDevicePrimaryCtxGetState": (
                lambda _, flags, active: _put(active, self.context_active),
                c_int,
                POINTER(c_uint),
                POINTER(c_int),
            ),
            "cuCtxSetLimit": (self.limits.__setitem__, c_int, c_size_t),
            "cuDevicePrimaryCtxRetain": (lambda out, n: _put(out, _CONTEXT + n), POINTER(c_void_p), c_int),
            "cuDevicePrimaryCtxRelease_v2": (lambda _: 0, c_int),
            "cuCtxPushCurrent_v2": (self.contexts.append, c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: _put(out, self.contexts.pop()), POINTER(c_void_p)),
            "cuCtxSetCurrent": (self._set_context, c_void_p),
            "cuCtxGetDevice": (self._current_device, POINTER(c_int)),
            "cuCtxSynchronize": (lambda: 0,),
            "cuMemGetInfo_v2": (self._memory, POINTER(c_size_t), POINTER(c_size_t)),
            "cuMemAlloc_v2": (self._allocate, POINTER(c_uint64), c_size_t),
            "cuMemFree_v2": (self.buffers.__delitem__, c_uint64),
            "cuMemcpyHtoD_v2": (_copy, c_uint64, c_void_p, c_size_t),
            "cuMemcpyDtoH_v2": (_copy, c_void_p, c_uint64, c_size_t),
            "cuMemAllocHost_v2": (self._allocate, POINTER(c_void_p), c_size_t),
            "cuMemFreeHost": (self.buffers.__delitem__, c_void_p),
            "cuMemsetD8Async": (self._async(ctypes.memset), c_uint64, c_ubyte, c_size_t, c_void_p),
            "cuMemcpyHtoDAsync_v2": (self._async(_copy), c_uint64, c_void_p, c_size_t, c_void_p),
            "cuMemcpyDtoHAsync_v2": (self._async(_copy), c_void_p, c_uint64, c_size_t, c_void_p),
            "cuMemcpyDtoDAsync_v2": (self._async(_copy), c_uint64, c_uint64, c_size_t, c_void_p),
            "cuStreamCreate": (lambda out, _: self._create(out, self.streams, deque()), handle, c_uint),
            "cuStreamSynchronize": (self._drain, c_void_p),
            "cuStreamDestroy_v2": (self.streams.__delitem__, c_void_p),
            "cuEventCreate": (lambda out, _: self._create(out, self.events, None), handle, c_uint),
            "cuEventRecord": (self._record, c_void_p, c_void_p),
            "cuEventQuery": (lambda event: _NOT_READY if self.events[event] is None else 0, c_void_p),
            "cuEventSynchronize": (self._wait, c_void_p),
            "cuEventElapsedTime": (self._elapsed, POINTER(c_float), c_void_p, c_void_p),
            "cuEventDestroy_v2": (self.events.__delitem__, c_void_p),
            "cuStreamBeginCapture_v2": (lambda stream, _: self._capturing.update({stream: []}), c_void_p, c_int),
            "cuStreamEndCapture": (self._end_capture, c_void_p, handle),
            "cuGraphInstantiateWithFlags": (self._instantiate, handle, c_void_p, c_uint64),
            "cuGraphUpload": (lambda *_: 0, c_void_p, c_void_p),
            "cuGraphLaunch": (lambda graph, on: self.streams[on].extend(self.executables[graph]), c_void_p, c_void_p),
            "cuGraphExecDestroy": (self.executables.__delitem__, c_void_p),
            "cuGraphDestroy": (self.graphs.__delitem__, c_void_p),
        }

    def _cublas(self) -> dict:
        scale = POINTER(c_float)
        gemm = (c_void_p, *[c_int] * 5, scale, *_MATRIX, *_MATRIX, scale, *_MATRIX, c_int, c_int)
        return {
            "cublasCreate_v2": (lambda out: _put(out, _HANDLE), POINTER(c_void_p)),
            "cublasDestroy_v2": (lambda _: 0, c_void_p),
            "cublasGemmEx": (self._gemm, *gemm),
        }

    def _device(self, out, ordinal):
        return _put(out, ordinal) if ordinal < len(self.gpus) else _INVALID_DEVICE

    def _set_context(self, context) -> None:
        self.contexts[-1:] = [context]

    def _current_device(self, out):
        return _put(out, self.contexts[-1] - _CONTEXT) if self.contexts else INVALID_CONTEXT

    def _create(self, out, table, value) -> None:
        out[0] = next(self._handles)
        table[out[0]] = value

    def _async(self, work):
        return lambda *arguments: self.enqueue(arguments[-1], work, *arguments[:-1])

    def _drain(self, stream, until=lambda: False) -> None:
        while self.streams[stream] and not until():
            self.streams[stream].popleft()()
            self._milliseconds += 1

    def _record(self, event, stream) -> None:
        self.events[event] = None
        self.enqueue(stream, lambda: self.events.update({event: self._milliseconds}))

    def _wait(self, event) -> None:
        for stream in self.streams:
            self._drain(stream, lambda: self.events[event] is not None)

    def _elapsed(self, out, start, end):
        times = self.events[start], self.events[end]
        return _NOT_READY if None in times else _put(out, times[1] - times[0])

    def _end_capture(self, stream, out) -> None:
        self._create(out, self.graphs, self._capturing.pop(stream))

    def _instantiate(self, out, graph, _) -> None:
        self._create(out, self.executables, self.graphs[graph])

    def _memory(self, free, total) -> int:
        if self.contexts != [_CONTEXT]:
            return INVALID_CONTEXT
        free[0], total[0] = _MEMORY - sum(map(len, self.buffers.values())), _MEMORY
        return 0

    def _allocate(self, out, size) -> int:
        if self.contexts != [_CONTEXT]:
            return INVALID_CONTEXT
        if not self.allocations_left:
            return OUT_OF_MEMORY
        self.allocations_left -= 1
        buffer = ctypes.create_string_buffer(b"\xff" * size, size)
        out[0] = ctypes.addressof(buffer)
        self.buffers[out[0]] = buffer
        return 0

    def _gemm(self, handle, flip_a, flip_b, m, n, k, alpha, *rest) -> int:
        a, a_type, a_stride, b, b_type, b_stride, beta, c, c_type, c_stride, accumulator, algorithm = rest
        if (handle, a_type, b_type, c_type, accumulator, algorithm) != (_HANDLE, 2, 2, 2, 68, -1):
            return 7
        left = self._matrix(a, a_stride, flip_a)[:m, :k].astype(np.float32)
        right = self._matrix(b, b_stride, flip_b)[:k, :n].astype(np.float32)
        out = self._matrix(c, c_stride, False)[:m, :n]
        out[:] = 0 if self.miscalculates else alpha[0] * left @ right + (beta[0] * out if beta[0] else 0)
        self.products += 1
        return 0

    def _matrix(self, address: int, stride: int, flipped: bool) -> np.ndarray:
        columns = np.frombuffer(self.buffers[address], np.float16).reshape(-1, stride)
        return columns if flipped else columns.T


def _export(function, *signature):
    def checked(*arguments):
        try:
            return function(*arguments) or 0
        except LookupError:  # ctypes would only print it, and return any status.
            return _INVALID_HANDLE

    callback = CFUNCTYPE(c_int, *signature)(checked)
    callback.argtypes = None  # as in a freshly loaded library, whose caller must declare them
    return callback


def _put(out, value) -> None:
    out[0] = value


def _copy(target, source, size) -> None:
    ctypes.memmove(target, source, size)
