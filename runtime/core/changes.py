"""Finds the tokens in which two frames of a fixed camera differ, from their pixels alone.

Frames are compared by the means of small cells, which average out a sensor's noise and JPEG's artefacts. A value
for each patch has the shape [tokens, patches a token].
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.core.protocol import Tile

CELL = 4
# A token has changed if, in any colour, a cell differs by this many levels of 255, which finds a thing of a few
# pixels, or a whole patch by this many, which finds a faint one.
CELL_LEVELS, PATCH_LEVELS = 24, 8
# A change of up to this many times those, in under half of a token and beside a stronger one, is that one's fringe.
FRINGE = 3
# A thing has appeared where a patch's contrast rises by this many levels, and nothing had moved within this share of
# the picture's longer side. What shows within half of that from the edge has come in from outside.
CONTRAST_LEVELS, REACH = 24, 0.1
# Even there, a thing is new if over a quarter of a patch has colours that have become this many times as common.
# Colours are counted in bins of this many levels, each together with the bins around it.
NEW_COLOUR, COLOUR_LEVELS = 8, 16


def thumbnail(tiles: Sequence[Tile]) -> np.ndarray:
    """Each cell's mean: float32 [tokens, patches a token, colours, cells a patch]."""
    parts = []
    for tile in tiles:
        tokens, patches, values = tile.pixels.shape
        side = math.isqrt(values // 3)
        cell = math.gcd(side, CELL)
        # A slice at a time, as numpy is several times slower to sum along short axes.
        rows = tile.pixels.reshape(-1, cell, side * 3)
        columns = sum((rows[:, n] for n in range(1, cell)), rows[:, 0].astype(np.uint16)).reshape(-1, cell, 3)
        sums = sum((columns[:, n] for n in range(1, cell)), columns[:, 0]).reshape(tokens, patches, -1, 3)
        parts.append(sums.transpose(0, 1, 3, 2).astype(np.float32, order="C") / cell**2)
    return np.concatenate(parts)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How much each patch of two thumbnails differs. Above 1, it has changed."""
    delta = first - second
    cells, patches = (np.abs(x).reshape(*x.shape[:2], -1).max(2) for x in (delta, delta.mean(-1)))
    scores: np.ndarray = np.maximum(cells / CELL_LEVELS, patches / PATCH_LEVELS)
    return scores


def drift(first: np.ndarray, second: np.ndarray) -> float:
    """By how many levels the light differs, in any colour, at the median token."""
    return float(np.abs(np.median((first - second).mean((1, 3)), 0)).max())


def contrast_gain(now: np.ndarray, before: np.ndarray, where: np.ndarray) -> np.ndarray:
    """How much these patches' contrast has risen, and 0 for the rest. Above 1, a thing stands out that did not."""
    gain = np.zeros(where.shape, np.float32)
    gain[where] = (np.ptp(now[where], axis=-1) - np.ptp(before[where], axis=-1)).mean(-1)
    return gain / CONTRAST_LEVELS


def sudden(tile: Tile, where: np.ndarray, moved: np.ndarray, earlier: np.ndarray) -> bool:
    """Whether any of these moved patches is clear of the edge, and out of reach of what moved a frame earlier.

    Something large takes longer strides than that reach, so what is joined to a patch within reach is within it too.
    """
    if not where.any():
        return False
    reach = round(REACH * max(tile.rows, tile.columns) * math.isqrt(moved.shape[1]))
    inside = where & ~_spread(tile, np.zeros_like(moved), math.ceil(reach / 2), outside=True)
    apart = moved & ~_spread(tile, earlier, reach)
    while apart[inside].any() and (joined := apart & _spread(tile, moved & ~apart, 1)).any():
        apart &= ~joined
    return bool(apart[inside].any())


def new_colour(now: np.ndarray, before: np.ndarray, where: np.ndarray) -> bool:
    """Whether any of these patches shows a colour that the picture has gained. What merely moves adds none."""
    if not where.any():
        return False
    (bins, counts), (_, earlier) = _histogram(now), _histogram(before)
    gained = counts > NEW_COLOUR * (earlier + 1)
    return bool((gained[bins[where]].mean(-1) > 0.25).any())  # The blend along an edge is one row of cells.


def beside(tile: Tile, patches: np.ndarray) -> np.ndarray:
    """bool [tokens]: those within half a token of these patches, and the next in the sequence after each of theirs."""
    near = np.asarray(_spread(tile, patches, math.isqrt(patches.shape[1]) // 2).any(1))
    near[1:] |= patches[:-1].any(1)
    return near


def changed_tokens(tile: Tile, scores: np.ndarray) -> np.ndarray:
    """bool [tokens], from the `difference` of a tile's patches."""
    most, throughout = scores.max(1), (scores > 1).mean(1) >= 0.5
    changed: np.ndarray = (most > FRINGE) | throughout | (most > 1) & (_around(tile, most > FRINGE) == 0)
    return changed


def influence(tile: Tile, changed: np.ndarray) -> np.ndarray:
    """How far one or more changed tokens put each of a tile's tokens out of date.

    A model keeps part of what it sees in the nearest tokens, and in the text model a token attends to all ahead of it.
    So this counts the changes around it and those ahead of it, each as a share of the most that any token has.
    """
    nearby, ahead = _around(tile, changed), np.cumsum(changed)
    total: np.ndarray = nearby / nearby.max() + ahead / ahead.max()
    return total


def _histogram(thumbnail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's bin of colour, and for each bin the number of cells in it or in one around it."""
    shape = (256 // COLOUR_LEVELS,) * 3
    bins = np.ravel_multi_index(tuple(np.moveaxis(thumbnail.astype(np.uint8) // COLOUR_LEVELS, 2, 0)), shape)
    counts = np.pad(np.bincount(bins.ravel(), minlength=math.prod(shape)).reshape(shape), 1)
    for _ in shape:
        counts = np.moveaxis(counts[:-2] + counts[1:-1] + counts[2:], 0, -1)
    return bins, counts.ravel()


def _around(tile: Tile, values: np.ndarray) -> np.ndarray:
    """The sum over the 3×3 tokens around each."""
    total: np.ndarray = sliding_window_view(np.pad(values.reshape(tile.rows, tile.columns), 1), (3, 3)).sum((2, 3))
    return total.ravel()


def _spread(tile: Tile, values: np.ndarray, reach: int, outside: bool = False) -> np.ndarray:
    """For each patch, whether any within this many patches is set. Those beyond the tile count as `outside`."""
    merge = math.isqrt(values.shape[1])
    grid = values.reshape(tile.rows, tile.columns, merge, merge).swapaxes(1, 2).reshape(tile.rows * merge, -1)
    grid = np.pad(grid, reach, constant_values=outside)
    for _ in range(2):  # Down, and then across.
        grid = sliding_window_view(grid, len(grid) - 2 * reach, 0).max(0)
    return grid.reshape(tile.rows, merge, tile.columns, merge).swapaxes(1, 2).reshape(values.shape)
