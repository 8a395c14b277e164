"""The `score` workload: log-probabilities from one pass over the prompt, with no KV cache."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from runtime.core.key_frames import Key, KeyFrames, Result, Reuse, splice
from runtime.core.protocol import Job, Output, Prompt, Request, SamplingParams, shared_length
from runtime.core.sequence import reply_seed
from runtime.core.tree import Capacity, Pass, pack
from runtime.core.vision import Part, VisionEncoder
from runtime.core.workload import Send, Step, Workload
from runtime.device.executor import Executor
from runtime.device.sampling import sample_token, top_tokens
from runtime.errors import InputError
from runtime.package.manifest import Program
from runtime.package.tokenizer import Tokenizer


@dataclass
class _Step(Step):
    """A request whose programs have all been launched."""

    request: Request
    results: dict[int, Result] = field(default_factory=dict)
    """By query."""
    key: Key | None = None
    cached_tokens: int = 0
    reused: float = 0.0
    tokens: int = 0
    padded: int = 0


class Scorer(Workload):
    """Runs one request at a time: its tiles through the vision programs, then its queries through the text ones."""

    def __init__(self, executor: Executor, tokenizer: Tokenizer, send: Send) -> None:
        super().__init__(executor, tokenizer, send)
        tree = executor.largest("tree")
        self._capacity = Capacity(tree.size, tree.values["rows"].shape[0], tree.values["picks"].shape[0])
        self._logits = tree.values["logprobs"].shape[0]
        self._prefix = PrefixCache(executor.manifest.limits.shortest_prefix, executor.largest("prefix").size)
        self._vision = VisionEncoder(executor)
        self._keys = KeyFrames(executor) if executor.manifest.limits.cameras else None
        self._waiting: dict[int, Request] = {}
        self._in_flight = 0

    def add(self, request: Request) -> None:
        longest = max(len(query.prompt) + len(query.extra) for query in request.job.queries)
        if longest > self._capacity.tokens:
            raise InputError(
                f"A prompt and its choice have {longest} tokens, and this package takes {self._capacity.tokens}. "
                "Shorten them, or rebuild with a larger shapes.text_tokens."
            )
        self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)

    def forget_prefix(self) -> None:
        self._prefix.clear()

    def launch(self) -> _Step | None:
        while self._waiting:
            request = self._waiting.pop(next(iter(self._waiting)))
            self._count(+1)
            if self.start(request):
                with self.isolated(request.id):
                    step = self._launch(request)
                    self.count_step(len(request.job.queries), step.tokens, step.padded)
                    return step
                self._prefix.clear()  # Their keys and values may never have been computed.
                if self._keys and request.job.camera:
                    self._keys.drop(request.job.camera.name)
            self._count(-1)
        return None

    def outputs(self, step: _Step) -> list[Output]:
        self._count(-1)
        request = step.request
        try:
            results = (step.results[n] for n in range(len(request.job.queries)))
            rows = [launch.result()["picked"][at] if at else launch.result()["logprobs"] for launch, at in results]
            if self._keys and step.key and not all(np.isfinite(row).all() for row in rows):
                if step.key.overflowed:  # It has read an earlier request's overflow, so it runs again, and next.
                    self._waiting = {request.id: replace(request, deadline=None)} | self._waiting
                    return []
                self._keys.drop_overflowed(step.key)
            output = Output(request.id, finished=True, cached_tokens=step.cached_tokens, reused=step.reused)
            if params := request.sampling:
                replies = [replace(output, index=n, finished=n == params.n - 1) for n in range(params.n)]
                for reply in replies:
                    sample_into(reply, rows[0], self.tokenizer.size, params)
                return replies
            output.rows = rows
        except Exception as error:
            output = self.fail(request.id, error)
        return [output]

    def _count(self, launched: int) -> None:
        self._in_flight += launched
        self.stats.running, self.stats.waiting = min(self._in_flight, 1), len(self._waiting)

    def _launch(self, request: Request) -> _Step:
        job, step = request.job, _Step([], request)
        if reuse := self._keys and self._keys.plan(job):
            return self._launch_keyed(step, reuse)
        self._encode(step, None)
        skip, prefix = self._prefix.match(job)
        if prefix:
            program = self.executor.fitting("prefix", len(prefix))
            step.launches.append(self.executor.launch(program, token_inputs(prefix, program.size)))
        for tree in pack(job, skip, self._capacity):
            prompt = Prompt.join(tree.parts)
            causal = len(tree.rows) == 1 and not skip and len(prompt) <= self.executor.largest("causal").size
            program = self.executor.fitting("causal" if causal else "tree", len(prompt))
            self._launch_pass(step, tree, program, prompt, tree.inputs(program.size, skip))
        step.cached_tokens = 0 if prefix else skip
        return step

    def _launch_keyed(self, step: _Step, reuse: Reuse) -> _Step:
        job, step.key = step.request.job, reuse.key
        step.cached_tokens, step.reused = int(reuse.reused(False).sum()), 1 - float(reuse.computed.mean())
        step.results = {n: known for n, query in enumerate(job.queries) if (known := reuse.recall(query))}
        if len(step.results) == len(job.queries):
            return step
        feature_rows = self._encode(step, reuse)
        for n, tree in enumerate(pack(job, 0, self._capacity)):
            whole = Prompt.join(tree.parts)  # Every pass begins with the tokens that the key frame is about.
            rest = (0, len(whole) - len(reuse.text_rows))
            computed = np.flatnonzero(~np.pad(reuse.reused(n > 0), rest))
            features = whole.features[computed]
            prompt = Prompt(
                whole.ids[computed], np.where(features < 0, -1, feature_rows[features]), whole.positions[computed]
            )
            program = self.executor.fitting("keyed_tree", len(prompt))
            inputs = splice(np.pad(reuse.text_rows, rest), computed) | {
                "rows": np.searchsorted(computed, tree.rows),
                "end": np.array(tree.end),
                "indices": np.pad(computed, (0, program.size - len(computed)), "edge"),
            }
            self._launch_pass(step, tree, program, prompt, inputs)
        for index, result in step.results.items():
            reuse.remember(job.queries[index], result)
        return step

    def _encode(self, step: _Step, reuse: Reuse | None) -> np.ndarray:
        """Launches the vision tower. Returns the row of each image token's features, for those that it computes."""
        tiles = step.request.job.tiles
        stop = sum(map(len, tiles))
        rows = np.arange(stop, dtype=np.int32)
        for tile in reversed(tiles):  # A vision program writes the first rows of the feature buffers.
            start = stop - len(tile)
            if reuse is None:
                step.launches += self._vision.encode(tile, start)
            elif len(tokens := np.flatnonzero(reuse.computed[start:stop])):
                part = Part(tokens, splice(reuse.vision_rows[start:stop], tokens))
                step.launches += self._vision.encode(tile, start, part)
                rows[start + tokens] = start + np.arange(len(tokens))
            stop = start
        return rows

    def _launch_pass(
        self, step: _Step, tree: Pass, program: Program, prompt: Prompt, inputs: dict[str, np.ndarray]
    ) -> None:
        wanted = [step.request.job.queries[index].wanted for index in tree.queries]
        picks = [row * self._logits + token for row, tokens in enumerate(wanted) for token in tokens or ()]
        inputs = inputs | token_inputs(prompt, program.size) | {"picks": np.array(picks, np.int32)}
        launch = self.executor.launch(program, inputs, ["picked", "logprobs"] if wanted[0] is None else ["picked"])
        step.launches.append(launch)
        step.tokens, step.padded, start = step.tokens + len(prompt), step.padded + program.size, 0
        for index, tokens in zip(tree.queries, wanted, strict=True):
            step.results[index] = launch, None if tokens is None else slice(start, start := start + len(tokens))


