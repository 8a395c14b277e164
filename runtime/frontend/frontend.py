"""Answers parsed requests from one package. The Python API, HTTP, `watch` and Ray's replicas are layers over this."""

import dataclasses
import functools
import logging
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from runtime.core.protocol import Abort, Camera, CoreClient, Job, Output, Query, Request, SamplingParams, Thinking
from runtime.core.transport import start_core
from runtime.errors import InputError, NumericError
from runtime.frontend.choices import Question, Scores, decide
from runtime.frontend.detokenizer import Detokenizer, thinking_after
from runtime.frontend.lifecycle import REPLY_TOKEN_BYTES, Lifecycle, Tracker
from runtime.frontend.limits import ContextError
from runtime.frontend.messages import Message
from runtime.frontend.options import Options, read_options
from runtime.frontend.prompts import Prompter
from runtime.frontend.results import Answer, Delta, Reply, Usage
from runtime.frontend.schema import SchemaChecker
from runtime.frontend.template import NO_TOOLS
from runtime.package.folder import Package
from runtime.package.tokenizer import CALL, Tokenizer
from runtime.platform import memory

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# The most of one request's queries, and of their tokens, that the core of a package that generates holds at a time.
MAX_SEQUENCES, MAX_SEQUENCE_TOKENS = 256, 2**20
_NEVER = -1e9  # A bias that no penalty undoes.

Listener = Callable[[Delta], None]
"""Hears of each token on the thread that all requests share, so it must be quick."""


