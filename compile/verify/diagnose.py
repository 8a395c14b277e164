"""Finds the first kernel that diverges, by running each beside its block's definition on the same inputs."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from compile.models.operators import Operators
from compile.plan import Plan
from compile.survey import trace
from compile.tracing.blocks import Block
from compile.verify.running import run_case
from compile.verify.verdict import Divergence, Expectation
from runtime.backends import LoadedKernel
from runtime.execution.device import Replay, Storage
from runtime.execution.executor import Executor
from runtime.execution.torch_device import TorchDevice
from runtime.generation import columns as at
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.package.manifest import Call, Program, Spec
from runtime.responder import open_workload

# A kernel diverges when it is this many times as far from FP32 as PyTorch's own kernels are in the same type.
FACTOR, FLOOR = 4.0, 1e-4
# The inputs that blocks write to.
_WRITTEN = ("cache.", "history", "latest")


class _DivergedError(Exception):
    pass


class _Watching(TorchDevice):
    """Captures nothing, and compares every call."""

    def __init__(self, package: Package, blocks: Mapping[str, Block]) -> None:
        super().__init__(package.manifest.device, package.manifest.ordinal)
        self._blocks = blocks

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        weights = self.weights(storage)
        return [functools.partial(self.run, program, storage, weights) for program in programs]

    def call(self, call: Call, kernel: LoadedKernel, inputs: list[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
        block = self._blocks[call.kernel]
        layer = next((name for name in call.inputs[-1].split(".") if name.isdigit()), None) if block.main else None
        place = call.kernel + (f", at layer {layer}" if layer else "")
        definition = block.function(Operators())
        # The definition runs first, and writes to copies. It would otherwise do a faulty kernel's writing for it.
        state = [n for n, name in enumerate(call.inputs) if name.startswith(_WRITTEN)]
        plain_inputs = [x.clone() if n in state else x for n, x in enumerate(inputs)]
        exact_inputs = [_wide(x.clone() if n in state else x) for n, x in enumerate(inputs)]
        plain = definition(*plain_inputs)
        if not all(x.isfinite().all() for x in plain):
            raise _DivergedError(Divergence(call.kernel, place, "it overflows", overflow=True))
        exact = definition(*exact_inputs)
        written = {n: plain_inputs[n] != inputs[n] for n in state}
        try:
            outputs = super().call(call, kernel, list(inputs), specs)
        except RuntimeError as error:
            raise _DivergedError(Divergence(call.kernel, place, f"it does not run ({error})")) from None
        compared: list[Sequence[Tensor]] = list(zip(outputs, plain, exact, strict=True))
        if call.outputs == ("drawn",):  # A kernel need not write what no sequence asked for.
            asked, drew = exact[0][:, at.LOGPROB :] != 0, exact[0][:, at.LOGPROB] != 0
            compared = [[x[:, at.LOGPROB :][asked] for x in compared[0]], [x[drew, at.TOKEN] for x in compared[0]]]
        compared += [(inputs[n][w], plain_inputs[n][w], exact_inputs[n][w]) for n, w in written.items()]
        for ours, theirs, truth in compared:
            error_of = [
                float((x.float() - truth).norm() / truth.float().norm().clamp(min=1e-30)) for x in (ours, theirs)
            ]
            if not error_of[0] <= FACTOR * error_of[1] + FLOOR:
                cause = "its relative error is {:.2g}, and that of PyTorch's own kernels {:.2g}".format(*error_of)
                raise _DivergedError(Divergence(call.kernel, place, cause))
        return outputs


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def diagnose(plan: Plan, expected: Expectation) -> Divergence | None:
    torch.backends.cuda.matmul.allow_tf32 = False
    device = functools.partial(_Watching, blocks=trace(plan.blueprint)[1])
    package = Package.open(plan.package)
    with contextlib.closing(open_workload(Executor(package, device), Prompter(package).tokenizer.size)) as workload:
        try:
            for case in expected.cases:
                run_case(workload, case)
        except _DivergedError as error:
            found: Divergence = error.args[0]
            return found
    return None
