"""A device that runs each kernel beside its block's definition, on the same inputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compile.models.operators import Operators
from compile.tracing.blocks import Block
from runtime.backends import LoadedKernel
from runtime.execution.device import Replay, Storage
from runtime.execution.torch_device import TorchDevice
from runtime.generation import columns as at
from runtime.package.folder import Package
from runtime.package.manifest import Call, Program, Spec

# The inputs that blocks write to.
WRITTEN = ("cache.", "history", "latest")


@dataclass(frozen=True)
class Comparison:
    call: Call
    block: Block
    inputs: list[Tensor]
    again: Callable[[], object]
    """Runs the kernel once more, and leaves the package's state alone."""
    errors: Sequence[tuple[float, float]] = ()
    """For each result, how far the kernel and PyTorch's own kernels are from FP32, relative to the result's size."""
    overflows: bool = False
    """The definition itself does."""
    failure: RuntimeError | None = None

    @property
    def layer(self) -> int | None:
        numbers = [int(name) for name in self.call.inputs[-1].split(".") if name.isdigit()]
        return numbers[0] if numbers and self.block.main else None


class Comparing(TorchDevice):
    """Captures nothing. `observe` hears of every call, and may raise to end the run."""

    def __init__(self, package: Package, blocks: Mapping[str, Block], observe: Callable[[Comparison], None]) -> None:
        super().__init__(package.manifest.device, package.manifest.ordinal)
        torch.backends.cuda.matmul.allow_tf32 = False
        self._blocks, self._observe = blocks, observe

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        weights = self.weights(storage)
        return [self.bind(program, storage, weights) for program in programs]

    def call(self, call: Call, kernel: LoadedKernel, inputs: list[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
        block, run = self._blocks[call.kernel], functools.partial(super().call, call, kernel)
        definition = block.function(Operators())
        # The definition runs first, and writes to copies. It would otherwise do a faulty kernel's writing for it.
        state = [n for n, name in enumerate(call.inputs) if name.startswith(WRITTEN)]
        plain_inputs = [x.clone() if n in state else x for n, x in enumerate(inputs)]
        exact_inputs = [_wide(x.clone() if n in state else x) for n, x in enumerate(inputs)]
        plain, exact = definition(*plain_inputs), definition(*exact_inputs)
        written = {n: plain_inputs[n] != inputs[n] for n in state}
        overflows = not all(x.isfinite().all() for x in plain)
        comparison = functools.partial(
            Comparison, call, block, inputs, lambda: run(list(plain_inputs), specs), overflows=overflows
        )
        try:
            outputs = run(list(inputs), specs)
        except RuntimeError as error:
            self._observe(comparison(failure=error))
            raise
        compared: list[Sequence[Tensor]] = list(zip(outputs, plain, exact, strict=True))
        if call.outputs == ("drawn",):  # A kernel need not write what no sequence asked for.
            asked, drew = exact[0][:, at.LOGPROB :] != 0, exact[0][:, at.LOGPROB] != 0
            compared = [[x[:, at.LOGPROB :][asked] for x in compared[0]], [x[drew, at.TOKEN] for x in compared[0]]]
        compared += [(inputs[n][w], plain_inputs[n][w], exact_inputs[n][w]) for n, w in written.items()]
        self._observe(comparison([(_error(ours, truth), _error(theirs, truth)) for ours, theirs, truth in compared]))
        return outputs


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _error(x: Tensor, truth: Tensor) -> float:
    return float((x.float() - truth).norm() / truth.float().norm().clamp(min=1e-30))
