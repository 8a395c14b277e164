"""Pictures and clips, cut up for the vision programs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Tile:
    """The input of one vision call: a grid of tokens, each a square of patches."""

    pixels: np.ndarray
    """uint8 [tokens, patches a token, patch × patch × 3]. Tokens, patches and pixels all go row by row.

    A pair of a clip's frames is [tokens, patches a token, 2, patch × patch × 3].
    """
    rows: int
    columns: int

    def __len__(self) -> int:
        return self.rows * self.columns

    @classmethod
    def of(cls, image: Image.Image, patch: int, merge: int) -> "Tile":
        rows, columns = image.height // (patch * merge), image.width // (patch * merge)
        grid = np.asarray(image).reshape(rows, merge, patch, columns, merge, patch * 3)
        return cls(grid.transpose(0, 3, 1, 4, 2, 5).reshape(rows * columns, merge * merge, -1), rows, columns)

    def before(self, later: "Tile") -> "Tile":
        """This frame and a later one of its size, as a pair."""
        return Tile(np.stack([self.pixels, later.pixels], 2), self.rows, self.columns)


@dataclass(frozen=True)
class Picture:
    """The tiles of one picture or clip, or of all that a request holds, in the prompt's order."""

    tiles: tuple[Tile, ...]
    markup: str
    """What replaces the chat template's placeholders. It holds an image or video token for each tile."""
    spatial: bool = False
    """Whether a tile's tokens take their positions from its rows and columns. Otherwise they count on as text does."""

    @staticmethod
    def join(parts: Sequence["Picture"]) -> "Picture":
        tiles = tuple(tile for part in parts for tile in part.tiles)
        return Picture(tiles, "".join(part.markup for part in parts), parts[0].spatial)
