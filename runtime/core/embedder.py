"""The `embed` workload: the last token's hidden state from one pass, with no KV cache and no LM head."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runtime.core.protocol import Output, Prompt, Request, shared_length
from runtime.core.scorer import token_inputs
from runtime.core.tree import Pass
from runtime.core.vision import VisionEncoder
from runtime.core.workload import Send, Step, Workload
from runtime.device.executor import Executor, Launch
from runtime.package.tokenizer import Tokenizer

# An input that takes more than this share of a step runs alone, where attention needs no mask.
SHORT = 1 / 4


@dataclass
class _Pending:
    request: Request
    started: bool = False
    rows: dict[int, np.ndarray] = field(default_factory=dict)


class _Input(NamedTuple):
    owner: _Pending
    query: int
    prompt: Prompt
    alone: bool


@dataclass
class _Step(Step):
    inputs: list[_Input]


class Embedder(Workload):
    """Each query of a job is an input. Short ones share a step, whichever requests they come from, in order of arrival.

    Tree attention keeps them apart, and computes once the tokens that neighbours begin with, such as an instruction.
    """

    def __init__(self, executor: Executor, tokenizer: Tokenizer, send: Send) -> None:
        super().__init__(executor, tokenizer, send)
        self._max_tokens, self._max_inputs = executor.largest("tree").size, executor.manifest.limits.batch
        self._vision = VisionEncoder(executor)
        self._waiting: deque[_Input] = deque()

    def add(self, request: Request) -> None:
        owner, short = _Pending(request), SHORT * self._max_tokens
        prompts = (query.prompt for query in request.job.queries)
        self._waiting += (_Input(owner, n, prompt, len(prompt.ids) > short) for n, prompt in enumerate(prompts))

    def abort(self, request_id: int) -> None:
        self._waiting = deque(each for each in self._waiting if each.owner.request.id != request_id)

    def launch(self) -> _Step | None:
        tree, inputs, launches = Pass(), list[_Input](), list[Launch]()
        previous, row = np.zeros(0, np.int32), self._vision.scratch_rows
        while self._waiting and len(inputs) < self._max_inputs:
            owner, _, prompt, alone = each = self._waiting[0]
            request, text = owner.request, prompt.ids
            shared = shared_length(text, previous)
            if inputs and (alone or inputs[0].alone or len(tree.end) + len(text) - shared > self._max_tokens):
                break
            self._waiting.popleft()
            if not (owner.started or self.start(request)):
                self.abort(request.id)
                continue
            owner.started = True
            if request.job.tiles:
                if not self._encode(request, row, launches):
                    continue
                visual = prompt.features >= 0
                text = text[: visual.argmax()]  # Every picture has the same ids, so no other input may share them.
                prompt = Prompt(prompt.ids, np.where(visual, prompt.features + row, -1), prompt.positions)
                row += sum(map(len, request.job.tiles))
            tree.add(len(inputs), prompt, shared, 0)
            inputs.append(each)
            previous = text
        self.stats.running, self.stats.waiting = len(inputs), len(self._waiting)
        return _Step([*launches, self._launch_pass(tree.close())], inputs) if inputs else None

    def outputs(self, step: _Step) -> list[Output]:
        rows, outputs = step.launches[-1].result()["embeddings"][: len(step.inputs)], []
        for each, row, finite in zip(step.inputs, rows, np.isfinite(rows).all(1).tolist(), strict=True):
            if not finite and len(step.inputs) > 1:  # Attention lets one input's NaN through its mask to the others.
                self._waiting.appendleft(each._replace(alone=True))
                continue
            request, found = each.owner.request, each.owner.rows
            found[each.query] = row
            if len(found) == len(request.job.queries):
                outputs.append(Output(request.id, finished=True, rows=[found[n] for n in range(len(found))]))
        return outputs

    def _encode(self, request: Request, row: int, launches: list[Launch]) -> bool:
        """Launches the vision tower, for features from this row on. False if the request has failed."""
        with self.isolated(request.id):
            for tile in request.job.tiles:
                launches += self._vision.encode(tile, row)
                row += len(tile)
            return True
        return False

    def _launch_pass(self, tree: Pass) -> Launch:
        prompt = Prompt.join(tree.parts)
        program = self.executor.fitting("causal" if len(tree.rows) == 1 else "tree", len(prompt))
        self.count_step(len(tree.rows), len(prompt), program.size)
        inputs = token_inputs(prompt, program.size) | tree.inputs(program.size)
        return self.executor.launch(program, inputs, ["embeddings"])
