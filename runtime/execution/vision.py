"""Runs a tile through the vision programs, into the feature buffers."""

import numpy as np

from runtime.execution.executor import Executor, Launch
from runtime.inputs.layouts.tiles import Tile
from runtime.package.manifest import Program


class Vision:
    def __init__(self, executor: Executor) -> None:
        self._language, self._executor = executor, executor.vision or executor
        self._grid = (0, 0)

    def see(self, tile: Tile, row: int) -> list[Launch]:
        """Puts its features at a row. A program writes over the first rows, so any other must lie beyond the tile's."""
        if self._executor is self._language:
            program, launches = self._launch(tile)
            for name in _features(program) if row else ():
                self._executor.move(program, name, len(tile), row)
            return launches
        self._executor.activate()
        program, launches = self._launch(tile, download=True)
        features = launches[-1].result()
        self._language.activate()
        for name, rows in features.items():
            self._language.write(name, row, _converted(rows[: len(tile)], self._executor, self._language))
        return launches

    def _launch(self, tile: Tile, download: bool = False) -> tuple[Program, list[Launch]]:
        executor, launches = self._executor, []
        if "grid" in executor.programs and self._grid != (tile.rows, tile.columns):
            launches.append(executor.launch(executor.largest("grid"), _grid(tile)))
            self._grid = (tile.rows, tile.columns)
        program = executor.programs["vision"].get(len(tile)) or executor.fitting("padded_vision", len(tile))
        pixels = tile.pixels
        if pixels.ndim < len(program.values["pixels"].shape):  # A package that reads video takes a picture twice.
            pixels = pixels[:, :, None]
        patches = np.array([len(tile) * pixels.shape[1]], np.int32)
        outputs = _features(program) if download else []
        return program, [*launches, executor.launch(program, {"pixels": pixels, "patches": patches}, outputs)]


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
