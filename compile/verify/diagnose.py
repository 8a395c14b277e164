"""Finds the first kernel that diverges from its block's PyTorch definition, by running both on the same inputs."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from compile.backends.lowering import record_blocks
from compile.config.plan import Blueprint, Plan
from compile.graph.blocks import Block, empty
from compile.graph.operators import Dense, Matrix, Operators
from compile.verify.running import Runner
from compile.verify.verdict import Divergence, ReferenceOutputs
from compile.weights.tensors import Tensors, row_slices
from runtime.device.backends import LoadedKernel
from runtime.device.interface import Replay, Storage
from runtime.device.torch_device import TorchDevice
from runtime.errors import is_out_of_memory
from runtime.frontend.prompts import Prompter
from runtime.package import columns as at
from runtime.package.folder import Package
from runtime.package.manifest import COLLECTIVES, KEY_FRAMES, Call, Program, Spec
from runtime.package.tokenizer import Tokenizer

# A block's variants share its definition. Which one a program calls depends on the release that built it.
_VARIANT = re.compile(r"short_|_(one|few|some|many|up_to_\d+)(?=-|$)")
# The inputs that blocks write to.
WRITTEN = ("cache.", "history", "latest", KEY_FRAMES)


@dataclass(frozen=True)
class Comparison:
    call: Call
    block: Block
    inputs: list[Tensor]
    again: Callable[[], object]
    """Runs the kernel once more, and leaves the package's state alone."""
    errors: Sequence[tuple[float, float]] = ()
    """For each output, the relative error against FP32 of the kernel, and that of PyTorch's own kernels."""
    overflows: bool = False
    """Whether the block's PyTorch definition itself overflows."""
    failure: RuntimeError | None = None

    @property
    def layer(self) -> int | None:
        numbers = [int(name) for name in self.call.inputs[-1].split(".") if name.isdigit()]
        return numbers[0] if numbers and self.block.main else None


class _WideningOperators(Operators):
    """Multiplies FP32 activations by a narrower matrix, which it widens a slice at a time."""

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, Dense) or matrix.weight.dtype == x.dtype:
            return super().multiply(x, matrix)
        slices = row_slices(*matrix.weight.shape)
        return torch.cat([functional.linear(x, matrix.weight[rows].to(x.dtype)) for rows in slices], 1)


class _ComparingDevice(TorchDevice):
    """Runs without CUDA graphs, and passes every call's comparison to `observe`, which may raise to end the run.

    It reads each call's weights from disk, as a board has no room for the model beside torch and the FP32 values.
    """

    def __init__(
        self, package: Package, weights: Tensors, blocks: Mapping[str, Block], observe: Callable[[Comparison], None]
    ) -> None:
        super().__init__(package.manifest.device, package.manifest.ordinal)
        torch.backends.cuda.matmul.allow_tf32 = False
        self._weights, self._observe = weights, observe
        self._blocks = {_VARIANT.sub("", name): block for name, block in blocks.items()}

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        weights = {name: empty(self._weights.spec(name), "meta") for name in self._weights}
        return [self.bind(program, storage, weights) for program in programs]

    def call(self, call: Call, kernel: LoadedKernel, inputs: list[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
        if call.kernel in COLLECTIVES:
            return super().call(call, kernel, inputs, specs)
        inputs = [
            self._weights.raw(name).to(self.kind, copy=True) if x.is_meta else x
            for name, x in zip(call.inputs, inputs, strict=True)
        ]
        block, run = self._blocks[_VARIANT.sub("", call.kernel)], functools.partial(super().call, call, kernel)
        definition = block.function(_WideningOperators())
        # The definition runs first, on copies of the state. It would otherwise hide a kernel that fails to write.
        state = [n for n, name in enumerate(call.inputs) if name.startswith(WRITTEN)]
        eager_inputs = [x.clone() if n in state else x for n, x in enumerate(inputs)]
        narrow = _matrices(block)
        fp32_inputs = [x if n in narrow else _to_fp32(x.clone() if n in state else x) for n, x in enumerate(inputs)]
        eager, fp32 = definition(*eager_inputs), definition(*fp32_inputs)
        written = {n: eager_inputs[n] != inputs[n] for n in state}
        overflows = not all(x.isfinite().all() for x in eager)
        comparison = functools.partial(
            Comparison, call, block, inputs, lambda: run(list(eager_inputs), specs), overflows=overflows
        )
        try:
            outputs = run(list(inputs), specs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self._observe(comparison(failure=error))
            raise
        compared: list[Sequence[Tensor]] = list(zip(outputs, eager, fp32, strict=True))
        if call.outputs == ("drawn",):  # A kernel need not write what no sequence asked for.
            asked, sampled = fp32[0][:, at.LOGPROB :] != 0, fp32[0][:, at.LOGPROB] != 0
            compared = [[x[:, at.LOGPROB :][asked] for x in compared[0]], [x[sampled, at.TOKEN] for x in compared[0]]]
        compared += [(inputs[n][w], eager_inputs[n][w], fp32_inputs[n][w]) for n, w in written.items()]
        self._observe(comparison([(_error(ours, truth), _error(theirs, truth)) for ours, theirs, truth in compared]))
        return outputs


def comparing(
    package: Package, tokenizer: Tokenizer, blueprint: Blueprint, observe: Callable[[Comparison], None]
) -> contextlib.closing[Runner]:
    """A runner that compares every call of a kernel with its block's definition."""
    weights = Tensors(package.folder, package.manifest.weights)
    device = functools.partial(_ComparingDevice, weights=weights, blocks=record_blocks(blueprint), observe=observe)
    return contextlib.closing(Runner(Package(package.folder, replace(package.manifest, weights=())), tokenizer, device))


def _matrices(block: Block) -> set[int]:
    """The inputs that are a text model's unquantized matrices. An LM head is too large to widen whole."""
    owners = (block.owner.get_submodule(name.rpartition(".")[0]) for name in block.weights)
    return {n for n, owner in enumerate(owners, len(block.uses[0]) - len(block.weights)) if isinstance(owner, Dense)}


def _to_fp32(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _error(x: Tensor, truth: Tensor) -> float:
    return float((x.float() - truth).norm() / truth.float().norm().clamp(min=1e-30))


# A kernel diverges when it is this many times as far from FP32 as PyTorch's own kernels are in the same dtype.
FACTOR, FLOOR = 4.0, 1e-4


class _DivergedError(Exception):
    pass


def diagnose(plan: Plan, expected: ReferenceOutputs) -> Divergence | None:
    package = Package.open(plan.package)
    with comparing(package, Prompter(package).tokenizer, plan.blueprint, _judge) as runner:
        try:
            for case in expected.cases:
                runner.run_case(case)
        except _DivergedError as error:
            found: Divergence = error.args[0]
            return found
    return None


def _judge(seen: Comparison) -> None:
    kernel = seen.call.kernel
    place = kernel if seen.layer is None else f"{kernel}, at layer {seen.layer}"
    if seen.overflows:
        raise _DivergedError(Divergence(kernel, place, "it overflows", overflow=True))
    if seen.failure:
        raise _DivergedError(Divergence(kernel, place, f"it does not run ({seen.failure})"))
    for ours, theirs in seen.errors:
        if not ours <= FACTOR * theirs + FLOOR:
            cause = f"its relative error is {ours:.2g}, and that of PyTorch's own kernels {theirs:.2g}"
            raise _DivergedError(Divergence(kernel, place, cause))
