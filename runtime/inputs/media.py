"""Cuts a request's pictures and clips into tiles, one at a time, so that only one is ever held at full size."""

import importlib.util
from collections.abc import Sequence

from runtime.errors import InputError, install_extra
from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout
from runtime.inputs.layouts.text import TextLayout
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.limits import TokenLimit
from runtime.inputs.media_options import PARAM, MediaOptions
from runtime.inputs.messages import Media, Message
from runtime.inputs.pictures import measure_picture, open_picture
from runtime.inputs.tokenizer import Tokenizer
from runtime.package.manifest import Layout


def list_media(messages: Sequence[Message], layout: Layout, limit: TokenLimit) -> list[Media]:
    """The media in the messages, in order, if the package reads such."""
    parts = [part for message in messages for part in message.parts if not isinstance(part, str)]
    media = [part if isinstance(part, Media) else Media("image", part, "image") for part in parts]
    for item in media:
        if isinstance(layout, TextLayout):
            raise InputError(
                f"This model reads text alone. Leave the {item.kind} out, or build a vision model.", item.param
            )
        if item.kind == "video" and not isinstance(layout, Qwen3VLLayout):
            raise InputError("This model reads no video. Send some frames as images, or build Qwen3-VL.", item.param)
        if item.kind == "video" and isinstance(layout, Qwen3VLLayout) and not layout.video:
            raise InputError("This package reads no video. Send an image, or rebuild with workload=chat.", item.param)
    if len(media) > 1 and not limit.context:
        raise InputError(
            f"This package takes one image or none, not {len(media)}. Send each in its own request, or rebuild with "
            "workload=chat.",
            media[1].param.partition("[")[0],
        )
    return media


def cut_media(
    media: Sequence[Media], options: MediaOptions, limit: TokenLimit, texts: Sequence[str], tokenizer: Tokenizer
) -> list[Picture]:
    """The tiles of each. Media that cannot fit the context beside the longest text are refused by their headers."""
    if not limit.context:
        return [_cut(item, options) for item in media]
    text = max(len(tokenizer.encode(text)) for text in texts) - len(media)
    visual = sum(_count(item, options) for item in media if item.kind == "image")
    limit.check_prompt(text, visual, exact=False)
    if not (videos := [item for item in media if item.kind == "video"]):
        return [_cut(item, options) for item in media]

    if not importlib.util.find_spec("av"):
        raise InputError(f"Reading video needs PyAV, which is missing. {install_extra('video')}", videos[0].param)
    from runtime.inputs.video.cutting import Clips  # FFmpeg's libraries take memory that most servers never need.

    assert isinstance(options.layout, Qwen3VLLayout)
    clips = Clips(videos, options.layout, options.frames, limit.room_for_clips(text + visual), tokenizer)
    limit.check_prompt(text, visual + clips.tokens, exact=False)
    return [clips.cut(item) if item.kind == "video" else _cut(item, options) for item in media]


def _count(item: Media, options: MediaOptions) -> int:
    return item.read(lambda source, _: sum(options.layout.tile_tokens(*measure_picture(source))))


def _cut(item: Media, options: MediaOptions) -> Picture:
    picture = item.read(lambda source, reserve: options.layout.cut(open_picture(source, reserve)))
    if (tokens := sum(map(len, picture.tiles))) > options.max_tokens:
        raise InputError(
            f"The least pixels in {PARAM} enlarge a picture to {tokens} tokens, and this package takes "
            f"{options.max_tokens}. Lower min_pixels, or rebuild with a larger shapes.max_pixels.",
            f"{PARAM}.min_pixels",
        )
    return picture
