"""Answers parsed requests from one package. The Python API and the HTTP routes are both thin layers over this."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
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
from runtime.generation.pending import Pending
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.messages import Message
from runtime.inputs.prompts import Prompt, Prompter
from runtime.loop import Loop, Workload
from runtime.package.folder import Package
from runtime.scoring.job import Job, Query, Scores, Task
from runtime.scoring.scorer import Scorer

Listener = Callable[[Delta], None]
"""Hears of each token on the loop's thread, so it must be quick."""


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
    def healthy(self) -> bool:
        """Whether a request can be answered now."""
        return self.loop.running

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

    def chat(self, messages: Sequence[Message], options: Options, listener: Listener | None = None) -> Pending:
        """Starts the model's next turn."""
        prompter = self.prompter
        picture, (prompt,) = prompter.build([messages], options.chat_template_kwargs, options.mm_processor_kwargs)
        thinking = thinking_after(prompt.ids.tolist(), prompter.tokenizer, prompter.template_thinks)
        return self._start(picture, prompt, thinking, options, listener)

    def complete(self, prompt: str | Sequence[int], options: Options, listener: Listener | None = None) -> Pending:
        """Starts to continue a text, with no template."""
        return self._start(None, self.prompter.build_text(prompt), Thinking.NEVER, options, listener)

    def decide(self, messages: Sequence[Message], questions: Sequence[Question]) -> tuple[list[Answer], Usage]:
        """Answers closed questions about the same messages."""
        return decide(self.prompter, self.score, messages, questions)

    def score(self, job: Job) -> Scores:
        """Log-probabilities at these rows of these sequences."""
        self.loop.submit(task := Task(job))
        try:
            scores = task.future.result()
        finally:
            task.future.cancel()  # After Ctrl-C.
        if not all(np.isfinite(row).all() for row in scores.rows):
            raise _overflow(self.manifest.dtype)
        return scores

    def _start(
        self, picture: Picture | None, prompt: Prompt, thinking: Thinking, options: Options, listener: Listener | None
    ) -> Pending:
        tokenizer, sampling, pending = self.prompter.tokenizer, options.sampling, Pending()
        room = max(self.manifest.limits.context - len(prompt), 1)
        limit = min(options.max_tokens or room, room)
        transcript = Transcript(tokenizer, options, self.manifest.model.end_tokens, limit, thinking)
        if self.manifest.limits.context:
            guide = self._guides.start(options.response_format, thinking) if options.response_format else None
            read = functools.partial(self._read, transcript, sampling.top_logprobs, listener)
            media = sequence.Media(picture)
            self.loop.submit(sequence.Sequence(prompt, media, read, limit, sampling, guide, future=pending.reply))
            return pending

        scores = self.score(Job(picture, [Query(prompt)]))
        logprobs = scores.rows[0][: tokenizer.size]  # The ids beyond have logits but no token.
        token, usage = sample(logprobs, sampling), Usage(len(prompt), scores.cached_tokens, 1)
        top = [(other, float(logprobs[other])) for other in likeliest(logprobs, sampling.top_logprobs)]
        delta = transcript.add(token, float(logprobs[token]), top, usage)
        if listener:
            listener(delta)
        pending.reply.set_result(transcript.reply(usage))
        return pending

    def _read(
        self, transcript: Transcript, top: int, listener: Listener | None, drawn: np.ndarray, usage: Usage
    ) -> Reply | None:
        row = drawn[: at.TOP_VALUES + top if top else at.TOP_TOKENS].tolist()
        if not -np.inf < row[at.LOGPROB] < np.inf:
            raise _overflow(self.manifest.dtype)
        others = [(int(row[at.TOP_TOKENS + n]), row[at.TOP_VALUES + n]) for n in range(top)]
        delta = transcript.add(int(row[at.TOKEN]), row[at.LOGPROB], others, usage)
        if listener:
            listener(delta)
        return transcript.reply(usage) if delta.finish_reason else None


def _overflow(dtype: str) -> NumericError:
    return NumericError(
        f"The model overflowed in {dtype}: its logits are not finite, so there is no answer. "
        f"Rebuild with dtype={'bfloat16' if dtype == 'float16' else 'float32'}."
    )
