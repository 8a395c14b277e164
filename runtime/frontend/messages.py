"""Checks OpenAI-style messages, and turns them into text and media."""

import contextlib
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
from PIL import Image

from runtime.errors import InputError, expected
from runtime.frontend.tools import read_function
from runtime.media.pictures import read_data_url
from runtime.media.processor import Media

Fetch: TypeAlias = Callable[[str], bytes]
"""Gives the file at an http or https address, or raises `InputError`."""

MAX_MESSAGES = MAX_PARTS = 10_000
MAX_MEDIA = {"image": 500, "video": 32}
MAX_LISTED_FRAMES = 10_000

# Chat templates know `developer` by its older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_UNSUPPORTED_FIELDS = ("function_call", "audio")
# What Qwen's `qwen_vl_utils` reads in a media part. The processor honours each, or refuses it.
_PART_OPTIONS = (
    *("max_pixels", "min_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "nframes", "max_frames", "min_frames", "video_start", "video_end", "sample_fps", "raw_fps"),
)
_FRAME_LIST = "data:video/jpeg;base64,"


Part: TypeAlias = str | Image.Image | Media


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. `role` is `system`, `user`, `assistant` or `tool`."""

    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""
    """What the assistant thought before it said this. The chat template decides whether the model sees it again."""
    tool_fields: Mapping[str, Any] = field(default_factory=dict)
    """An assistant's `tool_calls`, or a result's `tool_call_id` and `name`, as a chat template reads them."""

    def __post_init__(self) -> None:
        for part in (*self.parts, self.reasoning):
            if isinstance(part, str):
                check_text(part)


def picture_messages(picture: Image.Image | None, instruction: str | None) -> list[Message]:
    """What a closed question about a picture follows. The instruction goes first, so that it can be a cached prefix."""
    return [Message("user", tuple(part for part in (instruction or None, picture) if part is not None))]


def check_text(text: str, param: str | None = None) -> str:
    """Refuses text that has no UTF-8 form, and so no tokens."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X} at position "
            f"{error.start}. Remove it, or decode the text as UTF-8.",
            param,
        ) from None
    return text


def parse_messages(
    messages: Sequence[Mapping[str, Any]],
    param: str = "messages",
    fetch: Fetch | None = None,
) -> list[Message]:
    """Checks every message, and decodes no media. Errors name their field, starting from `param`."""
    if not isinstance(messages, (list, tuple)) or not messages:
        raise expected(param, "a list of one or more messages", messages)
    check_counts(messages, param)
    return [_turn(message, f"{param}[{index}]", fetch) for index, message in enumerate(messages)]


def check_counts(messages: Sequence[object], param: str) -> None:
    """Refuses too many messages, parts or media, before any work is spent on each."""
    if len(messages) > MAX_MESSAGES:
        raise InputError(
            f"A request takes at most {MAX_MESSAGES:,} messages, not {len(messages):,}. Send fewer.", param
        )
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    lists = [content for content in contents if isinstance(content, (list, tuple))]
    if (count := sum(map(len, lists))) > MAX_PARTS:
        raise InputError(f"A request takes at most {MAX_PARTS:,} parts, not {count:,}. Join their texts.", param)
    calls = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (count := sum(len(each) for each in calls if isinstance(each, (list, tuple)))) > MAX_PARTS:
        raise InputError(f"A request takes at most {MAX_PARTS:,} tool calls, not {count:,}. Send fewer.", param)
    parts = (part for content in lists for part in content)
    kinds = [part.get("type") for part in parts if isinstance(part, Mapping)]
    for kind, most in MAX_MEDIA.items():
        if (count := kinds.count(kind) + kinds.count(f"{kind}_url")) > most:
            raise InputError(f"A request takes at most {most} {kind}s, not {count}. Send them in several.", param)


def _turn(message: object, param: str, fetch: Fetch | None) -> Message:
    if not isinstance(message, Mapping):
        raise expected(param, "an object with a role and content", message)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise expected(f"{param}.role", "system, developer, user, assistant or tool", role)
    for name in _UNSUPPORTED_FIELDS:
        if message.get(name):
            raise InputError(f"{name} is not supported. Remove it from {param}.", f"{param}.{name}")
    reasoning = _reasoning(message, param) if role == "assistant" else ""
    tool_fields = _tool_fields(message, role, param)

    param += ".content"
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    if isinstance(content, str):
        said = () if not content and "tool_calls" in tool_fields else (check_text(content, param),)
        return Message(_ROLES[role], said, reasoning, tool_fields)
    if not isinstance(content, (list, tuple)):
        raise expected(param, "text or a list of parts", content)
    parts = tuple(_part(part, f"{param}[{index}]", fetch) for index, part in enumerate(content))
    if role not in ("user", "tool") and any(isinstance(part, Media) for part in parts):
        # Chat templates drop such media without a word.
        raise InputError(f"The {role} message has an image or a video. Move it to a user message.", param)
    return Message(_ROLES[role], parts, reasoning, tool_fields)


