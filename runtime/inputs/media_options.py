"""Applies vLLM's `mm_processor_kwargs` to a layout. They may lower the package's limits, and never raise them."""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from runtime.errors import InputError
from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout, VideoLimits
from runtime.inputs.layouts.smolvlm import SmolVLMLayout
from runtime.package.manifest import Layout

PARAM = "mm_processor_kwargs"

_PIXELS = ("max_pixels", "min_pixels", "size.longest_edge", "size.shortest_edge")
_FRAMES = ("fps", "max_frames", "num_frames")


@dataclass(frozen=True)
class MediaOptions:
    """How one request's media are cut."""

    layout: Layout
    max_tokens: int
    """Of one picture: the package's own bound."""
    frames: int | None = None
    """How many to take from each clip. None: as its length and the frame rate give."""


def read_media_options(kwargs: Mapping[str, Any], layout: Layout, kinds: Collection[str]) -> MediaOptions:
    """`kinds` are those of the request's media."""
    given = _flatten(kwargs)
    if not given:
        return MediaOptions(layout, layout.max_tokens)
    known: tuple[str, ...] = ("size.longest_edge",) if isinstance(layout, SmolVLMLayout) else ()
    if isinstance(layout, Qwen3VLLayout):
        known = _PIXELS + _FRAMES if layout.video else _PIXELS
    for name, value in given.items():
        if name in _FRAMES and name not in known and isinstance(layout, Qwen3VLLayout):
            raise _refuse(name, "is for video, which this package does not read. Rebuild with workload=chat.")
        if name not in known:
            takes = f"This package takes {', '.join(known)}." if known else "This model reads text alone."
            raise _refuse(name, f"is not supported. {takes} Leave it out.")
        wanted = (int, float) if name == "fps" else int
        if isinstance(value, bool) or not isinstance(value, wanted) or not 0 < value < math.inf:
            kind = "number" if name == "fps" else "whole number"
            raise _refuse(name, f"must be a {kind} above 0, not {reprlib.repr(value)}.")
    if isinstance(layout, SmolVLMLayout):
        return MediaOptions(_fewer_tiles(layout, given["size.longest_edge"]), layout.max_tokens)
    assert isinstance(layout, Qwen3VLLayout)
    lowered = _fewer_pixels(layout, given, kinds)
    if lowered.video:
        lowered = replace(lowered, video=_fewer_frames(lowered.video, given))
    return MediaOptions(lowered, layout.max_tokens, given.get("num_frames"))


def _flatten(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(kwargs)
    if given.get("do_sample_frames") is True:  # Qwen's own examples send it, and frames are always sampled.
        del given["do_sample_frames"]
    if not isinstance(size := given.pop("size", None) or {}, Mapping):
        raise _refuse("size", 'must be an object, such as {"longest_edge": 262144}.')
    given |= {f"size.{name}": value for name, value in size.items()}
    return {name: value for name, value in given.items() if value is not None}


def _fewer_tiles(layout: SmolVLMLayout, longest: int) -> SmolVLMLayout:
    if longest > layout.tiles * layout.tile:
        raise _above("size.longest_edge", longest, layout.tiles * layout.tile, "shapes.max_pixels")
    if longest % layout.tile:
        raise _refuse("size.longest_edge", f"must be a multiple of {layout.tile}, the side of this model's tiles.")
    return replace(layout, tiles=longest // layout.tile)


def _fewer_pixels(layout: Qwen3VLLayout, given: Mapping[str, Any], kinds: Collection[str]) -> Qwen3VLLayout:
    """As in vLLM, one pair of bounds applies to each picture, and to all the frames of each clip together."""
    video = layout.video
    high = "max_pixels" if "max_pixels" in given else "size.longest_edge"
    low = "min_pixels" if "min_pixels" in given else "size.shortest_edge"
    for name in given.keys() & _PIXELS:
        if not video or set(kinds) == {"image"}:
            if given[name] > layout.max_pixels:
                raise _above(name, given[name], layout.max_pixels, "shapes.max_pixels")
        elif given[name] > (most := max(video.max_total, layout.max_pixels)):
            raise _refuse(
                name,
                f"is {given[name]}, and this model takes {most} for all of a clip's frames together. Lower it. "
                "shapes.video_pixels bounds each frame.",
            )
    if given.get(low, 0) > given.get(high, math.inf):
        raise _refuse(low, f"is {given[low]}, which is above {high}, {given[high]}. Lower it.")
    if video:
        most = min(given.get(high, video.max_total), video.max_total)
        video = replace(video, max_total=most, min_total=min(given.get(low, video.min_total), most))
    most = min(given.get(high, layout.max_pixels), layout.max_pixels)
    return replace(layout, max_pixels=most, min_pixels=min(given.get(low, layout.min_pixels), most), video=video)


def _fewer_frames(video: VideoLimits, given: Mapping[str, Any]) -> VideoLimits:
    if given.keys() >= {"fps", "num_frames"}:
        raise _refuse("num_frames", "and fps each decide how many frames to take. Give one, or fps and max_frames.")
    if given.get("fps", 0) > video.fps:
        raise _above("fps", given["fps"], video.fps, "shapes.video_fps")
    for name in ("max_frames", "num_frames"):
        if given.get(name, 0) > video.max_frames:
            raise _above(name, given[name], video.max_frames, "shapes.video_frames")
    return replace(video, fps=given.get("fps", video.fps), max_frames=given.get("max_frames", video.max_frames))


def _above(name: str, value: float, limit: float, key: str) -> InputError:
    return _refuse(name, f"is {value}, and this package takes {limit}. Lower it, or rebuild with a larger {key}.")


def _refuse(name: object, cause: str) -> InputError:
    param = f"{PARAM}.{str(name).encode(errors='replace').decode()[:100]}"
    return InputError(f"{param} {cause}", param)
