"""Runs tiles through the vision tower, and keeps their features where the text programs read them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from runtime.core.protocol import Tile
from runtime.core.sequence import Sequence, SequenceError
from runtime.device.executor import Executor, Launch
from runtime.package.manifest import Program


class Part(NamedTuple):
    """Some of a tile's tokens, whose others a key frame holds."""

    tokens: np.ndarray
    inputs: dict[str, np.ndarray]
    """From `key_frames.splice`."""


class VisionEncoder:
    def __init__(self, executor: Executor) -> None:
        self._language, self._executor = executor, executor.vision or executor
        self._grid = (0, 0)
        kinds = ("vision", "padded_vision", "paired_vision")
        self.scratch_rows = max((size for kind in kinds for size in executor.programs.get(kind, ())), default=0)
        """The first rows of the feature buffers, which any tile's program may write over."""

    def encode(self, tile: Tile, row: int, part: Part | None = None) -> list[Launch]:
        """Puts its features at a row. A program writes over the first rows, so any other must lie beyond the tile's."""
        return self._run(functools.partial(self._launch, tile, part), len(part.tokens if part else tile), [row])

    def pairs(self, tile: Tile) -> bool:
        """Whether one pass can take it with another of its shape."""
        return 2 * len(tile) in self._executor.programs.get("paired_vision", ())

    def encode_pair(self, tiles: tuple[Tile, Tile], rows: tuple[int, int]) -> list[Launch]:
        return self._run(functools.partial(self._launch_pair, tiles), len(tiles[0]), list(rows))

    def _run(self, launch: Callable[[], tuple[Program, list[Launch]]], count: int, rows: list[int]) -> list[Launch]:
        """Launches a pass, and takes each of its tiles' `count` features to that tile's row."""
        if self._executor is self._language:
            program, launches = launch()
            for (n, row), name in itertools.product(enumerate(rows), _features(program)):
                if row:
                    self._executor.move(program, name, range(n * count, (n + 1) * count), row)
            return launches
        self._executor.activate()
        try:
            _, launches = launch()
            features = launches[-1].result()
        finally:
            self._language.activate()
        for (n, row), (name, values) in itertools.product(enumerate(rows), features.items()):
            self._language.write(name, row, _converted(values[n * count :][:count], self._executor, self._language))
        return launches

    def _launch(self, tile: Tile, part: Part | None) -> tuple[Program, list[Launch]]:
        executor, launches, pixels, inputs = self._executor, [], tile.pixels, {}
        if part:
            program, pixels, grid = executor.fitting("keyed_vision", len(part.tokens)), pixels[part.tokens], _grid(tile)
            inputs = part.inputs | grid | {"places": grid["places"][part.tokens]}
        else:
            if "grid" in executor.programs and self._grid != (tile.rows, tile.columns):
                launches.append(executor.launch(executor.largest("grid"), _grid(tile)))
                self._grid = (tile.rows, tile.columns)
            program = executor.programs["vision"].get(len(tile)) or executor.fitting("padded_vision", len(tile))
        return program, [*launches, self._launch_tower(program, pixels, len(tile), inputs)]

    def _launch_pair(self, tiles: tuple[Tile, Tile]) -> tuple[Program, list[Launch]]:
        program, grid = self._executor.programs["paired_vision"][2 * len(tiles[0])], _grid(tiles[0])
        pixels, places = np.concatenate([tile.pixels for tile in tiles]), np.concatenate([grid["places"]] * 2)
        return program, [self._launch_tower(program, pixels, len(tiles[0]), grid | {"places": places})]

    def _launch_tower(self, program: Program, pixels: np.ndarray, tokens: int, inputs: dict[str, np.ndarray]) -> Launch:
        if pixels.ndim < len(program.values["pixels"].shape):  # A package that reads video takes a picture twice.
            pixels = pixels[:, :, None]
        patches = np.full(2 if program.kind == "paired_vision" else 1, tokens * pixels.shape[1], np.int32)
        downloads = [] if self._executor is self._language else _features(program)
        return self._executor.launch(program, inputs | {"pixels": pixels, "patches": patches}, downloads)