def _tool_fields(message: Mapping[str, Any], role: str, param: str) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return _labels(message, ("tool_call_id", "name"), param) if role == "tool" else {}
    param += ".tool_calls"
    if role != "assistant":
        raise InputError(f"The {role} message has tool_calls. Move them to an assistant message.", param)
    if not isinstance(calls, (list, tuple)):
        raise expected(param, "a list of calls", calls)
    return {"tool_calls": [_call(call, f"{param}[{index}]") for index, call in enumerate(calls)]}


def _call(call: Any, param: str) -> dict[str, Any]:
    """Templates take the arguments as an object, and write them as the model did, however a client spaced them."""
    function = read_function(call, param)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        check_text(arguments, f"{param}.function.arguments")
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # Another model's broken call stays as it was.
            arguments = msgspec.json.decode(arguments, type=dict)
    elif not isinstance(arguments, Mapping):
        raise expected(f"{param}.function.arguments", "a JSON object, or its text", arguments)
    called = {"name": function["name"], "arguments": arguments}
    return {**_labels(call, ("id",), param), "type": "function", "function": called}


def _labels(holder: Mapping[str, Any], names: Sequence[str], param: str) -> dict[str, str]:
    labels = {name: holder[name] for name in names if holder.get(name) is not None}
    for name, label in labels.items():
        if not isinstance(label, str):
            raise expected(f"{param}.{name}", "text", label)
    return labels


def _reasoning(message: Mapping[str, Any], param: str) -> str:
    name = "reasoning_content" if message.get("reasoning_content") else "reasoning"
    if not isinstance(text := message.get(name) or "", str):
        raise expected(f"{param}.{name}", "text", text)
    return check_text(text, f"{param}.{name}")


def _part(part: object, param: str, fetch: Fetch | None) -> str | Media:
    if not isinstance(part, Mapping):
        raise expected(param, 'a part such as {"type": "text", "text": "Hello"}', part)
    kind = part.get("type")
    if kind in ("text", "refusal"):
        if not isinstance(text := part.get(kind), str):
            raise expected(f"{param}.{kind}", "text", text)
        return check_text(text, f"{param}.{kind}")
    options, low = _options(part), part.get("detail") == "low"
    if kind in ("image_url", "video_url"):
        url, param = part.get(kind), f"{param}.{kind}"
        if isinstance(url, Mapping):
            options, low = options | _options(url), low or url.get("detail") == "low"
            url, param = url.get("url"), f"{param}.url"
        if not isinstance(url, str):
            raise expected(param, "a base64 data URL", url)
        try:
            if fetch and url[:16].lstrip().lower().startswith(("http://", "https://")):
                data: object = fetch(url)
            else:
                data = read_data_url(url) if kind == "image_url" else _read_clip(url)
        except InputError as error:
            raise InputError(str(error), param) from None
        return Media(kind.removesuffix("_url"), data, param, options, low)
    if kind == "image":
        # JSON can hold text but no `Path`, so this rule keeps an HTTP client away from the server's files.
        if isinstance(source := part.get("image"), str):
            raise InputError(
                "An image part takes a pathlib.Path, bytes, a PIL image or an array, not text. "
                "For a data URL, use an image_url part.",
                f"{param}.image",
            )
        return Media(kind, source, f"{param}.image", options, low)
    if kind == "video":
        if not isinstance(source := part.get("video"), (os.PathLike, bytes, bytearray, memoryview)):
            raise InputError(
                f"A video part takes a pathlib.Path or a file's bytes, not {type(source).__name__}. "
                "For a data URL, use a video_url part.",
                f"{param}.video",
            )
        return Media(kind, source, f"{param}.video", options)
    raise InputError(
        f"Parts of type {reprlib.repr(kind)} are not supported. Use text, image_url and video_url parts.",
        f"{param}.type",
    )


def _options(part: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part[name] for name in _PART_OPTIONS if part.get(name) is not None}


def _read_clip(url: str) -> bytes | tuple[bytes, ...]:
    """A file, or the pictures in vLLM's `data:video/jpeg;base64,FRAME,FRAME`."""
    if (url := url.lstrip())[: len(_FRAME_LIST)].lower() != _FRAME_LIST:
        return read_data_url(url, "clip", "video/mp4")
    if (count := url.count(",")) > MAX_LISTED_FRAMES:
        raise InputError(f"A list takes at most {MAX_LISTED_FRAMES:,} frames, not {count:,}. Send fewer.")
    return tuple(read_data_url(_FRAME_LIST + frame, "frame") for frame in url.split(",")[1:])
