"""A GPU through the CUDA driver alone, for packages whose kernels need no torch, such as TensorRT's plans."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from runtime.device.arena import plan_arena
from runtime.device.backends import PointerKernel
from runtime.device.driver import (
    CU_EVENT_BLOCKING_SYNC,
    CU_LIMIT_STACK_SIZE,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    CUDA_ERROR_NOT_READY,
    Driver,
    require_driver,
)
from runtime.device.interface import Event, Pointer, Replay, Storage
from runtime.package.manifest import Call, Program
from runtime.platform import memory
from runtime.platform.system import is_jetson


class _Event:
    """A CUDA event, recorded now. Its handle comes from `pool`, and goes back there to be used again."""

    def __init__(self, driver: Driver, stream: int, pool: list[int]) -> None:
        self._driver, self._pool = driver, pool
        # A blocking wait sleeps, which leaves the CPU core free to decode the next frame.
        self.handle = pool.pop() if pool else driver.call("cuEventCreate", CU_EVENT_BLOCKING_SYNC)
        driver.call("cuEventRecord", self.handle, stream)

    def query(self) -> bool:
        return self._driver.status("cuEventQuery", self.handle) != CUDA_ERROR_NOT_READY  # `wait` raises a failure.

    def wait(self) -> None:
        self._driver.call("cuEventSynchronize", self.handle)

    def elapsed_since(self, earlier: "_Event") -> float:
        return float(self._driver.call("cuEventElapsedTime", earlier.handle, self.handle)) / 1e3

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._pool.append(self.handle)


class CudaDevice:
    """A `Device` in which each program is a CUDA graph, and all share one arena. Use it on the thread that made it."""

    def __init__(self, ordinal: int = 0) -> None:
        self._driver = require_driver(ordinal)
        self._call = self._driver.call
        self._owned = ExitStack()
        _, shared = self._call("cuDevicePrimaryCtxGetState", self._driver.device)
        # TensorRT uses the primary context. We keep it for the life of the process, as the CUDA runtime does.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._driver.device)
        self.activate()
        if not shared:
            # A context reserves 1 KiB of stack for every thread that the GPU can hold, which is 264 MiB of an H200.
            # The driver grows it again for a kernel that needs some.
            self._call("cuCtxSetLimit", CU_LIMIT_STACK_SIZE, 0)
        self._stream = self._driver.create_stream()
        self._owned.callback(self._call, "cuStreamDestroy_v2", self._stream)
        self._event_pool: list[int] = []

    def activate(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        return memory.available_bytes() if is_jetson() else self._driver.free_bytes()

    def allocate(self, size: int) -> Pointer:
        address = self._call("cuMemAlloc_v2", max(size, 1))
        self._owned.callback(self._call, "cuMemFree_v2", address)
        self._call("cuMemsetD8Async", address, 0, size, self._stream)
        return Pointer(address)

    def staging(self, size: int) -> np.ndarray:
        address = self._call("cuMemAllocHost_v2", max(size, 1))
        self._owned.callback(self._call, "cuMemFreeHost", address)
        pinned: Any = (ctypes.c_uint8 * size).from_address(address)  # Older numpy's types refuse a ctypes array.
        return np.frombuffer(pinned, np.uint8)

    def upload(self, pointer: Pointer, staged: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync_v2", _address(pointer), staged.ctypes.data, len(staged), self._stream)

    def download(self, staged: np.ndarray, pointer: Pointer) -> None:
        self._call("cuMemcpyDtoHAsync_v2", staged.ctypes.data, _address(pointer), len(staged), self._stream)

    def copy(self, target: Pointer, source: Pointer, size: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", _address(target), _address(source), size, self._stream)

    def record_event(self) -> Event:
        return _Event(self._driver, self._stream, self._event_pool)

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        plans = [plan_arena(program) for program in programs]
        # A program's scratch memory follows its values, so the arena is only as large as the largest program needs.
        ends = [
            size + max(scratch for _, _, scratch in _prepared(program.first_calls(), storage))
            for program, (_, size) in zip(programs, plans, strict=True)
        ]
        arena = self.allocate(max(ends))
        return [
            self._graph(program, storage, {name: arena.at(offset) for name, offset in offsets.items()}, arena.at(size))
            for program, (offsets, size) in zip(programs, plans, strict=True)
        ]

    def close(self) -> None:
        self._call("cuStreamSynchronize", self._stream)
        memory.trim()  # Collects garbage, which returns the last events to the pool.
        while self._event_pool:
            self._call("cuEventDestroy_v2", self._event_pool.pop())
        self._owned.close()

    def _graph(self, program: Program, storage: Storage, temporary: dict[str, Pointer], scratch: Pointer) -> Replay:
        pointers = {**storage.pointers, **temporary}

        def run(calls: Program) -> None:
            for step, kernel, size in _prepared(calls, storage):
                addresses = [_address(pointers[name]) for name in (*step.inputs, *step.outputs)]
                kernel.launch(addresses, _address(scratch), size, self._stream)

        storage.start_graph(program)
        run(program.first_calls())  # TensorRT's first launch after a change of shape cannot be captured.
        self._call("cuStreamSynchronize", self._stream)
        self._call("cuStreamBeginCapture_v2", self._stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            run(program)
        finally:
            graph = self._call("cuStreamEndCapture", self._stream)
        executable = self._call("cuGraphInstantiateWithFlags", graph, 0)
        self._owned.callback(self._call, "cuGraphExecDestroy", executable)
        self._call("cuGraphDestroy", graph)
        self._call("cuGraphUpload", executable, self._stream)

        def replay() -> None:
            self._call("cuGraphLaunch", executable, self._stream)

        return replay


def _prepared(program: Program, storage: Storage) -> Iterator[tuple[Call, PointerKernel, int]]:
    """Each call, its kernel set to the call's shapes, and the scratch memory that it then needs."""
    for step in program.calls:
        kernel = storage.kernels[step.kernel]
        assert isinstance(kernel, PointerKernel)
        yield step, kernel, kernel.prepare([spec.shape for spec in storage.specs(program, step.inputs)])


def _address(pointer: Pointer) -> int:
    return int(pointer.allocation + pointer.offset)
