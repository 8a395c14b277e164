"""Renders a checkpoint's chat template as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime.errors import InputError


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self._template = environment.from_string(source, globals={**tokens, **functions})
        self.own_names = {*self._template.globals, "messages", "add_generation_prompt", "tools", "documents"}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] = {}) -> str:
        """The conversation, up to where the model's next turn begins."""
        try:
            return self._template.render({**variables, "messages": messages, "add_generation_prompt": True})
        except InputError:
            raise
        except Exception as error:  # A template is a program, and a request's values can make it fail in any way.
            _refuse(str(error))


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {cause}", "messages")