class EncoderCache:
    """Keeps the latest tiles' features, as a prompt may be prefilled over several steps, or by several sequences.

    It is a ring in the feature buffers, beyond the rows that the vision programs write.
    """

    def __init__(self, executor: Executor) -> None:
        self._encoder = VisionEncoder(executor)
        self._first = self._next = self._encoder.scratch_rows
        buffer = executor.largest("prefill").values.get("features.0")
        self._end = buffer.shape[0] if buffer else 0
        self._held: dict[int, range] = {}
        """Each tile's rows, by its hash."""
        self._needed: set[int] = set()
        self._unpaired: dict[tuple[int, ...], tuple[Sequence, int, Tile]] = {}
        """By its shape, a tile that has its rows, and waits in case the step has another to share its pass."""
        self._launches: list[Launch] = []

    def encode_tiles(self, sequence: Sequence, start: int, stop: int) -> int:
        """Encodes the tiles among these tokens. Stops short at one that would overwrite another of this step."""
        try:
            features, media = sequence.prompt.features[start:stop], sequence.media
            visual = np.flatnonzero(features >= 0)
            for tile, first in zip(*np.unique(media.index_of(features[visual]), return_index=True), strict=True):
                if not self._hold(sequence, int(media.hashes[tile]), media.tiles[tile]):
                    return start + int(visual[first])
        except Exception as error:
            raise SequenceError(sequence, error) from error
        return stop

    def rows(self, sequence: Sequence, start: int, stop: int) -> np.ndarray:
        """Where each of these tokens of a prompt finds its features, or −1."""
        rows, media = sequence.prompt.features[start:stop].copy(), sequence.media
        visual = np.flatnonzero(rows >= 0)
        tiles = media.index_of(rows[visual])
        for tile in np.unique(tiles):
            rows[visual[tiles == tile]] += self._held[int(media.hashes[tile])].start - media.starts[tile]
        return rows

    def end_step(self) -> list[Launch]:
        """Encodes the tiles that found no partner. Returns the vision programs that the step has launched."""
        for shape, (sequence, tile_hash, tile) in list(self._unpaired.items()):
            try:
                self._launches += self._encoder.encode(tile, self._held[tile_hash].start)
            except Exception as error:
                raise SequenceError(sequence, error) from error
            del self._unpaired[shape]
        launches, self._launches, self._needed = self._launches, [], set()
        return launches

    def abandon_step(self) -> None:
        for _, tile_hash, _ in self._unpaired.values():
            del self._held[tile_hash]
        self._unpaired, self._launches, self._needed = {}, [], set()

    def _hold(self, sequence: Sequence, tile_hash: int, tile: Tile) -> bool:
        if tile_hash not in self._held:
            start = self._next if self._next + len(tile) <= self._end else self._first
            stop = start + len(tile)
            evicted = {other for other, rows in self._held.items() if rows.start < stop and start < rows.stop}
            if evicted & self._needed:
                return False
            self._held = {other: rows for other, rows in self._held.items() if other not in evicted}
            if (shape := (tile.rows, tile.columns, *tile.pixels.shape)) in self._unpaired:
                _, other_hash, other = self._unpaired[shape]
                self._launches += self._encoder.encode_pair((other, tile), (self._held[other_hash].start, start))
                del self._unpaired[shape]
            elif self._encoder.pairs(tile):
                self._unpaired[shape] = sequence, tile_hash, tile
            else:
                self._launches += self._encoder.encode(tile, start)
            self._held[tile_hash], self._next = range(start, stop), stop
        self._needed.add(tile_hash)
        return True


def _features(program: Program) -> list[str]:
    return [name for name in program.values if name.startswith("features.")]


def _converted(rows: np.ndarray, source: Executor, target: Executor) -> np.ndarray:
    """Types differ only when one stage is on the CPU, which has imported torch."""
    if source.manifest.dtype == target.manifest.dtype:
        return rows
    import torch

    values = torch.from_numpy(rows.view(np.uint8)).view(getattr(torch, source.manifest.dtype))
    return values.to(getattr(torch, target.manifest.dtype)).view(torch.uint8).numpy()


def _grid(tile: Tile) -> dict[str, np.ndarray]:
    """Each patch's row and column, and the last of each."""
    merge = round(tile.pixels.shape[1] ** 0.5)
    row, column, down, across = np.indices((tile.rows, tile.columns, merge, merge), np.int32)
    places = np.stack([row * merge + down, column * merge + across], -1).reshape(len(tile), -1, 2)
    return {"places": places, "corner": places[-1, -1]}
