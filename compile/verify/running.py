"""Runs a package on verification's requests, and compares it with the reference.

This is where the compiler drives the runtime's core. The package loads as it would in a server, so
one built with TensorRT runs without torch.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from compile.config.buckets import MIN_PREFIX
from compile.config.plan import Plan
from compile.config.settings import PromptSettings
from compile.verify.probes import ask_about
from compile.verify.verdict import Case, Position, ReferenceOutputs, Verdict, bounds, mean_error
from runtime.core.generator import Generator
from runtime.core.loop import Loop, open_executor, open_workload
from runtime.core.protocol import Event, Job, Output, Query, Request, SamplingParams, Stats
from runtime.core.scorer import Scorer
from runtime.core.transport import QueueTransport
from runtime.device.executor import Executor
from runtime.device.interface import Device
from runtime.device.loading import default_device
from runtime.errors import InputError
from runtime.frontend.choices import Scores, decide
from runtime.frontend.prompts import Prompter
from runtime.media.pictures import PictureSource
from runtime.package.folder import Package
from runtime.package.tokenizer import Tokenizer


def check(plan: Plan, expected: ReferenceOutputs) -> Verdict:
    package = Package.open(plan.package)
    prompter = Prompter(package)
    with contextlib.closing(Runner(package, prompter.tokenizer)) as runner:
        errors = _errors(runner, expected.cases)
        error, worst = mean_error(errors), float(np.concatenate(list(errors.values())).max())
        backends = {kernel.backend for kernel in package.manifest.kernels.values()}
        bound, worst_bound = bounds(errors, plan.narrowest, backends)
        changed = []
        if expected.answers and np.isfinite(error):
            for frame, theirs in expected.answers.items():
                (ours,), _ = decide(prompter, runner.score, *ask_about(frame, plan.settings.prompt))
                if not np.isfinite(ours.mass):
                    changed.append(f"{frame}: no answer, as the model overflows {plan.dtype}. Use dtype=bfloat16")
                elif ours.choice != theirs.choice:
                    told = (f"{answer.choice} ({answer.probabilities[answer.choice]:.1%})" for answer in (ours, theirs))
                    changed.append("{}: {}, not {}".format(frame, *told))
        prefix = (
            _shortest_prefix(runner.executor, plan) if plan.device == "cuda" and plan.buckets.prefix else MIN_PREFIX
        )
    measured = (len(errors), error, bound, worst, worst_bound)
    verdict = Verdict(*measured, prefix, len(expected.answers), changed, expected.cost, expected.peak)
    return dataclasses.replace(verdict, compared="embeddings") if plan.settings.embeds else verdict


def _shortest_prefix(executor: Executor, plan: Plan) -> int:
    """The shortest prefix worth caching. With one, a request runs as a tree: on some backends a third slower."""
    sizes = plan.buckets.declared or sorted({*plan.buckets.causal} & {*plan.buckets.tree}) or [0]
    if not (size := sizes[len(sizes) // 2]):
        return MIN_PREFIX
    inputs = {"rows": np.zeros(1), "end": np.full(size, size), "prefix_length": np.array([MIN_PREFIX])}
    inputs["picks"] = np.zeros(1)  # The last request's may lie beyond a causal program's one row.

    def seconds(kind: str) -> float:
        launch = executor.launch(executor.programs[kind][size], inputs)
        launch.result()
        return launch.seconds

    causal, tree = np.min([(seconds("causal"), seconds("tree")) for _ in range(5)], 0)
    return max(MIN_PREFIX, round(size * (1 - float(causal / tree))))


def _errors(runner: "Runner", cases: Sequence[Case]) -> dict[Position, list[float]]:
    """Several requests, or several rows of a batch, may ask for one position."""
    errors: dict[Position, list[float]] = {}
    for case in cases:
        for row, query, logprobs in zip(case.rows, case.job.queries, runner.run_case(case), strict=False):
            errors.setdefault(row, []).append(row.error(logprobs[row.tokens] if query.wanted is None else logprobs))
    return errors


def dry_run(plan: Plan, frames: list[Path]) -> None:
    """Builds each frame's request with no model, to find a damaged frame or a long prompt before the slow steps."""
    prompter = Prompter(Package.open(plan.package))
    for frame in frames:
        try:
            count_tokens(prompter, frame, plan.settings.prompt)
        except InputError as error:
            raise InputError(str(error) if str(frame) in str(error) else f"Cannot ask about {frame}. {error}") from None


def count_tokens(prompter: Prompter, frame: PictureSource, prompt: PromptSettings) -> tuple[int, int]:
    """The tokens of the prompt about a frame, and those that its choices add. It runs no model."""
    jobs: list[Job] = []

    def record(job: Job) -> Scores:
        jobs.append(job)
        return Scores([np.zeros(len(query.wanted or ())) for query in job.queries])

    _, usage = decide(prompter, record, *ask_about(frame, prompt))
    return usage.prompt_tokens, len(jobs[0].queries) - 1


class Runner:
    """Steps the core's loop on this thread, so that a kernel's exception reaches the caller.

    A step is always in flight, so each token that a reply feeds back is read from the device, as on a busy GPU.
    """

    def __init__(
        self, package: Package, tokenizer: Tokenizer, device: Callable[[Package], Device] = default_device
    ) -> None:
        self._heard: list[Output | Stats] = []
        self.executor, self._queues = open_executor(package, device), QueueTransport(self._heard.extend)
        self._loop = Loop(lambda send: open_workload(self.executor, tokenizer, send), self._queues)

    def close(self) -> None:
        self._loop.workload.close()

    def score(self, job: Job) -> Scores:
        ((output,),) = self._run([Request(0, job, None, _hashes(job))])
        return Scores(output.rows, output.cached_tokens)

    def run_case(self, case: Case) -> Sequence[np.ndarray]:
        """Each query's log-probabilities."""
        if not case.sampled:
            if isinstance(workload := self._loop.workload, Generator):  # A cache hit would skip the program under test.
                workload.scheduler.pages.evict(range(workload.scheduler.pages.num_pages))
            elif isinstance(workload, Scorer) and not case.cached:
                workload.forget_prefix()
            return self.score(case.job).rows
        requests, hashes, queries = [], _hashes(case.job), case.job.queries
        for n, query in enumerate(queries):
            # The bias forces the sampler to pick the token that the reference was given.
            forced = SamplingParams(0.7, 0.9, 20, logit_bias={query.extra[0]: 100}, max_tokens=len(query.extra) + 1)
            requests.append(Request(n, Job(case.job.tiles, [Query(query.prompt, (), query.wanted)]), forced, hashes))
        replies = self._run(requests)
        for query, reply in zip(queries, replies, strict=True):
            if wrong := {output.token for output in reply if np.isfinite(output.logprob)} - {query.extra[0]}:
                raise RuntimeError(f"the sampler picked token {wrong.pop()}, where only {query.extra[0]} was allowed")
        return [reply[-1].rows[0] for reply in replies]

    def _run(self, requests: list[Request]) -> list[list[Output]]:
        """Each request's results. Their ids count from 0."""
        self._heard.clear()
        for request in requests:
            self._queues.inbox.put(request)
        self._loop.receive(0)
        while self._loop.step():
            pass
        results: list[list[Output]] = [[] for _ in requests]
        for output in (message for message in self._heard if isinstance(message, Output)):
            if output.error:
                raise (InputError if output.event is Event.REFUSED else RuntimeError)(output.error)
            if output.event is Event.RESULT:
                results[output.id].append(output)
        return results


def _hashes(job: Job) -> list[int]:
    return [tile.content_hash() for tile in job.tiles]
