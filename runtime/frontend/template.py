"""Renders a checkpoint's chat template as transformers does, in a sandbox."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime.errors import InputError
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.limits import TokenLimit
from runtime.frontend.messages import Message, Part, check_text
from runtime.frontend.tools import write_call
from runtime.media import processor_of
from runtime.media.processor import Media
from runtime.package.folder import TEMPLATE, TOKENIZER, Package
from runtime.package.manifest import Model
from runtime.package.tokenizer import CALL, END_CALL, END_THINK, THINK, Tokenizer


class _Generation(Extension):
    """`{% generation %}` marks the assistant's tokens for a training loss, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        tree = environment.parse(source)
        self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
        """The texts that it may write, as against its code and comments."""
        self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        self._template = environment.from_string(tree, globals={**tokens, **functions})
        self.own_names = {*self._template.globals, "messages", "add_generation_prompt", "tools", "documents"}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] = {}) -> str:
        """The conversation, up to where the model's next turn begins."""
        try:
            given = {"tools": None, "documents": None, **variables}
            return self._template.render(given | {"messages": messages, "add_generation_prompt": True})
        except InputError:
            raise
        except Exception as error:  # A template is a program, and a request's values can make it fail in any way.
            _refuse(str(error))


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {cause}", "messages")


def load_tokenizer(package: Package) -> Tokenizer:
    """The package's tokenizer, in which the tokens of its chat template are control tokens."""
    reserved = reserved_text(package.path(TEMPLATE).read_text("utf-8"), package.manifest.model)
    return Tokenizer(package.path(TOKENIZER).read_bytes(), reserved, package.manifest.model.vocabulary)


def reserved_text(source: str, model: Model) -> str:
    """Holds every token that the template writes. It is also rendered, as it may join a token from parts."""
    placeholders, template = processor_of(model).placeholders, Template(source, model.template_tokens)
    texts = [*template.literals, *model.template_tokens.values(), *placeholders.values(), END_THINK * (THINK in source)]

    def turn(role: str) -> dict[str, Any]:
        media = [{"type": kind} for kind in placeholders if role == "user"]
        return {"role": role, "content": [{"type": "text", "text": ""}, *media] if placeholders else ""}

    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        with contextlib.suppress(InputError):  # A template may refuse a role.
            texts.append(template.render([*map(turn, roles)]))
    return "\n".join(texts)


_PARAM = "chat_template_kwargs"
_MAX_DEPTH = 32
NO_TOOLS = f"The model's chat template has no tool calls of the form {CALL}…{END_CALL}, as Qwen's has."


