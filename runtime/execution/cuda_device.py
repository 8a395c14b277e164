"""A GPU through the CUDA driver alone, for packages of TensorRT plans. All programs share one arena."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from runtime import memory
from runtime.backends import PointerKernel
from runtime.board.system import is_jetson
from runtime.execution.arena import plan_arena
from runtime.execution.cuda_driver import call, find_gpu
from runtime.execution.device import Mark, Place, Replay, Storage
from runtime.package.manifest import Call, Program


class _Event:
    def __init__(self, stream: Any, spare: list[Any]) -> None:
        # A blocking wait sleeps, and leaves the core to the next frame's decoding.
        self.event = spare.pop() if spare else call("cuEventCreate", driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        self._spare = spare
        call("cuEventRecord", self.event, stream)

    def reached(self) -> bool:
        return bool(driver.cuEventQuery(self.event)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        call("cuEventSynchronize", self.event)

    def since(self, earlier: "_Event") -> float:
        return float(call("cuEventElapsedTime", earlier.event, self.event)) / 1e3

    def __del__(self) -> None:
        self._spare.append(self.event)


class CudaDevice:
    """Belongs to the thread that made it."""

    def __init__(self, ordinal: int = 0) -> None:
        self._owned = ExitStack()
        # The primary context is the one that TensorRT uses. It is kept for the life of the process, as CUDA's is.
        self._context = call("cuDevicePrimaryCtxRetain", find_gpu(ordinal))
        self.activate()
        self._stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._owned.callback(call, "cuStreamDestroy", self._stream)
        self._events: list[Any] = []

    def activate(self) -> None:
        call("cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        return memory.available_bytes() if is_jetson() else int(call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> Place:
        address = int(call("cuMemAlloc", max(size, 1)))
        self._owned.callback(call, "cuMemFree", address)
        call("cuMemsetD8Async", address, 0, size, self._stream)
        return Place(address)

    def staging(self, size: int) -> np.ndarray:
        address = int(call("cuMemAllocHost", size))
        self._owned.callback(call, "cuMemFreeHost", address)
        pinned: Any = (ctypes.c_uint8 * size).from_address(address)  # Older numpy's types refuse a ctypes array.
        return np.frombuffer(pinned, np.uint8)

    def upload(self, place: Place, staged: np.ndarray) -> None:
        call("cuMemcpyHtoDAsync", _address(place), staged.ctypes.data, len(staged), self._stream)

    def download(self, staged: np.ndarray, place: Place) -> None:
        call("cuMemcpyDtoHAsync", staged.ctypes.data, _address(place), len(staged), self._stream)

    def copy(self, target: Place, source: Place, size: int) -> None:
        call("cuMemcpyDtoDAsync", _address(target), _address(source), size, self._stream)

    def mark(self) -> Mark:
        return _Event(self._stream, self._events)

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        plans = [plan_arena(program) for program in programs]
        # A program's scratch memory follows its values, so the arena is as large as the neediest program alone.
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
        call("cuStreamSynchronize", self._stream)
        memory.trim()
        while self._events:
            call("cuEventDestroy", self._events.pop())
        self._owned.close()

    def _graph(self, program: Program, storage: Storage, temporary: dict[str, Place], scratch: Place) -> Replay:
        places = {**storage.places, **temporary}

        def run(calls: Program) -> None:
            for step, kernel, size in _prepared(calls, storage):
                addresses = [_address(places[name]) for name in (*step.inputs, *step.outputs)]
                kernel.launch(addresses, _address(scratch), size, int(self._stream))

        run(program.first_calls())  # TensorRT's first launch after a change of shape cannot be captured.
        call("cuStreamSynchronize", self._stream)
        call("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            run(program)
        finally:
            graph = call("cuStreamEndCapture", self._stream)
        runnable = call("cuGraphInstantiate", graph, 0)
        self._owned.callback(call, "cuGraphExecDestroy", runnable)
        call("cuGraphDestroy", graph)
        call("cuGraphUpload", runnable, self._stream)

        def replay() -> None:
            call("cuGraphLaunch", runnable, self._stream)

        return replay


def _prepared(program: Program, storage: Storage) -> Iterator[tuple[Call, PointerKernel, int]]:
    """Each call, its kernel set to the call's shapes, and the scratch memory that it then needs."""
    for step in program.calls:
        kernel = storage.kernels[step.kernel]
        assert isinstance(kernel, PointerKernel)
        yield step, kernel, kernel.prepare([spec.shape for spec in storage.specs(program, step.inputs)])


def _address(place: Place) -> int:
    return int(place.memory + place.offset)
