"""Runs a tile through the vision programs, into the feature buffers."""

import numpy as np

from runtime.execution.executor import Executor, Launch
from runtime.inputs.layouts.tiles import Tile


class Vision:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._grid = (0, 0)

    def see(self, tile: Tile, row: int) -> list[Launch]:
        """Puts its features at a row. A program writes over the first rows, so any other must lie beyond the tile's."""
        executor, launches = self._executor, []
        if "grid" in executor.programs and self._grid != (tile.rows, tile.columns):
            launches.append(executor.launch(executor.largest("grid"), _grid(tile)))
            self._grid = (tile.rows, tile.columns)
        program = executor.programs["vision"].get(len(tile)) or executor.fitting("padded_vision", len(tile))
        pixels = tile.pixels
        if pixels.ndim < len(program.values["pixels"].shape):  # A package that reads video takes a picture twice.
            pixels = pixels[:, :, None]
        patches = np.array([len(tile) * pixels.shape[1]], np.int32)
        launches.append(executor.launch(program, {"pixels": pixels, "patches": patches}))
        for name in program.values if row else ():
            if name.startswith("features."):
                executor.move(program, name, len(tile), row)
        return launches


def _grid(tile: Tile) -> dict[str, np.ndarray]:
    """Each patch's row and column, and the last of each."""
    merge = round(tile.pixels.shape[1] ** 0.5)
    row, column, down, across = np.indices((tile.rows, tile.columns, merge, merge), np.int32)
    places = np.stack([row * merge + down, column * merge + across], -1).reshape(len(tile), -1, 2)
    return {"places": places, "corner": places[-1, -1]}
