"""Reads the messages and text parts of `POST /v1/decisions`, which spells them differently from chat."""

import json
import reprlib
from typing import Any

from runtime.errors import InputError
from runtime.inputs.messages import Fetch, Message, parse_messages
from runtime.inputs.pictures import Reserve

_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def parse_input(items: str | list[dict[str, Any]], reserve: Reserve, fetch: Fetch | None) -> list[Message]:
    """The conversation that every question is about."""
    if isinstance(items, str):
        return [Message("user", (items,) if items else ())]
    return parse_messages(
        [_message(item, f"input[{index}]") for index, item in enumerate(items)], "input", reserve, fetch
    )


def parse_instructions(parts: str | list[dict[str, Any]], param: str) -> str:
    """A question's text, with a line for each part."""
    if isinstance(parts, str):
        return parts
    return "\n".join(_text(part, f"{param}[{index}]") for index, part in enumerate(parts))


def _message(item: dict[str, Any], param: str) -> dict[str, Any]:
    if (kind := item.get("type")) not in (None, "message"):
        raise InputError(f"Items of type {reprlib.repr(kind)} are not supported. Send messages.", f"{param}.type")
    if not isinstance(content := item.get("content"), list):
        return item
    return item | {"content": [_part(part, f"{param}.content[{index}]") for index, part in enumerate(content)]}


def _part(part: object, param: str) -> dict[str, Any]:
    if not isinstance(part, dict):
        raise InputError(f'{param} must be a part such as {{"type": "input_text", "text": "Hello"}}.', param)
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": part.get("image_url")}
    return {"type": "text", "text": _text(part, param)}


def _text(part: dict[str, Any], param: str) -> str:
    kind = part.get("type")
    if kind == "input_json":
        if not isinstance(data := part.get("data"), (dict, list)):
            raise InputError(f"{param}.data must be a JSON object or a list of them.", f"{param}.data")
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
        raise InputError(
            f"{param} has the type {reprlib.repr(kind)}, which is not supported there. "
            "Use input_text or input_json, and put an input_image in a user message of input.",
            f"{param}.type",
        )
    param += f".{_TEXT_FIELDS[kind]}"
    if not isinstance(text := part.get(_TEXT_FIELDS[kind]), str):
        raise InputError(f"{param} must be text, not {reprlib.repr(text)}.", param)
    return text
