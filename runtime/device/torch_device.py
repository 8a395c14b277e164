"""A CPU or a GPU through PyTorch. On a GPU, every program is a CUDA graph, and all graphs share one memory pool."""

import contextlib
import mmap
import os
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from runtime.device.backends import LoadedKernel, PointerKernel
from runtime.device.driver import NoGpuError, require_driver
from runtime.device.interface import Event, Pointer, Replay, Storage
from runtime.package.manifest import Call, Program, Spec, is_temporary
from runtime.platform import memory
from runtime.platform.system import is_jetson

# The graphs' memory pool over the peak of live values, to allow for fragmentation.
ARENA_SLACK = 1.2
_HUGE_PAGE = 2 << 20


class _Clock:
    """Stands for an event on a CPU, whose work is done when a call returns."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def wait(self) -> None:
        return

    def elapsed_since(self, earlier: "_Clock") -> float:
        return self.time - earlier.time


class _Event:
    def __init__(self) -> None:
        # A blocking wait sleeps, which leaves the CPU core free to decode the next frame.
        self.event = torch.cuda.Event(enable_timing=True, blocking=True)
        self.event.record()

    def query(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self.event.synchronize()

    def elapsed_since(self, earlier: "_Event") -> float:
        return float(earlier.event.elapsed_time(self.event)) / 1e3


class TorchDevice:
    """A `Device` whose memory is torch tensors. Use it on the thread that made it."""

    def __init__(self, kind: str, ordinal: int = 0, graphs: bool = True) -> None:
        self.kind, self._gpu, self._ordinal, self._graphs = kind, kind == "cuda", ordinal, graphs
        if self._gpu:
            if not torch.cuda.is_available() or ordinal >= torch.cuda.device_count():
                raise NoGpuError
            self.activate()
            # An 8 MB workspace for cuBLAS, as on other GPUs. On Hopper, torch would give it 32.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")
            torch.cuda.synchronize()  # Makes the GPU's context current on this thread.
            # `torch.cuda.Stream()` would create a pool of 128 streams, which takes 70 MB of GPU memory.
            torch.cuda.set_stream(torch.cuda.ExternalStream(require_driver(ordinal).create_stream()))

    def activate(self) -> None:
        if self._gpu:
            torch.cuda.set_device(self._ordinal)  # torch keeps a current stream for each GPU.

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._gpu and not is_jetson() else memory.available_bytes()

    def allocate(self, size: int) -> Pointer:
        return Pointer(zeros(size, self.kind))

    def staging(self, size: int) -> np.ndarray:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._gpu).numpy()

    def upload(self, pointer: Pointer, staged: np.ndarray) -> None:
        _bytes(pointer, len(staged)).copy_(torch.from_numpy(staged), non_blocking=True)

    def download(self, staged: np.ndarray, pointer: Pointer) -> None:
        torch.from_numpy(staged).copy_(_bytes(pointer, len(staged)), non_blocking=True)

    def copy(self, target: Pointer, source: Pointer, size: int) -> None:
        _bytes(target, size).copy_(_bytes(source, size))

    def record_event(self) -> Event:
        return _Event() if self._gpu else _Clock()

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        weights = {name: _view(storage.pointers[name], spec) for name, spec in storage.weights.items()}
        runs = [self.bind(program, storage, weights) for program in programs]
        if not (self._gpu and self._graphs):
            return runs  # A CPU has nothing to capture, and its first run is as fast as the rest.
        capturable = {
            index: program
            for index, program in enumerate(programs)
            if not any(getattr(storage.kernels[call.kernel], "waits_for_device", False) for call in program.calls)
        }
        torch.cuda.reset_peak_memory_stats()
        for program in programs:
            # Libraries choose kernels and allocate workspaces on first use, which a graph cannot hold.
            self.bind(program.first_calls(), storage, weights)()
        # Every capture first allocates and frees one large block, which the caching allocator then splits for each
        # value. The pool would otherwise keep a block of each size.
        arena = int(ARENA_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        for index, program in capturable.items():
            if any(isinstance(storage.kernels[call.kernel], PointerKernel) for call in program.calls):
                storage.start_graph(program)
                self.bind(program.first_calls(), storage, weights)()  # TensorRT cannot capture a change of shape.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            torch.empty(arena, dtype=torch.uint8, device=self.kind)
            runs[index]()
            graph.capture_end()
            runs[index] = graph.replay
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return runs

    def bind(self, program: Program, storage: Storage, weights: Mapping[str, torch.Tensor]) -> Replay:
        """A function that runs the program call by call. What is the same in every run is looked up now."""
        shared = {
            name: _view(storage.pointers[name], spec) for name, spec in program.values.items() if not is_temporary(name)
        }
        steps = [
            (call, storage.kernels[call.kernel], storage.specs(program, call.outputs), dying)
            for call, dying in zip(program.calls, program.last_uses(), strict=True)
        ]

        @torch.no_grad()
        def run() -> None:
            values = {**weights, **shared}
            for call, kernel, specs, dying in steps:
                outputs = self.call(call, kernel, [values[name] for name in call.inputs], specs)
                for name, output in zip(call.outputs, outputs, strict=True):
                    if name in shared:
                        shared[name].copy_(output)
                    else:
                        values[name] = output
                for name in dying:
                    del values[name]

        return run

    def call(
        self, call: Call, kernel: LoadedKernel, inputs: list[torch.Tensor], specs: Sequence[Spec]
    ) -> list[torch.Tensor]:
        """Applies a kernel. `call` is for subclasses that inspect each call."""
        if not isinstance(kernel, PointerKernel):
            return [output.contiguous() for output in kernel(inputs)]
        outputs = [torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self.kind) for spec in specs]
        size = kernel.prepare([tuple(tensor.shape) for tensor in inputs])
        scratch = torch.empty(max(size, 1), dtype=torch.uint8, device=self.kind)
        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
        kernel.launch(addresses, scratch.data_ptr(), size, torch.cuda.current_stream().cuda_stream)
        return outputs

    def close(self) -> None:
        memory.trim()
        if self._gpu:
            torch.cuda.empty_cache()


def zeros(size: int, kind: str) -> torch.Tensor:
    """A uint8 tensor of zeros. A CPU reads faster from huge pages, which most systems give only when asked."""
    if kind == "cuda" or size < _HUGE_PAGE:
        return torch.zeros(size, dtype=torch.uint8, device=kind)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).zero_()  # Faults the pages in now, not during a request.


def _bytes(pointer: Pointer, size: int) -> torch.Tensor:
    allocation: torch.Tensor = pointer.allocation
    return allocation[pointer.offset : pointer.offset + size]


def _view(pointer: Pointer, spec: Spec) -> torch.Tensor:
    return _bytes(pointer, spec.nbytes).view(getattr(torch, spec.dtype)).view(spec.shape)
