import json
import sys

import pytest
from llguidance import LLMatcher, LLTokenizer

from runtime.core.lark import grammar_sources
from runtime.errors import InputError
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.schema import SchemaChecker
from runtime.frontend.tools import read_tools
from tests.support.tools import tool


def checked(schema):
    return SchemaChecker().check({"type": "json_schema", "json_schema": {"schema": schema}}, None, Lifecycle())[0]


def allows(schema, value):
    matcher = LLMatcher(LLTokenizer("byte"), *grammar_sources(checked(schema)), log_level=0)
    assert not matcher.get_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("kind", "low", "high", "inside", "outside"),
    [
        ("integer", -(2**63), 2**63 - 1, [0, -9 * 10**18, 9 * 10**18], [2**63, -(2**63) - 1, 0.5]),
        ("integer", 0, 2**64 - 1, [0, 10**18], [-1, 2**64]),
        ("number", -(2**63), 2**63 - 1, [-0.5, 10**18], [10**19]),
        ("number", -sys.float_info.max, sys.float_info.max, [-0.5, 6.02e23], ["1"]),
        ("number", 0, sys.float_info.max, [0.5, 10**20], [-0.5]),
        ("number", 5e-324, sys.float_info.max, [0.5, 10**20], [0, -0.5]),  # Java's Double.MIN_VALUE and MAX_VALUE
        ("number", -sys.float_info.max, -sys.float_info.min, [-0.5], [0, 0.5]),
        ("number", -3.4028235e38, 3.4028235e38, [-0.5, 10**18], [10**39]),
    ],
)
def test_a_number_may_be_bounded_by_the_whole_range_of_its_type(kind, low, high, inside, outside):
    number = {"type": kind, "minimum": low, "maximum": high}
    schema = {"type": "object", "properties": {"default": {"type": "array", "items": {"anyOf": [number]}}}}
    assert [value for value in inside + outside if allows(schema, {"default": [value]})] == inside


def test_a_value_that_only_looks_like_a_bound_is_kept():
    schema = {"anyOf": [{"const": {"maximum": 1e300}}, {"enum": [{"minimum": -1e300}]}]}
    assert json.loads(checked(schema)) == schema


@pytest.mark.parametrize(("seconds", "slow"), [(5, False), (1e-3, True)])
def test_a_schema_is_slow_if_it_outlasts_its_short_dry_run(monkeypatch, seconds, slow):
    monkeypatch.setattr("runtime.frontend.schema.QUICK_CPU_SECONDS", seconds)
    schema = {"type": "string", "allOf": [{"pattern": f"a{n}"} for n in range(16)]}
    assert (
        SchemaChecker().check({"type": "json_schema", "json_schema": {"schema": schema}}, None, Lifecycle()).slow
        == slow
    )


def test_a_tool_that_would_take_hours_is_refused_even_behind_one_that_ends_the_first_grammar_early(monkeypatch):
    monkeypatch.setattr("runtime.frontend.schema.MAX_CPU_SECONDS", 1)
    slow = {"type": "string", "allOf": [{"pattern": f"a{n}"} for n in range(40)]}
    tools = read_tools({"tools": [tool("first", scene={"enum": []}), tool("second", room=slow)]})
    with pytest.raises(InputError, match=r"in tools.*to compile"):
        SchemaChecker().check(None, tools, Lifecycle())
