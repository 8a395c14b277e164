"""Qwen3-VL reads a picture whole, at its own shape, with two-dimensional positions."""

import importlib.util
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from PIL import Image

from runtime.core.protocol import Tile
from runtime.errors import InputError, install_extra
from runtime.media.pictures import Reserve
from runtime.media.processor import (
    Clips,
    Media,
    Picture,
    Processor,
    number_fault,
    option_above,
    pixels_outside,
    refuse_option,
)
from runtime.media.resizing import resize_to_tile
from runtime.package.tokenizer import Tokenizer

MAX_ASPECT = 200
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"

_FEWEST_TOKENS = 16  # A thumbnail of 128×128. An answer from less would be a guess, so a refusal is better.
_PIXELS = ("max_pixels", "min_pixels", "size.longest_edge", "size.shortest_edge")
_FRAMES = ("fps", "max_frames", "num_frames")


class VideoLimits(Struct, frozen=True, omit_defaults=True):
    """How a package that reads video samples a clip."""

    token: str
    fps: float
    max_frames: int
    max_pixels: int
    """Of one frame. A picture's budget is no smaller."""
    min_total: int
    max_total: int
    """The model's own bounds on the pixels of all frames together."""
    num_frames: int | None = None
    """How many frames a request wants of each clip. None: as its length and `fps` give."""


