"""A driver and a cuBLAS that run on the host. They are C callbacks, so arguments cross ctypes as with the real ones."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

NO_DEVICE, OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN = 100, 2, 201, 999
_ERRORS = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY", UNKNOWN: b"CUDA_ERROR_UNKNOWN"}
_CONTEXT, _HANDLE = 0x7F00_0000_1000, 0x7F00_0000_2000  # wider than an int, to catch truncation
_MEMORY = 7_990_000_000
_MATRIX = (c_void_p, c_int, c_int)


class FakeCuda:
    """An Orin Nano with CUDA 12.6. `load` stands in for `ctypes.CDLL`."""

    def __init__(self) -> None:
        self.init_status = 0
        self.allocations_left = 3
        self.miscalculates = False
        self.cublas_names = {"libcublas.so.12", "libcublasLt.so.12"}
        self.loaded: list[str] = []
        self.buffers: dict[int, ctypes.Array] = {}
        self.contexts: list[int] = []
        self.products = 0

    def load(self, name: str) -> SimpleNamespace:
        if name != "libcuda.so.1" and name not in self.cublas_names:
            raise OSError(f"{name}: cannot open shared object file")
        self.loaded.append(name)
        functions = self._driver() if name == "libcuda.so.1" else self._cublas()
        return SimpleNamespace(**{key: _export(*value) for key, value in functions.items()})

    def _driver(self) -> dict:
        attributes = {16: 8, 75: 8, 76: 7}
        return {
            "cuInit": (lambda _: self.init_status, c_uint),
            "cuGetErrorName": (lambda status, out: _put(out, _ERRORS.get(status)), c_int, POINTER(c_char_p)),
            "cuDriverGetVersion": (lambda out: _put(out, 12060), POINTER(c_int)),
            "cuDeviceGet": (_put, POINTER(c_int), c_int),
            "cuDeviceGetName": (lambda out, *_: _copy(out, b"Orin\0", 5), c_void_p, c_int, c_int),
            "cuDeviceGetAttribute": (lambda out, key, _: _put(out, attributes[key]), POINTER(c_int), c_int, c_int),
            "cuDeviceTotalMem_v2": (lambda out, _: _put(out, _MEMORY), POINTER(c_size_t), c_int),
            "cuDevicePrimaryCtxRetain": (lambda out, _: _put(out, _CONTEXT), POINTER(c_void_p), c_int),
            "cuDevicePrimaryCtxRelease_v2": (lambda _: 0, c_int),
            "cuCtxPushCurrent_v2": (self.contexts.append, c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: _put(out, self.contexts.pop()), POINTER(c_void_p)),
            "cuCtxSynchronize": (lambda: 0,),
            "cuMemGetInfo_v2": (self._memory, POINTER(c_size_t), POINTER(c_size_t)),
            "cuMemAlloc_v2": (self._allocate, POINTER(c_uint64), c_size_t),
            "cuMemFree_v2": (self.buffers.__delitem__, c_uint64),
            "cuMemcpyHtoD_v2": (_copy, c_uint64, c_void_p, c_size_t),
            "cuMemcpyDtoH_v2": (_copy, c_void_p, c_uint64, c_size_t),
        }

    def _cublas(self) -> dict:
        scale = POINTER(c_float)
        gemm = (c_void_p, *[c_int] * 5, scale, *_MATRIX, *_MATRIX, scale, *_MATRIX, c_int, c_int)
        return {
            "cublasCreate_v2": (lambda out: _put(out, _HANDLE), POINTER(c_void_p)),
            "cublasDestroy_v2": (lambda _: 0, c_void_p),
            "cublasGemmEx": (self._gemm, *gemm),
        }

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
        buffer = ctypes.create_string_buffer(size)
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
        out[:] = 0 if self.miscalculates else alpha[0] * left @ right + beta[0] * out
        self.products += 1
        return 0

    def _matrix(self, address: int, stride: int, flipped: bool) -> np.ndarray:
        columns = np.frombuffer(self.buffers[address], np.float16).reshape(-1, stride)
        return columns if flipped else columns.T


def _export(function, *signature):
    callback = CFUNCTYPE(c_int, *signature)(lambda *arguments: function(*arguments) or 0)
    callback.argtypes = None  # as in a freshly loaded library, whose caller must declare them
    return callback


def _put(out, value) -> None:
    out[0] = value


def _copy(target, source, size) -> None:
    ctypes.memmove(target, source, size)
