"""Keeps the latest tiles' features, as a prompt may be read over several steps, or by several sequences."""

import numpy as np

from runtime.execution.executor import Executor, Launch
from runtime.execution.vision import Vision
from runtime.generation.sequence import Sequence


class Features:
    """A ring in the feature buffers, beyond the rows that the vision programs write."""

    def __init__(self, executor: Executor) -> None:
        self._vision = Vision(executor)
        self._first = self._next = max(
            (size for kind in ("vision", "padded_vision") for size in executor.programs.get(kind, ())), default=0
        )
        buffer = executor.largest("prefill").values.get("features.0")
        self._end = buffer.shape[0] if buffer else 0
        self._held: dict[int, range] = {}
        self._needed: set[int] = set()
        self._launches: list[Launch] = []

    def reach(self, sequence: Sequence, start: int, stop: int) -> int:
        """Computes the tiles among these tokens. Stops short at one that would overwrite another of this step."""
        features, media = sequence.prompt.features[start:stop], sequence.media
        visual = np.flatnonzero(features >= 0)
        for tile, first in zip(*np.unique(media.tiles_of(features[visual]), return_index=True), strict=True):
            name, size = int(media.names[tile]), len(media.tiles[tile])
            if name not in self._held:
                row = self._next if self._next + size <= self._end else self._first
                lost = {other for other, rows in self._held.items() if rows.start < row + size and row < rows.stop}
                if lost & self._needed:
                    return start + int(visual[first])
                self._held = {other: rows for other, rows in self._held.items() if other not in lost}
                self._held[name], self._next = range(row, row + size), row + size
                self._launches += self._vision.see(media.tiles[tile], row)
            self._needed.add(name)
        return stop

    def rows(self, sequence: Sequence, start: int, stop: int) -> np.ndarray:
        """Where each of these tokens of a prompt finds its features, or −1."""
        rows, media = sequence.prompt.features[start:stop].copy(), sequence.media
        visual = np.flatnonzero(rows >= 0)
        tiles = media.tiles_of(rows[visual])
        for tile in np.unique(tiles):
            rows[visual[tiles == tile]] += self._held[int(media.names[tile])].start - media.starts[tile]
        return rows

    def end_step(self) -> list[Launch]:
        """The vision programs that the step has launched."""
        launches, self._launches, self._needed = self._launches, [], set()
        return launches
