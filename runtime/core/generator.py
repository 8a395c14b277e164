"""The workloads that generate: launches the scheduler's steps, and turns what they sample into outputs."""

import itertools
import math
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from runtime.core.batch import BatchBuilder
from runtime.core.grammar import Grammar, GrammarCompiler
from runtime.core.protocol import Event, Output, Request, SamplingParams, Stats
from runtime.core.scheduler import Chunk, Scheduler
from runtime.core.sequence import Sequence, SequenceError, Tiles
from runtime.core.vision import EncoderCache
from runtime.core.workload import Send, Step, Workload
from runtime.device.executor import Executor
from runtime.errors import InputError
from runtime.package import columns as at
from runtime.package.tokenizer import Tokenizer

_GRAMMAR_POLL_SECONDS = 0.002
_SCORING = SamplingParams()


@dataclass
class _Step(Step):
    chunks: list[Chunk]


@dataclass
class _Group:
    """A request's sequences: one for each reply, or one or more for each query of a job that is scored."""

    request: Request
    by_query: list[list[Sequence]] = field(default_factory=list)
    started: bool = False
    picked: dict[Sequence, np.ndarray] = field(default_factory=dict)
    num_sequences: int = 0
    replies: dict[int, Sequence] = field(default_factory=dict)
    """Those that have not ended, by their index."""


