"""A picture, cut up for the vision programs."""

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


@dataclass(frozen=True)
class Picture:
    tiles: tuple[Tile, ...]
    markup: str
    """What replaces the chat template's image token. It holds that token once for each tile."""
    offsets: np.ndarray | None = None
    """[tokens, 3]: each token's time, row and column from the picture's position. None: they count on as text does."""
