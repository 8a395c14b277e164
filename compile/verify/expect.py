"""Runs the probes, and the user's frames, through the reference."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from compile.frames import ask_about
from compile.plan import Plan
from compile.verify.accuracy import measure_cost
from compile.verify.probes import Probe, make_probes
from compile.verify.reference import Reference
from compile.verify.verdict import TOP, Case, Expectation, Row, rms
from runtime.answers.deciding import decide
from runtime.errors import StillframeError
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.scoring.job import Job, Query


def expect(plan: Plan, frames: Sequence[Path]) -> Expectation:
    prompter = Prompter(Package.open(plan.package))
    exact = Reference(plan, torch.float32)
    answers = {frame: decide(prompter, exact.score, *ask_about(frame, plan.settings.prompt))[0][0] for frame in frames}
    rough = None if plan.narrowest == "float32" else Reference(plan, torch.bfloat16)
    probes, generates = make_probes(plan, prompter), plan.buckets.context > 0
    cases = [case for probe in probes for case in _cases(probe, exact, rough, generates)]
    return Expectation(
        cases, answers, None if plan.settings.quantize == "none" else measure_cost(plan, prompter, exact)
    )


def _cases(probe: Probe, exact: Reference, rough: Reference | None, generates: bool) -> Iterator[Case]:
    lengths = sorted({length for request in probe.requests for length in request.lengths})
    inputs = (probe.picture, probe.prompt, [length - 1 for length in lengths])
    truth = exact.logprobs(*inputs)
    if not np.isfinite(truth).all():
        raise StillframeError("The checkpoint's logits are not finite even in transformers in FP32. Train it again.")
    rows = {}
    for length, row, rounded in zip(lengths, truth, rough.logprobs(*inputs) if rough else truth, strict=True):
        tokens = np.argsort(-row)[:TOP].copy()
        rows[length] = Row(tokens, row[tokens], rms(rounded[tokens] - row[tokens]))
    for request in probe.requests:
        decoys = [request.decoy] if request.decoy else []
        queries = [
            Query(
                probe.prompt[: n - request.drawn],
                probe.prompt.ids[n - request.drawn : n].tolist(),
                rows[n].tokens.tolist() if decoys or generates else None,
            )
            for n in request.lengths
        ]
        yield Case(Job(probe.picture, queries + decoys), [rows[n] for n in request.lengths], request.drawn > 0)
