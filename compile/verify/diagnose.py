"""Finds the first kernel that diverges from its block's definition."""

import contextlib
import functools

from compile.plan import Plan
from compile.survey import trace
from compile.verify.comparing import Comparing, Comparison
from compile.verify.running import run_case
from compile.verify.verdict import Divergence, Expectation
from runtime.execution.executor import Executor
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.responder import open_workload

# A kernel diverges when it is this many times as far from FP32 as PyTorch's own kernels are in the same type.
FACTOR, FLOOR = 4.0, 1e-4


class _DivergedError(Exception):
    pass


def diagnose(plan: Plan, expected: Expectation) -> Divergence | None:
    device = functools.partial(Comparing, blocks=trace(plan.blueprint)[1], observe=_judge)
    package = Package.open(plan.package)
    with contextlib.closing(open_workload(Executor(package, device), Prompter(package).tokenizer.size)) as workload:
        try:
            for case in expected.cases:
                run_case(workload, case)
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
