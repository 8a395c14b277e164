"""Records what a function launches, by capturing it in a CUDA graph and reading the graph's nodes back.

The graph holds each launch as the driver saw it, so nothing here depends on Triton's calling convention.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # Private API: torch 2.8 to 2.14.

from compile.backends.kernels import overlap
from runtime.device import driver as cuda
from runtime.device.arena import plan_arena
from runtime.device.backends.triton import SCALAR, Bucket, Launch
from runtime.package.manifest import Call, Program, Spec

# No scalar argument is this large, and every device address is.
_LOWEST_ADDRESS = 1 << 32
_RECORDED_ATTRIBUTES = (cuda.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, cuda.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)


class _KeepTensors(TorchDispatchMode):
    """Keeps every allocation alive, so that no two share an address and each pointer has one meaning."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.tensors.append(result)
        return result


class LaunchRecorder:
    """Anything that cannot be replayed from these cubins alone raises an error."""

    def __init__(self, cubins: Iterable[bytes]) -> None:
        self._cubins = set(cubins)
        self._driver = cuda.require_driver(torch.cuda.current_device())
        self._stream = torch.cuda.ExternalStream(self._driver.create_stream())

    def cubin(self, kernel: str) -> bytes:
        found = [cubin for cubin in self._cubins if f".text.{kernel}\0".encode() in cubin]
        if len(found) != 1:
            cause = "is in several cubins" if found else "belongs to a library"
            raise RuntimeError(f"the block launches a kernel that {cause}: {kernel[:200]}")
        return found[0]

    def record(self, run: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Tensor]) -> Bucket:
        call = self._driver.call
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.no_grad():
            run(list(inputs))  # Kernels are loaded on first use.
            self._stream.synchronize()
            # Relaxed, as torch's allocator may have to call cudaMalloc.
            call("cuStreamBeginCapture_v2", self._stream.cuda_stream, cuda.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                with _KeepTensors() as kept:
                    outputs = run(list(inputs))
            finally:
                graph = call("cuStreamEndCapture", self._stream.cuda_stream)
        try:
            launches = [self._read(node) for node in self._chain(graph)]
        finally:
            call("cuGraphDestroy", graph)
        if torch.cuda.get_device_capability() >= overlap.CAPABILITY:
            overlap_launches(launches)
        return relocate(launches, inputs, outputs, kept.tensors)

    def _chain(self, graph: int) -> list[int]:
        """The nodes in order."""
        call, count = self._driver.call, ctypes.c_size_t()
        call("cuGraphGetNodes", graph, None, ctypes.byref(count))
        nodes, sources, targets = ((ctypes.c_void_p * count.value)() for _ in range(3))
        call("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
        call("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
        if count.value == len(nodes) - 1 > 0:
            call("cuGraphGetEdges_v2", graph, sources, targets, None, ctypes.byref(count))
        following = dict(zip(sources, targets, strict=True))
        chain = list(set(nodes) - set(targets))[:1]
        while chain and chain[-1] in following:
            chain.append(following[chain[-1]])
        if len(chain) != len(nodes):
            raise RuntimeError("the block's launches are not one after another, on one stream")
        return chain

    def _read(self, node: int) -> Launch:
        """With every argument as a scalar."""
        call, params = self._driver.call, cuda.KernelNodeParams()
        if (kind := call("cuGraphNodeGetType", node)) != cuda.CU_GRAPH_NODE_TYPE_KERNEL:
            raise RuntimeError(f"the block has a graph node of type {kind}, such as a copy, that is not a kernel")
        call("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
        name = call("cuFuncGetName", params.func).decode()
        self.cubin(name)
        arguments: list[tuple[int, int]] = []
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        while not self._driver.status("cuFuncGetParamInfo", params.func, len(arguments), offset, size):
            if size.value > 8:
                raise RuntimeError(f"{name} takes a structure, such as a TMA descriptor, that may hold an address")
            value = ctypes.string_at(params.kernelParams[len(arguments)], size.value)
            arguments.append((SCALAR, int.from_bytes(value, "little")))
        attributes: dict[int, tuple[int, ...]] = {}
        for attribute in _RECORDED_ATTRIBUTES:
            words = cuda.LaunchAttribute().value
            self._driver.status("cuGraphKernelNodeGetAttribute", node, attribute, words)  # An older GPU lacks some.
            if any(words):
                attributes[attribute] = tuple(words[:3])
        return Launch(name, tuple(params.grid), tuple(params.block), params.sharedMemBytes, arguments, attributes)


def overlap_launches(launches: Sequence[Launch]) -> None:
    """Makes the dependency programmatic for each kernel that waits by itself, which Inductor's launcher cannot.

    One that follows another kind of kernel keeps its full dependency, as that may have made what it reads first,
    such as a permuted norm. A block's first kernel reads only its weights, so it may overlap any.
    """
    follows_its_kind = True
    for launch in launches:
        waits = launch.kernel.rpartition("_")[0] in overlap.KERNELS  # Inductor numbers the names.
        if waits and follows_its_kind:
            launch.attributes[cuda.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION] = (1,)
        follows_its_kind = waits


def relocate(
    launches: list[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor], others: Sequence[Tensor]
) -> Bucket:
    """Turns each address into an offset in an input, an output or the scratch memory, which it plans."""
    given = [*inputs, *outputs]
    spans = [(x.data_ptr(), x.nbytes) for x in given]
    if len(set(spans)) < len(given) or any(
        not x.is_contiguous() or x.nbytes != x.untyped_storage().nbytes() for x in given
    ):
        raise RuntimeError("an output of the block is an input, or a view of a larger buffer")
    spans += sorted({(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in others} - set(spans))

    def locate(kernel: str, value: int) -> tuple[int, int]:
        if value < _LOWEST_ADDRESS or value >> 63:
            return SCALAR, value
        for index, (start, size) in enumerate(spans):
            if start <= value < start + size:
                return index, value - start
        raise RuntimeError(f"{kernel} reads memory that is no input and no buffer of the block, such as a constant")

    # Each buffer lives from the first launch that takes it to the last, as a program's values do between its calls.
    calls, born = [], set[str]()
    for launch in launches:
        launch.arguments = [locate(launch.kernel, value) for _, value in launch.arguments]
        used = dict.fromkeys(f"%{index}" for index, _ in launch.arguments if index >= len(given))
        calls.append(
            Call("", tuple(name for name in used if name in born), tuple(name for name in used if name not in born))
        )
        born.update(used)
    buffers = {f"%{index}": Spec("uint8", (size,)) for index, (_, size) in enumerate(spans)}
    offsets, scratch = plan_arena(Program("", 0, tuple(calls), buffers))
    for launch in launches:
        launch.arguments = [
            (len(given), offsets[f"%{index}"] + value) if index >= len(given) else (index, value)
            for index, value in launch.arguments
        ]
    return Bucket([tuple(x.shape) for x in inputs], scratch, launches)
