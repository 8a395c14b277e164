"""Answers parsed requests from one package. The Python API and the HTTP routes are both thin layers over this."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from runtime import memory
from runtime.answers.choices import Question
from runtime.answers.deciding import decide
from runtime.answers.guide import Guides
from runtime.answers.options import Options, read_options
from runtime.answers.results import Answer, Delta, Reply, Usage
from runtime.answers.sampling import likeliest, sample
from runtime.answers.transcript import Thinking, Transcript, thinking_after
from runtime.errors import InputError, NumericError
from runtime.execution.executor import Executor
from runtime.generation import columns as at
from runtime.generation import sequence
from runtime.generation.generator import Generator
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.messages import Message
from runtime.inputs.prompts import Prompt, Prompter
from runtime.loop import Loop, Ticket, Workload
from runtime.package.folder import Package
from runtime.scoring.job import Job, Query, Scores, Task
from runtime.scoring.scorer import Scorer

Listener = Callable[[Delta], None]
"""Hears of each token on the loop's thread, so it must be quick."""

# A GPU takes seconds at most for a step, and a lost one may never answer. A CPU can be slower, and is not timed.
MAX_STEP_SECONDS = 120


def open_workload(executor: Executor, vocabulary: int) -> Workload:
    return Generator(executor, vocabulary) if executor.manifest.limits.context else Scorer(executor)


