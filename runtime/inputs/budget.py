"""Keeps memory small, however many pictures arrive at once and however large they are."""

import contextlib
import threading
from collections.abc import Iterator

from runtime import memory
from runtime.inputs.pictures import Reserve

# Pillow keeps four bytes a pixel. This is room for four 4K frames.
MAX_PIXELS_IN_FLIGHT = 4 * 3840 * 2160


class PixelBudget:
    """Bounds the pixels that are decoded at one time. A picture above the whole budget goes alone."""

    def __init__(self) -> None:
        self._taken = 0
        self._changed = threading.Condition()
        self._next = threading.Lock()  # Held while waiting, so that a run of small pictures cannot starve a large one.

    @contextlib.contextmanager
    def share(self) -> Iterator[Reserve]:
        """Yields one request's `Reserve`. It never waits while it holds room, so requests cannot block each other."""
        held = 0

        def reserve(pixels: int) -> None:
            nonlocal held
            if pixels == held:
                return
            self._give_back(held)
            held = 0
            if pixels:
                with self._next, self._changed:
                    self._changed.wait_for(lambda: not self._taken or self._taken + pixels <= MAX_PIXELS_IN_FLIGHT)
                    self._taken += pixels
                    held = pixels

        try:
            yield reserve
        finally:
            reserve(0)

    def _give_back(self, pixels: int) -> None:
        if pixels > MAX_PIXELS_IN_FLIGHT // 4:  # Up to here it may be a camera's frame, and the next needs the pages.
            memory.trim()
        with self._changed:
            self._taken -= pixels
            self._changed.notify()
