"""Writes the grammar of a reply in llguidance's Lark syntax: JSON of a schema, or tool calls, or either."""

import json
import re
from collections.abc import Iterator
from typing import Any

from runtime.core.protocol import ToolParams

# One space, or one line break and its indent. Given no bound, a small model may write whitespace until its limit.
_WHITESPACE = r" |\n[ \t]{0,32}"
_FLAT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "description", "title", "$schema"}
_PARAMETER_BITS = 64
# Its group is a lookaround, a word boundary or a backreference. Any other escape is passed over.
_LOOKAROUND = re.compile(r"(\(\?<?[=!]|\\[bBk1-9])|\\.")


def grammar_sources(
    schema: str | None, tools: ToolParams | None = None, tags: tuple[int, ...] = (0, 1)
) -> Iterator[str]:
    """The first that compiles is the one to use. `tags` are the tokens around a call."""
    if tools:
        yield _source(schema, tools, tags, any_order=True)
    # An optional argument that no value fits, such as an empty enum, compiles only as a part of its whole object.
    yield _source(schema, tools, tags, any_order=False)


def _source(schema: str | None, tools: ToolParams | None, tags: tuple[int, ...], any_order: bool) -> str:
    starts, rules = [json_rule(json.loads(schema))] if schema else [], []
    if tools:
        starts.append(r'call ("\n"? call)* "\n"?' if tools.parallel else "call")
        rules.append(f"call: <[{tags[0]}]> function <[{tags[1]}]>")
        calls = []
        for n, function in enumerate(tools.functions):
            parameters = json.loads(function.schema)
            if any_order and not function.strict and '"$ref"' not in function.schema and _is_flat(parameters):
                rules += _any_order(f"arguments{n}", parameters)
            else:
                rules.append(f"arguments{n}: {json_rule(parameters, not function.strict)}")
            head = f'\n{{"name": "{function.name}", "arguments": '
            calls.append(rf'{_text(head)} arguments{n} "}}\n"')
        rules.append(f"function: {' | '.join(calls)}")
    return "\n".join([f"start: {' | '.join(starts)}", *rules])


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """With `lenient`, a keyword that llguidance cannot enforce is passed over, or removed from `schema`."""
    if lenient:
        _drop_lookarounds(schema)
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_pattern': _WHITESPACE, 'lenient': lenient}})}"


def _drop_lookarounds(schema: dict[str, Any]) -> None:
    """Removes each `pattern` that llguidance fails on even when lenient, such as Zod's for an email address."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            if isinstance(pattern := part.get("pattern"), str) and any(_LOOKAROUND.findall(pattern)):
                del part["pattern"]
            pending += (value for key, value in part.items() if key not in ("const", "enum"))


def _is_flat(schema: dict[str, Any]) -> bool:
    """Whether it only lists properties, each of which can be checked alone."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _FLAT_KEYWORDS
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and len(properties) < _PARAMETER_BITS
        and all(isinstance(value, dict) for value in properties.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _any_order(rule: str, schema: dict[str, Any]) -> list[str]:
    """An object of these properties alone, each at most once. A rule's parameter has a bit for each one written.

    `%json` keeps the schema's order, so a model that began with a later argument would lose the earlier ones.
    """
    properties, required = schema["properties"], set(schema.get("required", ()))
    if not properties:
        return [f'{rule}: "{{}}"']
    members = [
        f"{_text(_text(key) + ': ')} {json_rule(properties[key], True)} {rule}_rest::set_bit({n}) %if bit_clear({n})"
        for n, key in enumerate(sorted(properties, key=lambda key: key not in required))
    ]
    complete = f" %if is_ones([0:{len(required)}])" if required else ""
    return [
        f'{rule}: "{{" {rule}_next::0x0 "}}"' + ("" if required else ' | "{" "}"'),
        f"{rule}_next::_: {' | '.join(members)}",
        f'{rule}_rest::_: ""{complete} | ", " {rule}_next::_ %if not(is_ones([0:{len(members)}]))',
    ]


def _text(text: str) -> str:
    """A string, as both JSON and Lark write one."""
    return json.dumps(text, ensure_ascii=False)
