"""Resizes a picture to Pillow's own bytes and patchifies it, on several cores. That is most of a frame's preparation.

A frame within the pixel budget often changes on one axis alone, as 1280×720 does to 1280×704. No line of pixels along
that axis affects another, so the picture goes in strips, each straight into the tile, and is never copied whole. On two
axes the bytes depend on which Pillow takes first, and its releases differ in that, so such a resize is left whole.
"""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from runtime.core.protocol import Tile
from runtime.media.processor import patchify, to_tile

STRIPS = 10
# Strips on threads take a little more work in all, which a server that prepares several pictures has no cores for.
_on_threads = threading.Lock()


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """By process, as a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), STRIPS), "stillframe-resize")


def resize_to_tile(image: Image.Image, size: tuple[int, int], patch: int, merge: int) -> Tile:
    """An RGB image after a bicubic resize to `size`, whose sides are multiples of `patch * merge`."""
    if (image.width == size[0]) == (image.height == size[1]):
        return to_tile(image if image.size == size else image.resize(size, Image.Resampling.BICUBIC), patch, merge)
    side = patch * merge
    columns, rows = size[0] // side, size[1] // side
    pixels = np.empty((rows, columns, merge, merge, patch, patch * 3), np.uint8)
    upright = image.height != size[1]  # Whether the strips run from top to bottom.

    def place(tokens: np.ndarray) -> None:
        start, stop = int(tokens[0]), int(tokens[-1]) + 1
        target = pixels[:, start:stop] if upright else pixels[start:stop]
        box = (start * side, 0, stop * side, image.height) if upright else (0, start * side, image.width, stop * side)
        down, across = target.shape[:2]
        strip = image.crop(box).resize((across * side, down * side), Image.Resampling.BICUBIC)
        target[:] = patchify(strip, patch, merge)

    count = columns if upright else rows
    strips = np.array_split(np.arange(count), min(STRIPS, count))
    if _on_threads.acquire(blocking=False):
        try:
            image.load()  # Or every strip would read its file at once.
            list(_threads(os.getpid()).map(place, strips))
        finally:
            _on_threads.release()
    else:
        for strip in strips:
            place(strip)
    return Tile(pixels.reshape(rows * columns, merge * merge, -1), rows, columns)