class PrefixCache:
    """Keeps the keys and values of one text prefix, once two requests in a row have begun with it."""

    def __init__(self, shortest: int, capacity: int) -> None:
        self._shortest, self._capacity = shortest, capacity
        self.clear()

    def clear(self) -> None:
        self._held = self._last = np.zeros(0, np.int32)

    def match(self, job: Job) -> tuple[int, Prompt | None]:
        """How many tokens to skip, and the prefix whose keys and values must be computed first, if any."""
        first = job.queries[0].prompt
        length = min(self._capacity, *(min(first.shared_length(prompt), len(prompt) - 1) for prompt in job.prompts))
        # Every picture has the same ids, so nothing from its first token on may be kept.
        prefix = first[: min([length, *np.flatnonzero(first.features >= 0)[:1].tolist()])]
        held, repeated = shared_length(prefix.ids, self._held), shared_length(prefix.ids, self._last)
        # All of it or none: an overflow late in the text spoils the keys of its start too.
        held = held if held == len(self._held) else 0
        self._last = prefix.ids.copy()  # A view would keep its whole message, with the pixels.
        if repeated < held + self._shortest:
            return held, None
        self._held = self._last[:repeated]
        return repeated, prefix[:repeated]


def sample_into(output: Output, logprobs: np.ndarray, vocabulary: int, params: SamplingParams) -> None:
    """This workload has no sampler on the device, and generates one token."""
    if not np.isfinite(logprobs).all():
        output.logprob = np.nan
        return
    logprobs = scores = logprobs[:vocabulary]  # The ids beyond have logits but no token.
    if params.logit_bias:
        scores = logprobs.copy()
        scores[list(params.logit_bias)] += list(params.logit_bias.values())
    temperature = params.effective_temperature
    uniform = np.random.default_rng(reply_seed(params, output.index)).random() if temperature else 0.0
    output.token = sample_token(scores, uniform, temperature, params.top_k, params.top_p, params.min_p)
    output.logprob = float(logprobs[output.token])
    output.top_logprobs = [(token, float(logprobs[token])) for token in top_tokens(logprobs, params.top_logprobs)]


def token_inputs(prompt: Prompt, size: int) -> dict[str, np.ndarray]:
    """Pads with text. Feature row 0 may be an earlier picture's overflow, and attention lets a NaN through its mask."""
    rows = np.full(size, -1, np.int32)
    rows[: len(prompt)] = prompt.features
    return {"ids": prompt.ids, "feature_rows": rows, "positions": prompt.positions}
