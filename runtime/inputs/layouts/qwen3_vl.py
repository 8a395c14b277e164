"""Qwen3-VL reads a picture whole, at its own shape, with two-dimensional positions."""

import math
from typing import ClassVar

from msgspec import Struct
from PIL import Image

from runtime.errors import InputError
from runtime.inputs.layouts.tiles import Picture, Tile

MAX_ASPECT = 200
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"


class VideoLimits(Struct, frozen=True):
    """How a package that reads video samples a clip."""

    token: str
    fps: float
    max_frames: int
    max_pixels: int
    """Of one frame. The layout's own budget is no smaller."""
    min_total: int
    max_total: int
    """The model's own bounds on the pixels of all frames together."""


class Qwen3VLLayout(Struct, frozen=True, tag="qwen3_vl", tag_field="family"):
    image_token: str
    patch: int
    merge: int
    min_pixels: int
    max_pixels: int
    video: VideoLimits | None = None

    uniform_tiles: ClassVar[bool] = False

    @property
    def max_tokens(self) -> int:
        """The most tokens of any picture. Thin ones and enlarged ones can exceed the budget, as sides round up."""
        side = self.patch * self.merge
        thinnest = math.sqrt(MAX_ASPECT * self.max_pixels) / side
        enlarged = self.min_pixels / side**2 + math.sqrt(self.min_pixels) / side * (MAX_ASPECT + 1) / MAX_ASPECT**0.5
        return int(max(self.max_pixels / side**2, thinnest, enlarged + 1))

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """The size that the model sees."""
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise InputError(
                f"The picture is {width}×{height}, and this model takes sides up to {MAX_ASPECT} to 1. Crop or pad it.",
                "image",
            )
        side = self.patch * self.merge
        columns, rows = round(width / side), round(height / side)  # Half to even, as in training.
        if columns * rows * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            columns, rows = (max(1, math.floor(length / shrink / side)) for length in (width, height))
        elif columns * rows * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            columns, rows = (math.ceil(length * grow / side) for length in (width, height))
        return columns * side, rows * side

    def tile_tokens(self, width: int, height: int) -> list[int]:
        """The size of each vision call for a picture of this size."""
        return [math.prod(self.resized(width, height)) // (self.patch * self.merge) ** 2]

    def cut(self, image: Image.Image) -> Picture:
        tile = Tile.of(image.resize(self.resized(*image.size), Image.Resampling.BICUBIC), self.patch, self.merge)
        return Picture((tile,), self.image_token, spatial=True)