class Qwen3VLProcessor(Processor, frozen=True, tag="qwen3_vl"):
    image_token: str
    patch: int
    merge: int
    min_pixels: int
    max_pixels: int
    video: VideoLimits | None = None

    uniform_tiles: ClassVar[bool] = False
    frames_per_patch: ClassVar[int] = 2

    @property
    def max_tokens(self) -> int:
        """The most tokens of any picture. Thin ones and enlarged ones can exceed the budget, as sides round up."""
        side = self.patch * self.merge
        thinnest = math.sqrt(MAX_ASPECT * self.max_pixels) / side
        enlarged = self.min_pixels / side**2 + math.sqrt(self.min_pixels) / side * (MAX_ASPECT + 1) / MAX_ASPECT**0.5
        return int(max(self.max_pixels / side**2, thinnest, enlarged + 1))

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def placeholders(self) -> dict[str, str]:
        return {"image": self.image_token} | ({"video": self.video.token} if self.video else {})

    @property
    def transformers_size(self) -> dict[str, int]:
        return {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}

    def placeholder_pattern(self, kind: str) -> str:
        token = super().placeholder_pattern(kind)
        # Each pair of frames gets a start and an end of its own, in place of the template's.
        return f"{re.escape(VISION_START)}{token}{re.escape(VISION_END)}|{token}" if kind == "video" else token

    def check(self, item: Media) -> None:
        if item.kind not in self.placeholders:
            raise InputError("This package reads no video. Send an image, or rebuild with workload=chat.", item.param)

    def canonical_size(self, width: int, height: int) -> tuple[int, int]:
        """The size that the model sees: transformers' `smart_resize`."""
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
        return [math.prod(self.canonical_size(width, height)) // (self.patch * self.merge) ** 2]

    def sizes_filling(self, buckets: Sequence[int], declared: Collection[int]) -> list[tuple[int, int]]:
        """For each bucket, an upright picture that nearly fills it."""
        side, most = self.patch * self.merge, int(self.max_tokens**0.5) + 1
        sizes = [(across * side, down * side) for across in range(1, most) for down in range(across, 3 * across + 1)]
        tokens = {size: count for size in sizes if (count := self.tile_tokens(*size)[0]) not in declared}

        def nearest(bucket: int) -> tuple[int, int] | None:
            fitting = (size for size in tokens if tokens[size] <= bucket)
            return max(fitting, key=lambda size: (tokens[size] < bucket, tokens[size]), default=None)

        return list(dict.fromkeys(filter(None, map(nearest, buckets))))

    def cut(self, image: Image.Image) -> Picture:
        tile = resize_to_tile(image, self.canonical_size(*image.size), self.patch, self.merge)
        return Picture((tile,), self.image_token, spatial=True)

    def cut_frames(self, earlier: Image.Image, later: Image.Image) -> Picture:
        pair = pair_frames(self.cut(earlier).tiles[0], self.cut(later).tiles[0])
        return Picture((pair,), VISION_START + self.placeholders["video"] + VISION_END, spatial=True)

    def plan_clips(self, clips: Sequence[Media], room: int, tokenizer: Tokenizer, reserve: Reserve | None) -> Clips:
        if not importlib.util.find_spec("av"):
            raise InputError(f"Reading video needs PyAV, which is missing. {install_extra('video')}", clips[0].param)
        from runtime.media.qwen3_vl_video import SampledClips  # FFmpeg takes memory that most servers never need.

        return SampledClips(clips, self, room, tokenizer, reserve)

    def for_part(self, item: Media) -> "Qwen3VLProcessor":
        """As in `qwen_vl_utils`, a clip's `max_pixels` and `min_pixels` are of each frame.

        Its `total_pixels` counts a pair of frames once.
        """
        if not (given := item.options):
            return self
        if item.kind == "image" or not (video := self.video):
            _check_part(item, dict.fromkeys(("max_pixels", "min_pixels"), (self.max_pixels, "shapes.max_pixels")))
            most = given.get("max_pixels", self.max_pixels)
            return replace(self, max_pixels=most, min_pixels=min(given.get("min_pixels", self.min_pixels), most))
        limits: dict[str, tuple[float, str]] = {"fps": (video.fps, "shapes.video_fps")}
        limits |= dict.fromkeys(("max_frames", "nframes"), (video.max_frames, "shapes.video_frames"))
        limits |= dict.fromkeys(("max_pixels", "min_pixels"), (video.max_pixels, "shapes.video_pixels"))
        _check_part(item, limits | {"total_pixels": (math.inf, "")})
        total = min(self.frames_per_patch * given.get("total_pixels", video.max_total), video.max_total)
        video = replace(
            video,
            **{name: given[name] for name in ("fps", "max_frames", "max_pixels") if name in given},
            num_frames=given.get("nframes", None if "fps" in given else video.num_frames),
            max_total=total,
            min_total=min(video.min_total, total),
        )
        return replace(self, video=video)

    def within(self, max_pixels: int) -> Processor:
        if not (least := (self.patch * self.merge) ** 2) <= max_pixels <= self.max_pixels:
            raise pixels_outside(max_pixels, least, self.max_pixels)
        return replace(self, max_pixels=max_pixels, min_pixels=min(self.min_pixels, max_pixels))

    def shrunk(self, tokens: int) -> Processor:
        most = min(self.max_pixels, max(tokens, _FEWEST_TOKENS) * (self.patch * self.merge) ** 2)
        return replace(self, max_pixels=most, min_pixels=min(self.min_pixels, most))

    @property
    def _option_names(self) -> tuple[str, ...]:
        return _PIXELS + _FRAMES if self.video else _PIXELS

    def _check_option(self, name: str) -> None:
        if name in _FRAMES and not self.video:
            raise refuse_option(name, "is for video, which this package does not read. Rebuild with workload=chat.")
        super()._check_option(name)

    def _lowered(self, given: Mapping[str, Any], kinds: Collection[str]) -> Processor:
        lowered = _fewer_pixels(self, given, kinds)
        return replace(lowered, video=_fewer_frames(lowered.video, given)) if lowered.video else lowered


def pair_frames(earlier: Tile, later: Tile) -> Tile:
    """Two frames of one size, as one temporal patch."""
    return Tile(np.stack([earlier.pixels, later.pixels], 2), earlier.rows, earlier.columns)


def _check_part(item: Media, limits: Mapping[str, tuple[float, str]]) -> None:
    """`limits` has each option's greatest value, and the key that raises it."""
    given = item.options
    for name, value in given.items():
        if name not in limits:
            raise item.refuse_option(name, f"is not supported. This part takes {', '.join(limits)}. Leave it out.")
        if fault := number_fault(name, value):
            raise item.refuse_option(name, fault)
        most, key = limits[name]
        if value > most:
            cause = f"is {value}, and the package and any mm_processor_kwargs allow {most}."
            raise item.refuse_option(name, f"{cause} Lower it, or rebuild with a larger {key}.")
    if given.get("min_pixels", 0) > given.get("max_pixels", math.inf):
        raise item.refuse_option("min_pixels", f"is above max_pixels, {given['max_pixels']}. Lower it.")
    if given.keys() >= {"fps", "nframes"}:
        raise item.refuse_option("nframes", "and fps each decide how many frames to take. Give one.")


def _fewer_pixels(processor: Qwen3VLProcessor, given: Mapping[str, Any], kinds: Collection[str]) -> Qwen3VLProcessor:
    """As in vLLM, one pair of bounds applies to each picture, and to all the frames of each clip together."""
    video = processor.video
    high = "max_pixels" if "max_pixels" in given else "size.longest_edge"
    low = "min_pixels" if "min_pixels" in given else "size.shortest_edge"
    for name in given.keys() & _PIXELS:
        if not video or set(kinds) == {"image"}:
            if given[name] > processor.max_pixels:
                raise option_above(name, given[name], processor.max_pixels, "shapes.max_pixels")
        elif given[name] > (most := max(video.max_total, processor.max_pixels)):
            raise refuse_option(
                name,
                f"is {given[name]}, and this model takes {most} for all of a clip's frames together. Lower it. "
                "shapes.video_pixels bounds each frame.",
            )
    if given.get(low, 0) > given.get(high, math.inf):
        raise refuse_option(low, f"is {given[low]}, which is above {high}, {given[high]}. Lower it.")
    if video:
        most = min(given.get(high, video.max_total), video.max_total)
        video = replace(video, max_total=most, min_total=min(given.get(low, video.min_total), most))
    most = min(given.get(high, processor.max_pixels), processor.max_pixels)
    return replace(processor, max_pixels=most, min_pixels=min(given.get(low, processor.min_pixels), most), video=video)


def _fewer_frames(video: VideoLimits, given: Mapping[str, Any]) -> VideoLimits:
    if given.keys() >= {"fps", "num_frames"}:
        raise refuse_option(
            "num_frames", "and fps each decide how many frames to take. Give one, or fps and max_frames."
        )
    if given.get("fps", 0) > video.fps:
        raise option_above("fps", given["fps"], video.fps, "shapes.video_fps")
    for name in ("max_frames", "num_frames"):
        if given.get(name, 0) > video.max_frames:
            raise option_above(name, given[name], video.max_frames, "shapes.video_frames")
    return replace(video, **{name: given[name] for name in _FRAMES if name in given})
