"""Launches the scheduler's steps, and hands what they draw to their sequences."""

import math
from collections import defaultdict
from dataclasses import dataclass

from runtime.execution.executor import Executor, Launch
from runtime.generation import columns as at
from runtime.generation.batch import Batcher
from runtime.generation.features import Features
from runtime.generation.queries import split_task
from runtime.generation.scheduler import Chunk, Scheduler
from runtime.generation.sequence import Sequence
from runtime.loop import settle
from runtime.scoring.job import Task


@dataclass
class _Step:
    generator: "Generator"
    chunks: list[Chunk]
    launches: list[Launch]

    def ready(self) -> bool:
        return self.launches[-1].ready()

    def land(self) -> None:
        drawn = self.launches[-1].result()["drawn"]
        for launch in self.launches:
            launch.result()
            self.generator.seconds[launch.kind] += launch.seconds
        width = max(chunk.sequence.columns for chunk in self.chunks)
        for chunk, row in zip(self.chunks, drawn[: len(self.chunks), :width].tolist(), strict=True):
            if chunk.draws and chunk.stay == chunk.sequence.stay:
                self.generator.deliver(chunk.sequence, row)


class Generator:
    """A step takes its tokens from the step before it on the device, so it is launched before that one has landed."""

    def __init__(self, executor: Executor, vocabulary: int) -> None:
        prefill = executor.largest("prefill")
        slots, places = prefill.values["sequences"].shape[0], prefill.values["cache.0"].shape[0]
        self.scheduler = Scheduler(slots, places // at.PAGE, prefill.size)
        self.seconds: dict[str, float] = defaultdict(float)
        """The device's time so far, by kind of program."""
        self.steps = self.rows = self.tokens = self.padding = 0
        """The steps so far, and their sequences, real tokens and tokens of padding."""
        self._executor, self._features = executor, Features(executor)
        self._batcher = Batcher(executor, self._features, vocabulary)

    def add(self, request: Sequence | Task) -> None:
        sequences = (
            split_task(request, self._executor.manifest.limits.context) if isinstance(request, Task) else [request]
        )
        for sequence in sequences:
            self.scheduler.add(sequence)

    def launch(self) -> _Step | None:
        if not (chunks := self.scheduler.plan(self._features.reach)):
            return None
        program, arrays = self._batcher.arrays(chunks)
        launch, size = self._executor.launch(program, arrays, ["drawn"]), sum(c.stop - c.start for c in chunks)
        self.steps, self.rows = self.steps + 1, self.rows + len(chunks)
        self.tokens, self.padding = self.tokens + size, self.padding + program.size - size
        return _Step(self, chunks, [*self._features.end_step(), launch])

    def close(self) -> None:
        self._executor.close()

    def deliver(self, sequence: Sequence, row: list[float]) -> None:
        sound = math.isfinite(row[at.LOGPROB])
        if not sound and sequence.shares and sequence.borrowed:
            # An overflow spoils the keys before it too, so the pages that it borrowed may be at fault.
            sequence.shares = False
            self.scheduler.requeue(sequence, sound=False)
            return
        sequence.append(int(row[at.TOKEN]))
        try:
            outcome = sequence.read(row, sequence.usage)
            if outcome is None and sequence.guide:
                sequence.guide.accept(int(row[at.TOKEN]))
                sequence.allowed = sequence.guide.allowed()
        except Exception as error:  # It is this request's alone.
            outcome = error
        if outcome is not None:
            self.scheduler.remove(sequence, sound)
            settle(sequence.future, outcome)
