"""Runs a job: the picture's tiles through the vision programs, then its queries through the text programs."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from runtime.errors import InputError
from runtime.execution.executor import Executor, Launch
from runtime.execution.vision import Vision
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.prompts import Prompt
from runtime.loop import settle
from runtime.scoring.job import Job, Scores, Task
from runtime.scoring.prefix import PrefixCache
from runtime.scoring.tree import Capacity, Pass, pack


@dataclass
class _Running:
    """A job whose programs have all been launched."""

    scorer: "Scorer"
    task: Task
    launches: list[Launch]
    passes: list[tuple[Pass, Launch]]
    cached_tokens: int

    def ready(self) -> bool:
        return self.launches[-1].ready()

    def land(self) -> None:
        rows: dict[int, np.ndarray] = {}
        for packed, launch in self.passes:
            outputs, start = launch.result(), 0
            for index in packed.queries:
                wanted = self.task.job.queries[index].wanted
                rows[index] = outputs["logprobs"] if wanted is None else outputs["picked"][start : start + len(wanted)]
                start += len(wanted or ())
        seconds: dict[str, float] = defaultdict(float)
        for launch in self.launches:
            launch.result()
            seconds[launch.kind] += launch.seconds
            self.scorer.seconds[launch.kind] += launch.seconds
        settle(self.task.future, Scores([rows[n] for n in range(len(rows))], self.cached_tokens, dict(seconds)))


class Scorer:
    def __init__(self, executor: Executor) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.steps = self.rows = self.tokens = self.padding = 0
        self._executor = executor
        tree = executor.largest("tree")
        self._capacity = Capacity(tree.size, tree.values["rows"].shape[0], tree.values["picks"].shape[0])
        self._vocabulary = tree.values["logprobs"].shape[0]
        self._prefix = PrefixCache(executor.manifest.limits.shortest_prefix, executor.largest("prefix").size)
        self._vision = Vision(executor)
        self._waiting: deque[Task] = deque()

    def add(self, task: Task) -> None:
        longest = max(len(query.prompt) + len(query.extra) for query in task.job.queries)
        if longest > self._capacity.tokens:
            raise InputError(
                f"A prompt and its choice have {longest} tokens, and this package takes {self._capacity.tokens}. "
                "Shorten them, or rebuild with a larger shapes.text_tokens."
            )
        self._waiting.append(task)

    def launch(self) -> _Running | None:
        """The whole of the next job."""
        while self._waiting and not _starts(self._waiting[0]):
            self._waiting.popleft()
        if not self._waiting:
            return None
        task = self._waiting.popleft()
        job = task.job
        self.steps, self.rows = self.steps + 1, self.rows + len(job.queries)
        launches = self._see(job.picture) if job.picture else []
        skip, lead = self._prefix.admit(job.queries)
        if lead:
            program = self._executor.fitting("prefix", len(lead))
            launches.append(self._executor.launch(program, _tokens(lead, program.size)))
        passes = [(packed, self._read(job, packed, skip)) for packed in pack(job.queries, skip, self._capacity)]
        return _Running(self, task, launches + [launch for _, launch in passes], passes, 0 if lead else skip)

    def close(self) -> None:
        self._executor.close()

    def _see(self, picture: Picture) -> list[Launch]:
        """Fills the feature buffers. A program writes their first rows, so the last tile goes first."""
        launches, start = [], sum(map(len, picture.tiles))
        for tile in reversed(picture.tiles):
            start -= len(tile)
            launches += self._vision.see(tile, start)
        return launches

    def _read(self, job: Job, packed: Pass, skip: int) -> Launch:
        prompt = Prompt.join(packed.parts)
        plain = len(packed.rows) == 1 and not skip and len(prompt) <= self._executor.largest("causal").size
        program = self._executor.fitting("causal" if plain else "tree", len(prompt))
        self.tokens, self.padding = self.tokens + len(prompt), self.padding + program.size - len(prompt)
        wanted = [job.queries[index].wanted for index in packed.queries]
        picks = [row * self._vocabulary + token for row, tokens in enumerate(wanted) for token in tokens or ()]
        inputs = _tokens(prompt, program.size) | {
            "rows": np.array(packed.rows, np.int32),
            "picks": np.array(picks, np.int32),
            "end": np.array([*packed.end, *range(len(prompt) + 1, program.size + 1)], np.int32),
            "prefix_length": np.array([skip], np.int32),
        }
        return self._executor.launch(program, inputs, ["picked", "logprobs"] if wanted[0] is None else ["picked"])


def _starts(task: Task) -> bool:
    return not task.future.cancelled() and (not task.job.ticket or task.job.ticket.start())


def _tokens(prompt: Prompt, size: int) -> dict[str, np.ndarray]:
    """Pads with text. Row 0 may be an earlier picture's overflow, and attention lets a NaN through its mask."""
    rows = np.full(size, -1, np.int32)
    rows[: len(prompt)] = prompt.features
    return {"ids": prompt.ids, "feature_rows": rows, "positions": prompt.positions}