class Frontend:
    """Prepares each request on its caller's thread, and sends the rest of the work to the core. Thread-safe."""

    def __init__(
        self, package: Package | str | Path, connect: Callable[[Package, Tokenizer], CoreClient] = start_core
    ) -> None:
        """By default it starts a core of its own, on a thread."""
        package = package if isinstance(package, Package) else Package.open(package)
        self.manifest = package.manifest
        self.prompter = Prompter(package)
        self.core = Tracker(connect(package, self.prompter.tokenizer), self.manifest)
        # Also at exit, when a thread that is still inside a GPU library would abort the process.
        weakref.finalize(self, self.core.close, abort=True)
        self._schemas = SchemaChecker()
        self.warn_once = functools.cache(_log.warning)
        memory.trim()

    @property
    def name(self) -> str:
        """The model's name, which says so when its weights are random."""
        return self.manifest.model.title

    def close(self) -> None:
        """Finishes the requests under way and frees the device."""
        self.core.close()

    def options(self, given: Mapping[str, Any]) -> Options:
        """Checks a request's options, and fills in the package's defaults."""
        options = read_options(given, self.manifest.model.sampling)
        options.check_tokens(self.prompter.tokenizer.size)
        if options.tools and not self.prompter.calls_tools:
            if options.tools.required:
                raise InputError(f"{NO_TOOLS} Set tool_choice to auto, or build Qwen3 or Qwen3-VL.", "tool_choice")
            self.warn_once(f"{NO_TOOLS} So the tools of requests are ignored. Qwen3 and Qwen3-VL call tools.")
            options = dataclasses.replace(options, tools=None)
        if not self.manifest.generates:
            if options.tools and options.tools.required:
                cause = "A tool call needs more than the one token that this package gives."
                raise InputError(f"{cause} Rebuild with workload=chat.", "tool_choice")
            if options.response_format:
                cause = "response_format needs more than the one token that this package gives."
                raise InputError(f"{cause} Rebuild with workload=chat.", "response_format")
            if options.sampling.repetition_penalty != 1:
                cause = "repetition_penalty needs workload=chat."
                raise InputError(f"{cause} Leave it out, or rebuild.", "repetition_penalty")
        return options

    def chat(
        self,
        messages: Sequence[Message],
        options: Options,
        listener: Listener | None = None,
        lifecycle: Lifecycle | None = None,
    ) -> Future[Reply]:
        """Starts the model's next turn."""
        prompter, lifecycle = self.prompter, lifecycle or Lifecycle()
        tools = options.tools.listed if options.tools else ()
        try:
            tiles, (prompt,) = prompter.build(
                [messages], options.chat_template_kwargs, options.mm_processor_kwargs, lifecycle, tools=tools
            )
        except ContextError as error:
            if tools:  # A client may add thousands of tokens of them, which its user never sees.
                error.args = (f"{error} The request's {len(tools)} tools are part of its prompt.",)
            raise
        thinking = thinking_after(prompt.ids.tolist(), prompter.tokenizer, prompter.template_thinks)
        return self._generate(Job(tiles, [Query(prompt)]), thinking, options, listener, lifecycle)

    def complete(
        self,
        prompt: str | Sequence[int],
        options: Options,
        listener: Listener | None = None,
        lifecycle: Lifecycle | None = None,
    ) -> Future[Reply]:
        """Starts to continue a text, with no template."""
        job = Job((), [Query(self.prompter.build_text(prompt))])
        return self._generate(job, Thinking.NEVER, options, listener, lifecycle or Lifecycle())

    def decide(
        self,
        messages: Sequence[Message],
        questions: Sequence[Question],
        lifecycle: Lifecycle | None = None,
        media_kwargs: Mapping[str, Any] = {},
        camera: Camera | None = None,
    ) -> tuple[list[Answer], Usage]:
        """Answers closed questions about the same messages. `media_kwargs` is vLLM's `mm_processor_kwargs`."""
        lifecycle = lifecycle or Lifecycle()
        if camera and not self.manifest.limits.cameras:
            self.warn_once(
                "A request names a camera, and this package has no room for key frames, so every frame is computed "
                "whole. To reuse them, build with workload=score shapes.cameras=1."
            )
        score = functools.partial(self.score, lifecycle=lifecycle)
        return decide(self.prompter, score, messages, questions, lifecycle, media_kwargs, camera)

    def score(self, job: Job, lifecycle: Lifecycle | None = None) -> Scores:
        """Waits for each query's log-probabilities."""
        lifecycle, size = lifecycle or Lifecycle(), len(job.queries)
        if self.manifest.generates:
            # There each query is a sequence with a copy of its prompt, and other requests wait behind them all.
            size = min(MAX_SEQUENCES, max(1, MAX_SEQUENCE_TOKENS // max(map(len, job.prompts))))
        batches = (
            replace(job, queries=job.queries[first : first + size]) for first in range(0, len(job.queries), size)
        )
        outputs = [wait_for(self._submit(batch, None, lifecycle, lambda output: output)) for batch in batches]
        rows = [row for output in outputs for row in output.rows]
        if not all(np.isfinite(row).all() for row in rows):
            raise overflow(self.manifest.dtype)
        return Scores(rows, outputs[0].cached_tokens, outputs[0].reused)

    def _generate(
        self, job: Job, thinking: Thinking, options: Options, listener: Listener | None, lifecycle: Lifecycle
    ) -> Future[Reply]:
        tokenizer, prompt_tokens, dtype = self.prompter.tokenizer, len(job.queries[0].prompt), self.manifest.dtype
        room = self.prompter.limit.room_for_reply(prompt_tokens)
        schema, tools, slow = self._schemas.check(options.response_format, options.tools, lifecycle)
        no_calls = {tokenizer.controls[CALL]: _NEVER} if options.tools and not tools else {}
        params = replace(
            options.sampling,
            top_k=min(options.sampling.top_k, tokenizer.size),
            max_tokens=min(options.max_tokens or room, room),
            stop_token_ids=options.stop_tokens(self.manifest.model.end_tokens),
            logit_bias=options.sampling.logit_bias | no_calls,
            schema=schema,
            tools=tools,
            thinking=thinking,
            slow_grammar=slow,
        )
        texts = [Detokenizer(tokenizer, params, options.stop, options.skip_special_tokens, n) for n in range(params.n)]
        replies: dict[int, Reply] = {}
        send, token_bytes = self.core.client.send, REPLY_TOKEN_BYTES * (1 + params.top_logprobs)

        def read(output: Output) -> Reply | None:
            if output.index in replies:  # It has met a stop string, and the core had not yet heard.
                return None
            if not -np.inf < output.logprob < np.inf:
                raise overflow(dtype)
            lifecycle.hold(token_bytes)
            detokenizer = texts[output.index]
            usage = Usage(prompt_tokens, output.cached_tokens, len(detokenizer) + 1)
            delta = detokenizer.add(output.token, output.logprob, output.top_logprobs, usage)
            if listener:
                listener(delta)
            if not delta.finish_reason:
                return None
            replies[output.index] = detokenizer.reply(usage)
            if len(replies) < params.n:
                send(Abort(output.id, output.index))
                return None
            return dataclasses.replace(replies[0], others=tuple(replies[n] for n in range(1, params.n)))

        future = self._submit(job, params, lifecycle, read)
        if slow:
            lifecycle.await_grammar(future)
        if not self.manifest.generates:  # It runs one request at a time, so more would only hold their pixels.
            wait_for(future)
        return future

    def _submit(
        self, job: Job, params: SamplingParams | None, lifecycle: Lifecycle, read: Callable[[Output], _T | None]
    ) -> Future[_T]:
        if self.manifest.embeds:
            raise InputError("This package gives embeddings alone. Rebuild with workload=score or workload=chat.")
        hashes = [tile.content_hash() for tile in job.tiles] if self.manifest.generates else []
        request = Request(secrets.randbits(63), job, params, hashes, lifecycle.deadline)
        return self.core.submit(request, lifecycle, read)


def wait_for(future: Future[_T]) -> _T:
    """Its result. After Ctrl-C, the request is aborted."""
    try:
        return future.result()
    finally:
        future.cancel()


def overflow(dtype: str, outputs: str = "logits") -> NumericError:
    return NumericError(
        f"The model overflowed in {dtype}: its {outputs} are not finite, so there is no answer. "
        f"Rebuild with dtype={'bfloat16' if dtype == 'float16' else 'float32'}."
    )
