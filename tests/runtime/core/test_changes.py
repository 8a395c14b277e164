import numpy as np
import pytest
from PIL import Image

from runtime.core import changes
from runtime.media.processor import to_tile

GREY = np.full((192, 256, 3), 100, np.uint8)


def changed(*marks):
    """The row and column of each 32-pixel token that is changed by these squares, which are brighter."""
    frame = GREY.copy()
    for left, top, side, levels in marks:
        frame[top : top + side, left : left + side] += levels
    key, tile = (to_tile(Image.fromarray(pixels), 16, 2) for pixels in (GREY, frame))
    scores = changes.difference(changes.thumbnail([tile]), changes.thumbnail([key]))
    return np.argwhere(changes.changed_tokens(tile, scores).reshape(6, 8)).tolist()


@pytest.mark.parametrize(
    ("mark", "counts"),
    [
        ((160, 32, 4, 30), True),
        ((160, 32, 4, 20), False),
        ((64, 32, 4, 30), False),
        ((64, 32, 4, 80), True),
        ((64, 32, 32, 10), True),
    ],
    ids=["faint and apart", "fainter", "a fringe", "strong and beside", "faint throughout and beside"],
)
def test_a_faint_change_counts_unless_it_is_the_fringe_of_a_strong_one(mark, counts):
    assert changed((32, 32, 32, 100), mark) == [[1, 1], *[[1, mark[0] // 32]] * counts]


def test_a_change_puts_its_neighbours_and_the_tokens_after_it_out_of_date():
    tile = to_tile(Image.fromarray(GREY[:128, :128]), 16, 2)
    influence = changes.influence(tile, np.arange(16) == 5).reshape(4, 4)
    assert influence.tolist() == [[1, 1, 1, 0], [1, 2, 2, 1], [2, 2, 2, 1], [1, 1, 1, 1]]
