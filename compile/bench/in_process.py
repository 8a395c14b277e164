"""Stillframe through its Python API. This imports torch only where the package's backends do."""

import contextlib
import functools
import gc
import os
import threading
import time

from compile.bench.load import Ask, alternate, repeat, warm_up
from compile.bench.meters import Meter, gpu_gauge
from compile.bench.requests import Requests
from compile.bench.results import Measured, Run
from compile.bench.trial import Trial
from runtime.answers.choices import Question
from runtime.answers.options import Options
from runtime.answers.results import Usage
from runtime.errors import StillframeError
from runtime.inputs.messages import Message
from runtime.inputs.pictures import open_picture
from runtime.responder import Responder
from runtime.scoring.job import Job, Scores

INSTRUCTION_TOKENS = 75
_SHORT_QUESTION = 5

_ONE = Options(max_tokens=1)


class _TimedResponder(Responder):
    _latest = threading.local()

    def score(self, job: Job) -> Scores:
        self._latest.prepared = time.perf_counter()
        self._latest.scores = scores = super().score(job)
        return scores

    def time(self, parts: list[str | bytes], questions: list[Question] | None = None) -> tuple[dict[str, float], Usage]:
        """The stages of one request: for a token, or for the answers to `questions`."""
        start = time.perf_counter()
        # The prompter would decode them itself, where that could not be timed apart.
        messages = [Message("user", tuple(p if isinstance(p, str) else open_picture(p) for p in parts))]
        decoded = time.perf_counter()
        usage = self.decide(messages, questions)[1] if questions else self.chat(messages, _ONE).result().usage
        seconds = self._latest.scores.seconds
        stages = {"decode": decoded - start, "prepare": self._latest.prepared - decoded}
        return stages | {"device": sum(seconds.values())} | {f"device.{kind}": s for kind, s in seconds.items()}, usage


def measure(trial: Trial, started: float) -> Measured:
    """`started` is `time.monotonic()` just before this process was."""
    with (
        gpu_gauge(trial.package.manifest.device) as free,
        Meter(os.getpid(), free, free()) as meter,
        contextlib.closing(_TimedResponder(trial.package.folder)) as responder,
    ):
        ask = functools.partial(_ask, responder, trial.requests)
        ask(0)
        startup = time.monotonic() - started
        warm_up(ask)
        gc.collect()
        gc.freeze()  # As the server does.
        alone = repeat(ask, trial.duration / 2)
        measured = Measured(startup, alone, repeat(ask, trial.duration, trial.clients), meter.read())
        for reuse in (_several_questions, _fixed_instruction):
            try:
                measured.reuse |= reuse(responder, trial)
            except StillframeError as error:
                measured.notes.append(f"A kind of reuse was not measured. {error}")
    return measured


def _ask(responder: _TimedResponder, requests: Requests, n: int) -> dict[str, float]:
    stages, usage = responder.time([requests.frame(n), requests.question()])
    requests.check(usage.prompt_tokens, usage.cached_tokens)
    return stages


def _several_questions(responder: _TimedResponder, trial: Trial) -> dict[str, Run]:
    def ask(count: int, n: int) -> dict[str, float]:
        questions = [Question(trial.requests.question(_SHORT_QUESTION), ["yes", "no"]) for _ in range(count)]
        return responder.time([trial.requests.frame(n)], questions)[0]

    return _compare(trial, one_question=functools.partial(ask, 1), four_questions=functools.partial(ask, 4))


def _fixed_instruction(responder: _TimedResponder, trial: Trial) -> dict[str, Run]:
    """The instruction takes the place of as much of the question, so the prompt stays about as long."""
    requests = trial.requests
    spare = requests.words - len(responder.prompter.tokenizer.encode_text(requests.instruction(0))) - 4
    length = max(INSTRUCTION_TOKENS, responder.manifest.limits.shortest_prefix)
    if length > max(spare, INSTRUCTION_TOKENS):
        raise StillframeError(f"This package keeps no instruction under {length} tokens, as that would be slower.")
    if spare < length:
        raise StillframeError(
            f"The request has no room for an instruction of {length} tokens. "
            f"Use --text-tokens {requests.text_tokens + length - spare} or more."
        )
    fixed = requests.instruction(length)

    def ask(instruction: str | None, n: int) -> dict[str, float]:
        lead = instruction or requests.instruction(length)
        return responder.time([lead, requests.frame(n), requests.question(spare - length)])[0]

    runs = _compare(
        trial, new_instruction=functools.partial(ask, None), fixed_instruction=functools.partial(ask, fixed)
    )
    if responder.time([fixed, requests.frame(0), requests.question(1)])[1].cached_tokens < length:
        raise StillframeError("The fixed instruction was not cached. Check that the chat template keeps it first.")
    return runs


def _compare(trial: Trial, **kinds: Ask) -> dict[str, Run]:
    return alternate(kinds, trial.duration / 5)
