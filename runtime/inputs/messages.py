"""Checks OpenAI-style messages, and turns them into text and media."""

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from PIL import Image

from runtime.errors import InputError
from runtime.inputs.pictures import Reserve, read_data_url

_T = TypeVar("_T")
Fetch: TypeAlias = Callable[[str], bytes]
"""Gives the file at an http or https address, or raises `InputError`."""

MAX_MEDIA = {"image": 500, "video": 32}

# Chat templates know `developer` by its older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED_FIELDS = ("tool_calls", "function_call", "audio")


@dataclass(frozen=True, eq=False)
class Media:
    """A picture or a clip that is not decoded yet. `kind` is `image` or `video`."""

    kind: str
    source: Any = field(repr=False)
    param: str
    reserve: Reserve | None = None

    def read(self, reader: Callable[[Any, Reserve | None], _T]) -> _T:
        """Calls `reader`, which must keep nothing at full size, and gives its room back. Errors name this part."""
        try:
            return reader(self.source, self.reserve)
        except InputError as error:
            cause = str(error)  # Its traceback holds the pixels, so it must not outlive their room.
        finally:
            if self.reserve:
                self.reserve(0)
        raise InputError(cause, self.param)


Part: TypeAlias = str | Image.Image | Media


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. `role` is `system`, `user` or `assistant`."""

    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""
    """What the assistant thought before it said this. The chat template decides whether the model sees it again."""

    def __post_init__(self) -> None:
        for part in (*self.parts, self.reasoning):
            if isinstance(part, str):
                check_text(part)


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
    reserve: Reserve | None = None,
    fetch: Fetch | None = None,
) -> list[Message]:
    """Checks every message, and decodes no media. Errors name their field, starting from `param`."""
    if not isinstance(messages, (list, tuple)) or not messages:
        raise _expected(param, "a list of one or more messages", messages)
    _check_counts(messages, param)
    return [_turn(message, f"{param}[{index}]", reserve, fetch) for index, message in enumerate(messages)]


def _check_counts(messages: Sequence[object], param: str) -> None:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, (list, tuple)) for part in content)
    kinds = [part.get("type") for part in parts if isinstance(part, Mapping)]
    for kind, most in MAX_MEDIA.items():
        if (count := kinds.count(kind) + kinds.count(f"{kind}_url")) > most:
            raise InputError(f"A request takes at most {most} {kind}s, not {count}. Send them in several.", param)


def _turn(message: object, param: str, reserve: Reserve | None, fetch: Fetch | None) -> Message:
    if not isinstance(message, Mapping):
        raise _expected(param, "an object with a role and content", message)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise _expected(f"{param}.role", "system, developer, user or assistant", role)
    for name in _UNSUPPORTED_FIELDS:
        if message.get(name):
            raise InputError(f"{name} is not supported. Remove it from {param}.", f"{param}.{name}")
    reasoning = _reasoning(message, param) if role == "assistant" else ""

    param += ".content"
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, str):
        return Message(_ROLES[role], (check_text(content, param),), reasoning)
    if not isinstance(content, (list, tuple)):
        raise _expected(param, "text or a list of parts", content)
    parts = tuple(_part(part, f"{param}[{index}]", reserve, fetch) for index, part in enumerate(content))
    if role != "user" and any(isinstance(part, Media) for part in parts):
        # Chat templates drop such media without a word.
        raise InputError(f"The {role} message has an image or a video. Move it to a user message.", param)
    return Message(_ROLES[role], parts, reasoning)


def _reasoning(message: Mapping[str, Any], param: str) -> str:
    name = "reasoning_content" if message.get("reasoning_content") else "reasoning"
    if not isinstance(text := message.get(name) or "", str):
        raise _expected(f"{param}.{name}", "text", text)
    return check_text(text, f"{param}.{name}")


def _part(part: object, param: str, reserve: Reserve | None, fetch: Fetch | None) -> str | Media:
    if not isinstance(part, Mapping):
        raise _expected(param, 'a part such as {"type": "text", "text": "Hello"}', part)
    kind = part.get("type")
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise _expected(f"{param}.text", "text", text)
        return check_text(text, f"{param}.text")
    if kind in ("image_url", "video_url"):
        url, param = part.get(kind), f"{param}.{kind}"
        if isinstance(url, Mapping):
            url, param = url.get("url"), f"{param}.url"
        if not isinstance(url, str):
            raise _expected(param, "a base64 data URL", url)
        try:
            if fetch and url[:16].lstrip().lower().startswith(("http://", "https://")):
                data = fetch(url)
            else:
                data = read_data_url(url) if kind == "image_url" else read_data_url(url, "clip", "video/mp4")
        except InputError as error:
            raise InputError(str(error), param) from None
        return Media(kind.removesuffix("_url"), data, param, reserve)
    if kind == "image":
        # JSON can hold text but no `Path`, so this rule keeps an HTTP client away from the server's files.
        if isinstance(source := part.get("image"), str):
            raise InputError(
                "An image part takes a pathlib.Path, bytes, a PIL image or an array, not text. "
                "For a data URL, use an image_url part.",
                f"{param}.image",
            )
        return Media(kind, source, f"{param}.image", reserve)
    if kind == "video":
        if not isinstance(source := part.get("video"), (os.PathLike, bytes, bytearray, memoryview)):
            raise InputError(
                f"A video part takes a pathlib.Path or a file's bytes, not {type(source).__name__}. "
                "For a data URL, use a video_url part.",
                f"{param}.video",
            )
        return Media(kind, source, f"{param}.video", reserve)
    raise InputError(
        f"Parts of type {reprlib.repr(kind)} are not supported. Use text, image_url and video_url parts.",
        f"{param}.type",
    )


def _expected(param: str, wanted: str, found: object) -> InputError:
    return InputError(f"{param} must be {wanted}, not {reprlib.repr(found)}.", param)