class Renderer:
    """Hands conversations to the template in the form that it reads, with all that users wrote escaped."""

    def __init__(self, source: str, model: Model, tokenizer: Tokenizer, limit: TokenLimit) -> None:
        self.thinks = THINK in source and tokenizer.controls.keys() >= {THINK, END_THINK}
        self._template = Template(source, model.template_tokens)
        self._text_alone = not processor_of(model).placeholders
        self._escape = tokenizer.escape
        self._limit = limit
        self.calls_tools = tokenizer.controls.keys() >= {CALL, END_CALL} and self._writes_calls()
        """Whether the template lists tools, and writes a call in the one form that is supported."""

    def render(
        self,
        conversations: Sequence[Sequence[Message]],
        template_kwargs: Mapping[str, Any],
        lifecycle: Lifecycle,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Iterator[str]:
        """Each conversation's text, with the template's placeholder for each picture and clip."""
        variables = self._variables(template_kwargs)
        if tools:
            variables["tools"] = self._json(tools, "tools")
        if not self.calls_tools and any(message.role == "tool" or message.tool_fields for message in conversations[0]):
            raise InputError(f"{NO_TOOLS} Remove the tool calls and their results from the messages.", "messages")
        lifecycle.check()
        first = self._render(conversations[0], variables)
        # Qwen3-VL's template drops a system message after the first message, without a word.
        others = [message for n, message in enumerate(conversations[0]) if not n or message.role != "system"]
        if len(others) < len(conversations[0]) and self._render(others, variables) == first:
            raise InputError(
                "The model's chat template would drop a system message that is not the first message. "
                "Put all system text in the first.",
                "messages",
            )
        yield first
        for messages in conversations[1:]:
            lifecycle.check()
            yield self._render(messages, variables)

    def _writes_calls(self) -> bool:
        call = {"type": "function", "function": {"name": "called", "arguments": {"room": 1}}}
        calling = Message("assistant", (), tool_fields={"tool_calls": [call]})
        turns = [self._turn(each) for each in (Message("user", ("Hi",)), calling, Message("tool", ("its_result",)))]
        tool = {"name": "listed_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            text = self._template.render(turns, {"tools": [{"type": "function", "function": tool}]})
        except InputError:
            return False
        return all(part in text for part in ("listed_tool", write_call("called", {"room": 1}), "its_result"))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        parts = (part for message in messages for part in (*message.parts, message.reasoning))
        self._limit.check_characters(sum(len(part) for part in parts if isinstance(part, str)))
        text = self._template.render([self._turn(message) for message in messages], variables)
        self._limit.check_characters(len(text) // 2)  # Escaping may have doubled it.
        # A Thinking model's template always opens a thought, whatever `enable_thinking` says.
        if variables.get("enable_thinking") is False and text.rstrip().endswith(THINK):
            return f"{text.rstrip()}\n\n{END_THINK}\n\n"
        return text

    def _turn(self, message: Message) -> dict[str, Any]:
        if self.thinks and message.role == "assistant" and not message.reasoning:
            message = self._split_reasoning(message)
        calls_alone = not message.parts and "tool_calls" in message.tool_fields  # Any list would count as some text.
        content = [self._part(part) for part in message.parts or ("",)]
        # A text model's template takes a string. It renders a list as nothing, or fails on it.
        text_alone = self._text_alone or calls_alone
        turn = {"role": message.role, "content": "\n".join(p["text"] for p in content) if text_alone else content}
        if message.tool_fields:
            turn |= self._json(message.tool_fields, "messages")
        return turn | {"reasoning_content": self._escape(message.reasoning)} if message.reasoning else turn

    def _split_reasoning(self, message: Message) -> Message:
        """The template would take the thinking out of an earlier reply itself, but cannot see escaped tags."""
        text = ("\n" if self._text_alone else "").join(part for part in message.parts if isinstance(part, str))
        if END_THINK not in text:
            return message
        thought, *_, said = text.split(END_THINK)
        return dataclasses.replace(message, parts=(said.lstrip("\n"),), reasoning=thought.split(THINK)[-1].strip("\n"))

    def _part(self, part: Part) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self._escape(part)}
        return {"type": part.kind if isinstance(part, Media) else "image"}

    def _variables(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if taken := sorted(kwargs.keys() & self._template.own_names):
            raise InputError(f"{_PARAM} may not set {taken[0]}. Leave it out.", f"{_PARAM}.{taken[0]}")
        return {check_text(name, _PARAM): self._value(value, f"{_PARAM}.{name}") for name, value in kwargs.items()}

    def _json(self, value: object, param: str) -> Any:
        """Bounds its whole text first, as it may be made of many short ones."""
        length = 0
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # `_value` names those faults.
            length = len(json.dumps(value, ensure_ascii=False))
        self._limit.check_characters(length, param)
        return self._value(value, param)

    def _value(self, value: object, param: str, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise InputError(f"{param} is nested too deeply. Flatten it.", param)
        if isinstance(value, str):
            self._limit.check_characters(len(value), param)
            return self._escape(check_text(value, param))
        if isinstance(value, Mapping):
            return {self._value(str(k), param): self._value(v, param, depth + 1) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._value(item, param, depth + 1) for item in value]
        if value is None or isinstance(value, (int, float)):
            return value
        raise InputError(f"{param} must hold only what JSON can, not {type(value).__name__}.", param)
