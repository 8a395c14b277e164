"""Loads a new package as the server would, and compares it with the reference. A TensorRT one runs without torch."""

import contextlib
import functools

import numpy as np

from compile.frames import ask_about
from compile.plan import Plan
from compile.tracing.buckets import MIN_PREFIX
from compile.verify.running import run_case, score
from compile.verify.verdict import Case, Expectation, Verdict, bounds, rms
from runtime.answers.deciding import decide
from runtime.execution.executor import Executor
from runtime.inputs.prompts import Prompter
from runtime.loop import Workload
from runtime.package.folder import Package
from runtime.responder import open_workload


def check(plan: Plan, expected: Expectation) -> Verdict:
    package = Package.open(plan.package)
    prompter, executor = Prompter(package), Executor(package)
    with contextlib.closing(open_workload(executor, prompter.tokenizer.size)) as workload:
        errors = np.array([error for case in expected.cases for error in _errors(workload, case)])
        bound, worst_bound = bounds([row for case in expected.cases for row in case.rows], plan.narrowest)
        changed = []
        if expected.answers and np.isfinite(errors).all():
            for frame, theirs in expected.answers.items():
                (ours,), _ = decide(
                    prompter, functools.partial(score, workload), *ask_about(frame, plan.settings.prompt)
                )
                if not np.isfinite(ours.mass):
                    changed.append(f"{frame}: no answer, as the model overflows {plan.dtype}. Use dtype=bfloat16")
                elif ours.choice != theirs.choice:
                    told = (f"{answer.choice} ({answer.probabilities[answer.choice]:.1%})" for answer in (ours, theirs))
                    changed.append("{}: {}, not {}".format(frame, *told))
        prefix = _shortest_prefix(executor, plan) if plan.device == "cuda" and plan.buckets.tree else MIN_PREFIX
    worst = float(errors.max())
    return Verdict(
        len(errors), rms(errors), bound, worst, worst_bound, prefix, len(expected.answers), changed, expected.cost
    )


def _shortest_prefix(executor: Executor, plan: Plan) -> int:
    """A request with a kept prefix runs as a tree, which is slower a token: on some backends by a third."""
    sizes = plan.buckets.declared or sorted({*plan.buckets.causal} & {*plan.buckets.tree}) or [0]
    if not (size := sizes[len(sizes) // 2]):
        return MIN_PREFIX
    inputs = {"rows": np.zeros(1), "end": np.full(size, size), "prefix_length": np.array([MIN_PREFIX])}

    def seconds(kind: str) -> float:
        launch = executor.launch(executor.programs[kind][size], inputs)
        launch.result()
        return launch.seconds

    causal, tree = np.min([(seconds("causal"), seconds("tree")) for _ in range(5)], 0)
    return max(MIN_PREFIX, round(size * (1 - float(causal / tree))))


def _errors(workload: Workload, case: Case) -> list[float]:
    found = run_case(workload, case)
    return [
        row.error(logprobs[row.tokens] if query.wanted is None else logprobs)
        for row, query, logprobs in zip(case.rows, case.job.queries, found, strict=False)
    ]
