"""Hands conversations to the chat template in the form that it reads, with all that users wrote shielded."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.errors import InputError
from runtime.inputs.layouts.text import TextLayout
from runtime.inputs.limits import TokenLimit
from runtime.inputs.messages import Media, Message, Part, check_text
from runtime.inputs.template import Template
from runtime.inputs.tokenizer import END_THINK, THINK, Tokenizer
from runtime.package.manifest import Model

_PARAM = "chat_template_kwargs"
_MAX_DEPTH = 32


class Renderer:
    def __init__(self, source: str, model: Model, tokenizer: Tokenizer, limit: TokenLimit) -> None:
        self.thinks = THINK in source and tokenizer.controls.keys() >= {THINK, END_THINK}
        self._template = Template(source, model.template_tokens)
        self._text_alone = isinstance(model.layout, TextLayout)
        self._shield = tokenizer.shield
        self._limit = limit

    def render(self, conversations: Sequence[Sequence[Message]], template_kwargs: Mapping[str, Any]) -> list[str]:
        """Each conversation's text, with the template's placeholder for each picture and clip."""
        variables = self._variables(template_kwargs)
        texts = [self._render(messages, variables) for messages in conversations]
        # Qwen3-VL's template drops a system message after the first message, without a word.
        others = [message for n, message in enumerate(conversations[0]) if not n or message.role != "system"]
        if len(others) < len(conversations[0]) and self._render(others, variables) == texts[0]:
            raise InputError(
                "The model's chat template would drop a system message that is not the first message. "
                "Put all system text in the first.",
                "messages",
            )
        return texts

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        parts = (part for message in messages for part in (*message.parts, message.reasoning))
        self._limit.check_characters(sum(len(part) for part in parts if isinstance(part, str)))
        text = self._template.render([self._turn(message) for message in messages], variables)
        self._limit.check_characters(len(text) // 2)  # Shielding may have doubled it.
        return text

    def _turn(self, message: Message) -> dict[str, Any]:
        if self.thinks and message.role == "assistant" and not message.reasoning:
            message = self._part_thoughts(message)
        content = [self._part(part) for part in message.parts or ("",)]
        # A text model's template takes a string. It renders a list as nothing, or fails on it.
        turn = {"role": message.role, "content": "\n".join(p["text"] for p in content) if self._text_alone else content}
        return turn | {"reasoning_content": self._shield(message.reasoning)} if message.reasoning else turn

    def _part_thoughts(self, message: Message) -> Message:
        """The template would take the thinking out of an earlier reply itself, but cannot see shielded tags."""
        text = ("\n" if self._text_alone else "").join(part for part in message.parts if isinstance(part, str))
        if END_THINK not in text:
            return message
        thought, *_, said = text.split(END_THINK)
        return dataclasses.replace(message, parts=(said.lstrip("\n"),), reasoning=thought.split(THINK)[-1].strip("\n"))

    def _part(self, part: Part) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self._shield(part)}
        return {"type": part.kind if isinstance(part, Media) else "image"}

    def _variables(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if taken := sorted(kwargs.keys() & self._template.own_names):
            raise InputError(f"{_PARAM} may not set {taken[0]}. Leave it out.", f"{_PARAM}.{taken[0]}")
        return {check_text(name, _PARAM): self._value(value, f"{_PARAM}.{name}") for name, value in kwargs.items()}

    def _value(self, value: object, param: str, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise InputError(f"{param} is nested too deeply. Flatten it.", param)
        if isinstance(value, str):
            self._limit.check_characters(len(value), param)
            return self._shield(check_text(value, param))
        if isinstance(value, Mapping):
            return {self._value(str(k), param): self._value(v, param, depth + 1) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._value(item, param, depth + 1) for item in value]
        if value is None or isinstance(value, (int, float)):
            return value
        raise InputError(f"{param} must hold only what JSON can, not {type(value).__name__}.", param)