class Generator(Workload):
    """A step reads the tokens of the step before it on the device, so it is launched before that one is collected."""

    def __init__(self, executor: Executor, tokenizer: Tokenizer, send: Send) -> None:
        super().__init__(executor, tokenizer, send)
        prefill = executor.largest("prefill")
        slots, cache_tokens = prefill.values["sequences"].shape[0], prefill.values["cache.0"].shape[0]
        self.scheduler = Scheduler(slots, cache_tokens // at.PAGE, prefill.size, self._may_start)
        self._features = EncoderCache(executor)
        self._batches = BatchBuilder(executor, self._features, tokenizer.size)
        logits = prefill.values["history"].shape[-1]
        self._grammars = GrammarCompiler(tokenizer, executor.manifest.model.end_tokens, logits)
        self._groups: dict[int, _Group] = {}
        self._compiling: dict[int, Future[list[Grammar]]] = {}

    def add(self, request: Request) -> None:
        group = self._groups[request.id] = _Group(request)
        if request.sampling and request.sampling.has_grammar:
            self._compiling[request.id] = self._grammars.compile(request.sampling)
        else:
            self._enqueue(group)

    def abort(self, request_id: int) -> None:
        if compiling := self._compiling.pop(request_id, None):
            compiling.cancel()
        if group := self._groups.pop(request_id, None):
            for sequence in itertools.chain(group.replies.values(), *group.by_query):
                self.scheduler.remove(sequence)

    def abort_reply(self, request_id: int, index: int) -> None:
        if (group := self._groups.get(request_id)) and (sequence := group.replies.get(index)):
            self.scheduler.remove(sequence)
            self._end_reply(sequence)

    @property
    def poll_seconds(self) -> float | None:
        return _GRAMMAR_POLL_SECONDS if self._compiling else None

    def launch(self) -> _Step | None:
        for request_id in [request_id for request_id, grammar in self._compiling.items() if grammar.done()]:
            with self.isolated(request_id):
                self._enqueue(self._groups[request_id], self._compiling.pop(request_id).result())
                self.send([Output(request_id, Event.COMPILED)])
        while True:
            try:
                if not (chunks := self.scheduler.schedule(self._features.encode_tiles)):
                    return None
                program, inputs = self._batches.build(chunks)
                encoded = self._features.end_step()
                break
            except SequenceError as fault:
                # The step will not run, and others may already count on its pages. They all compute theirs again.
                for sequence in self.scheduler.running[::-1]:
                    self.scheduler.preempt(sequence, valid=False)
                self._features.abandon_step()
                self.send([self.fail(fault.request_id, fault.error)])
        launch = self.executor.launch(program, inputs, ["drawn"])
        self.count_step(len(chunks), sum(chunk.stop - chunk.start for chunk in chunks), program.size)
        return _Step([*encoded, launch], chunks)

    def outputs(self, step: _Step) -> list[Output]:
        columns = max(chunk.sequence.num_columns for chunk in step.chunks)
        rows, outputs = step.launches[-1].result()["drawn"][: len(step.chunks), :columns].tolist(), []
        for (sequence, _, _, samples, epoch), row in zip(step.chunks, rows, strict=True):
            if samples and epoch == sequence.epoch:
                try:
                    output = self.advance(sequence, row)
                except Exception as error:
                    output = self.fail(sequence.request_id, error)
                if output:
                    outputs.append(output)
        return outputs

    def advance(self, sequence: Sequence, row: list[float]) -> Output | None:
        """Takes a sequence's row of the sampler's output."""
        token, finite, params = int(row[at.TOKEN]), math.isfinite(row[at.LOGPROB]), sequence.params
        if not finite and sequence.may_share and sequence.has_shared:
            # An overflow spoils the keys before it too, so the pages that it shared may be at fault.
            sequence.may_share = False
            self.scheduler.preempt(sequence, valid=False)
            return None
        sequence.append(token)
        finished = not finite or token in params.stop_token_ids or sequence.num_output_tokens == params.max_tokens
        if finished:
            self.scheduler.remove(sequence, valid=finite)
        elif sequence.grammar:
            self._follow_grammar(sequence, sequence.grammar, token)

        cached = sequence.num_cached_tokens or 0
        output = Output(sequence.request_id, Event.RESULT, False, cached, token, row[at.LOGPROB], index=sequence.index)
        if sequence.picks:
            picked = np.array(row[at.PICKED : at.PICKED + len(sequence.picks)], np.float32)
            output.rows = [picked if finite else np.full_like(picked, np.nan)]
        if params is _SCORING:
            return self._gather(sequence, output.rows[0])
        if top := params.top_logprobs:
            output.top_logprobs = [(int(row[at.TOP_TOKENS + n]), row[at.TOP_VALUES + n]) for n in range(top)]
        output.finished = finished and self._end_reply(sequence)
        return output

    def snapshot(self) -> Stats:
        stats, scheduler, pages = super().snapshot(), self.scheduler, self.scheduler.pages
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting) + len(self._compiling)
        stats.pages_used, stats.pages_total = pages.num_pages - pages.num_free, pages.num_pages
        stats.out_of_pages, stats.preemptions = scheduler.out_of_pages, scheduler.preemptions
        return stats

    def _follow_grammar(self, sequence: Sequence, grammar: Grammar, token: int) -> None:
        grammar.accept(token)
        was_free, sequence.token_mask = sequence.token_mask is None, grammar.token_mask()
        if was_free and sequence.token_mask is not None:
            # A tool call has begun, and a step in flight samples with no mask. That one token is the price for text
            # that never waits for its grammar, in the many replies that call nothing.
            sequence.discard_pending()

    def _end_reply(self, sequence: Sequence) -> bool:
        """True if it was its request's last."""
        replies = self._groups[sequence.request_id].replies
        del replies[sequence.index]
        if not replies:
            del self._groups[sequence.request_id]
        return not replies

    def _enqueue(self, group: _Group, grammars: list[Grammar] | None = None) -> None:
        """A query that is scored is a sequence that samples once.

        Prefix caching computes what a request's sequences share once, and they hold the same pages for it.
        """
        request, context = group.request, self.executor.manifest.limits.context
        if (longest := max(len(query.prompt) + len(query.extra) for query in request.job.queries)) > context:
            raise InputError(
                f"A prompt and its choice have {longest} tokens, and this package takes {context}. "
                "Shorten them, or rebuild with a larger shapes.context."
            )
        media = Tiles(request)
        if params := request.sampling:
            prompt, picks = request.job.queries[0].prompt, tuple(request.job.queries[0].wanted or ())
            for index in range(params.n):
                grammar = grammars[index] if grammars else None
                group.replies[index] = Sequence(request.id, prompt, media, params, picks, grammar, index)
            self.scheduler.waiting += group.replies.values()
            return
        for query in request.job.queries:
            prompt, wanted = query.prompt.extended(query.extra), tuple(query.wanted or ())
            parts = [wanted[first : first + at.MAX_PICKS] for first in range(0, len(wanted), at.MAX_PICKS)] or [()]
            group.by_query.append([Sequence(request.id, prompt, media, _SCORING, picks) for picks in parts])
            group.num_sequences += len(parts)
            self.scheduler.waiting += group.by_query[-1]

    def _gather(self, sequence: Sequence, picked: np.ndarray) -> Output | None:
        """A scored job's one output, once its last sequence has finished."""
        group = self._groups[sequence.request_id]
        group.picked[sequence] = picked
        if len(group.picked) < group.num_sequences:
            return None
        del self._groups[sequence.request_id]
        rows = [np.concatenate([group.picked[part] for part in parts]) for parts in group.by_query]
        cached = group.by_query[0][0].num_cached_tokens or 0
        return Output(sequence.request_id, finished=True, cached_tokens=cached, rows=rows)

    def _may_start(self, sequence: Sequence) -> bool:
        group = self._groups[sequence.request_id]
        group.started = group.started or self.start(group.request)
        if not group.started:
            self.abort(sequence.request_id)
        return group.started
