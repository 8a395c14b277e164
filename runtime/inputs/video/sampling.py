"""Chooses a clip's frames and their size as Qwen3-VL's own processor does, and then within the context."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.errors import InputError
from runtime.inputs.layouts.qwen3_vl import MAX_ASPECT, VISION_END, VISION_START, VideoLimits
from runtime.inputs.video.reading import Clip

MIN_FRAMES = 4

# Of a pair of frames. Below the first, frames are given up rather than detail, for as long as there are any to spare.
_CLEAR_TOKENS, _LEAST_TOKENS = 128, 16


@dataclass(frozen=True)
class Sample:
    """Which of a clip's frames the model sees, and at what width and height."""

    frames: np.ndarray
    size: tuple[int, int]

    @property
    def pairs(self) -> int:
        return (len(self.frames) + 1) // 2


@dataclass(frozen=True)
class Sampler:
    limits: VideoLimits
    side: int
    """Of a token, in pixels."""
    frames: int | None = None
    """How many to take. None: as the clip's length and the frame rate give."""

    def markup(self, seconds: float) -> str:
        """The text of a pair of frames with this mean time."""
        return f"<{seconds:.1f} seconds>{VISION_START}{self.limits.token}{VISION_END}"

    def check(self, clip: Clip) -> Clip:
        if max(clip.size) > MAX_ASPECT * min(clip.size):
            raise InputError(
                f"The clip is {clip.size[0]}×{clip.size[1]}, and this model takes sides up to {MAX_ASPECT} to 1. "
                "Crop or pad it."
            )
        return clip

    def fit(self, clips: Sequence[Clip], room: int, count: Callable[[str], int]) -> list[Sample]:
        """The fullest samples that take at most `room` tokens together, or else the barest. `count` counts a text's."""
        # The last time has the most digits. The markup's video token is counted with its tile.
        labels = [count(self.markup(clip.times[-1])) - 1 for clip in clips]

        def fits(bounds: tuple[int, int]) -> bool:
            samples = (self._sample(clip, *bounds) for clip in clips)
            costs = (s.pairs * (label + self.tokens(s)) for s, label in zip(samples, labels, strict=True))
            return sum(costs) <= room

        frames, most = self.limits.max_frames, max(1, self.limits.max_pixels // self.side**2)
        clear, fewest = min(most, _CLEAR_TOKENS), min(frames, 2)
        ladder = [(frames, tokens) for tokens in range(most, clear - 1, -1)]
        ladder += [(fewer, clear) for fewer in range(frames // 2 * 2, 0, -2)]
        ladder += [(fewest, tokens) for tokens in range(clear, _LEAST_TOKENS - 1, -1)]
        rung = 0 if fits(ladder[0]) else bisect.bisect_left(ladder, True, hi=len(ladder) - 1, key=fits)
        return [self._sample(clip, *ladder[rung]) for clip in clips]

    def tokens(self, sample: Sample) -> int:
        """Of each pair's tile."""
        return math.prod(sample.size) // self.side**2

    def _sample(self, clip: Clip, most_frames: int, most_tokens: int) -> Sample:
        total = len(clip.times)
        wanted = self.frames or min(max(int(total / clip.rate * self.limits.fps), MIN_FRAMES), total)
        count = min(wanted, most_frames)
        if clip.steady or count == total:
            frames = np.linspace(0, total - 1, count).round().astype(int)
        else:  # Even steps in time, not in frames. A frame that stays on show for several of them is taken once.
            places = np.interp(np.linspace(0, clip.times[-1], count), clip.times, np.arange(total))
            frames = np.unique(places.round().astype(int))
        columns, rows = self._grid(*clip.size, max(len(frames), 2))
        if columns * rows > most_tokens:
            columns, rows = self._shrunk(*clip.size, math.sqrt(math.prod(clip.size) / (most_tokens * self.side**2)))
            columns, rows = min(columns, most_tokens), min(rows, most_tokens)  # A thin clip's short side rounds up.
        return Sample(frames, (columns * self.side, rows * self.side))

    def _grid(self, width: int, height: int, frames: int) -> tuple[int, int]:
        """The model's own rule, which bounds the pixels of all frames together."""
        columns, rows = round(width / self.side), round(height / self.side)
        pixels = round(frames / 2) * 2 * columns * rows * self.side**2
        if pixels > self.limits.max_total:
            return self._shrunk(width, height, math.sqrt(frames * height * width / self.limits.max_total))
        if pixels < self.limits.min_total:
            grow = math.sqrt(self.limits.min_total / (frames * height * width))
            return math.ceil(width * grow / self.side), math.ceil(height * grow / self.side)
        return columns, rows

    def _shrunk(self, width: int, height: int, by: float) -> tuple[int, int]:
        return max(1, math.floor(width / by / self.side)), max(1, math.floor(height / by / self.side))