class Responder:
    """Prepares each request on its caller's thread, and hands the device's share to the loop. Thread-safe."""

    def __init__(self, folder: str | Path) -> None:
        """Loads the package and captures every program, so that the first request is as fast as the rest."""
        package = Package.open(folder)
        self.manifest = manifest = package.manifest
        self.prompter = Prompter(package)
        tokenizer = self.prompter.tokenizer
        self.loop = Loop(lambda: open_workload(Executor(package), tokenizer.size))
        # Also at exit, when a thread that is still inside a GPU library would abort the process.
        weakref.finalize(self, self.loop.close, cancel=True)
        logits = next((p.values["history"].shape[-1] for p in manifest.programs if "history" in p.values), 0)
        self._guides = Guides(tokenizer, manifest.model.end_tokens, logits)
        memory.trim()

    @property
    def name(self) -> str:
        """The model's name, which says so when its weights are random."""
        return self.manifest.model.title

    @property
    def max_tokens(self) -> int:
        """The context, or in a `score` package the longest prompt: the largest picture and the most text."""
        limits = self.manifest.limits
        return limits.context or self.manifest.model.layout.max_tokens + limits.text_tokens

    @property
    def slots(self) -> int:
        """How many requests can run at once."""
        return self.manifest.limits.batch or 1

    @property
    def cramped(self) -> bool:
        """Whether the cache lets fewer run at the moment."""
        return isinstance(self.loop.workload, Generator) and self.loop.workload.scheduler.cramped

    @property
    def failure(self) -> str | None:
        """What became of the device, if only a new process could answer now."""
        since = self.loop.busy_since
        hung = since and "cpu" not in self.manifest.devices and time.monotonic() - since > MAX_STEP_SECONDS
        if hung and not self.loop.failure:
            self.loop.failure = f"The device has not answered for {MAX_STEP_SECONDS} s. Start a new process."
        return self.loop.failure

    @property
    def healthy(self) -> bool:
        """Whether a request can be answered now."""
        return self.loop.running and not self.failure

    def close(self) -> None:
        """Finishes the requests under way and frees the device."""
        self.loop.close()

    def options(self, given: Mapping[str, Any]) -> Options:
        """Checks a request's options, and fills in the package's defaults."""
        options = read_options(given, self.manifest.model.sampling)
        options.check_tokens(self.prompter.tokenizer.size)
        if options.response_format and not self.manifest.limits.context:
            raise InputError(
                "response_format needs more than the one token that this package gives. Rebuild with workload=chat.",
                "response_format",
            )
        if options.sampling.repetition_penalty != 1 and not self.manifest.limits.context:
            raise InputError("repetition_penalty needs workload=chat. Leave it out, or rebuild.", "repetition_penalty")
        return options

    def chat(
        self,
        messages: Sequence[Message],
        options: Options,
        listener: Listener | None = None,
        ticket: Ticket | None = None,
    ) -> Future[Reply]:
        """Starts the model's next turn. Any thread may cancel it, which frees its slot and pages at the next step."""
        prompter = self.prompter
        picture, (prompt,) = prompter.build([messages], options.chat_template_kwargs, options.mm_processor_kwargs)
        thinking = thinking_after(prompt.ids.tolist(), prompter.tokenizer, prompter.template_thinks)
        return self._start(picture, prompt, thinking, options, listener, ticket)

    def complete(
        self,
        prompt: str | Sequence[int],
        options: Options,
        listener: Listener | None = None,
        ticket: Ticket | None = None,
    ) -> Future[Reply]:
        """Starts to continue a text, with no template."""
        return self._start(None, self.prompter.build_text(prompt), Thinking.NEVER, options, listener, ticket)

    def decide(
        self, messages: Sequence[Message], questions: Sequence[Question], ticket: Ticket | None = None
    ) -> tuple[list[Answer], Usage]:
        """Answers closed questions about the same messages."""
        return decide(
            self.prompter, lambda job: self.score(dataclasses.replace(job, ticket=ticket)), messages, questions
        )

    def score(self, job: Job) -> Scores:
        """Log-probabilities at these rows of these sequences."""
        task = Task(job, media=sequence.Media(job.picture) if self.manifest.limits.context else None)
        self._submit(task, job.picture, job.ticket)
        try:
            scores = task.future.result()
        finally:
            task.future.cancel()  # After Ctrl-C.
        if not all(np.isfinite(row).all() for row in scores.rows):
            raise _overflow(self.manifest.dtype)
        return scores

    def _submit(self, request: Task | sequence.Sequence, picture: Picture | None, ticket: Ticket | None) -> None:
        if ticket:
            ticket.prepared(request.future, sum(tile.pixels.nbytes for tile in picture.tiles) if picture else 0)
        self.loop.submit(request)

    def _start(
        self,
        picture: Picture | None,
        prompt: Prompt,
        thinking: Thinking,
        options: Options,
        listener: Listener | None,
        ticket: Ticket | None,
    ) -> Future[Reply]:
        tokenizer, sampling, pending = self.prompter.tokenizer, options.sampling, Future[Reply]()
        room = max(self.manifest.limits.context - len(prompt), 1)
        limit = min(options.max_tokens or room, room)
        transcript = Transcript(tokenizer, options, self.manifest.model.end_tokens, limit, thinking)
        if self.manifest.limits.context:
            guide = self._guides.start(options.response_format, thinking) if options.response_format else None
            read = functools.partial(self._read, transcript, sampling.top_logprobs, listener)
            media = sequence.Media(picture)
            reply = sequence.Sequence(prompt, media, read, limit, sampling, guide, future=pending, ticket=ticket)
            self._submit(reply, picture, ticket)
            return pending

        scores = self.score(Job(picture, [Query(prompt)], ticket))
        logprobs = scores.rows[0][: tokenizer.size]  # The ids beyond have logits but no token.
        token, usage = sample(logprobs, sampling), Usage(len(prompt), scores.cached_tokens, 1)
        top = [(other, float(logprobs[other])) for other in likeliest(logprobs, sampling.top_logprobs)]
        delta = transcript.add(token, float(logprobs[token]), top, usage)
        if listener:
            listener(delta)
        pending.set_result(transcript.reply(usage))
        return pending

    def _read(
        self, transcript: Transcript, top: int, listener: Listener | None, row: list[float], usage: Usage
    ) -> Reply | None:
        if not -np.inf < row[at.LOGPROB] < np.inf:
            raise _overflow(self.manifest.dtype)
        others = [(int(row[at.TOP_TOKENS + n]), row[at.TOP_VALUES + n]) for n in range(top)] if top else ()
        delta = transcript.add(int(row[at.TOKEN]), row[at.LOGPROB], others, usage)
        if listener:
            listener(delta)
        return transcript.reply(usage) if delta.finish_reason else None


def _overflow(dtype: str) -> NumericError:
    return NumericError(
        f"The model overflowed in {dtype}: its logits are not finite, so there is no answer. "
        f"Rebuild with dtype={'bfloat16' if dtype == 'float16' else 'float32'}."
    )
