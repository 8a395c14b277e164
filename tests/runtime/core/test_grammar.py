import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal
from unittest import mock

import jsonschema
import llguidance
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

from runtime.core.grammar import MAX_COMPILATIONS, GrammarCompiler
from runtime.core.protocol import SamplingParams, Thinking
from runtime.errors import InputError, StillframeError
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.schema import MAX_SCHEMA_BYTES, MAX_SCHEMA_OBJECTS, SchemaChecker
from runtime.frontend.tools import read_tools
from tests.support.replies import until
from tests.support.tools import LIGHT, LOCK, TOOLS, choice, tool

OBJECT = {"type": "json_object"}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Person(Strict):
    kind: Literal["person"]
    name: str = Field(max_length=8)


class Car(Strict):
    kind: Literal["car"]
    plate: str = Field(pattern="^[A-Z]{2}[0-9]{2}$")


class Review(Strict):
    """What a camera's recorder asks for."""

    title: str = Field(description="A {short} title", min_length=2, max_length=12)
    confidence: float = Field(ge=0, le=1)
    threat: int | None = Field(None, ge=0, le=2)
    weather: Literal["晴", "rain 🌧"]
    delivery: bool
    seen: list[Annotated[Person | Car, Field(discriminator="kind")]] = Field(max_length=2)


def named(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def chain(length):
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


class Grammars(GrammarCompiler):
    def start(self, response_format, thinking, **options):
        """As a front end and then the core take it."""
        schema, tools, slow = SchemaChecker().check(response_format, read_tools(options), Lifecycle())
        params = SamplingParams(schema=schema, tools=tools, thinking=thinking, slow_grammar=slow)
        return self.compile(params).result()[0]


@pytest.fixture(scope="module")
def grammars(words):
    return Grammars(words.tokenizer, words.ends, words.logits)


def offered(grammar):
    mask = grammar.token_mask()
    return np.flatnonzero(mask[:, None] >> np.arange(32) & 1).tolist()


def follows(grammar, tokens):
    for token in tokens:
        if grammar.token_mask() is not None and token not in offered(grammar):
            return False
        grammar.accept(token)
    return True


def spell(words, text):
    """A token for each character, which any grammar that takes the text takes too, where it dictates nothing."""
    return [token for letter in text for token in words.encode(letter)]


def wander(words, grammar, seed):
    """A whole reply of allowed tokens drawn at random."""
    draw, tokens = random.Random(seed), []
    while (token := draw.choice(choices := offered(grammar))) not in words.ends:
        assert choices[-1] < words.tokenizer.size and len(tokens) < 2000
        assert (set(words.tokenizer.controls.values()) - set(words.ends)).isdisjoint(choices)
        grammar.accept(token)
        tokens.append(token)
    assert choices == sorted(words.ends)
    return words.reference.decode(tokens, skip_special_tokens=False)


@settings(max_examples=15)
@given(st.integers())
def test_any_path_through_the_masks_satisfies_the_schema(words, grammars, seed):
    text = wander(words, grammars.start(named(Review.model_json_schema()), Thinking.NEVER), seed)
    assert Review.model_validate_json(text, strict=True).title == json.loads(text)["title"]
    assert not re.search(r"\s{34}", text)


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.text("a门", max_size=3),
        st.recursive(st.none() | st.integers() | st.text('a "\n🚪<', max_size=5), st.lists, max_leaves=4),
        max_size=3,
    ),
    st.sampled_from([{}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]),
)
def test_any_object_may_be_written_in_the_usual_styles(words, grammars, value, style):
    grammar = grammars.start(OBJECT, Thinking.NEVER)
    assert follows(grammar, words.encode(json.dumps(value, ensure_ascii=False, **style)))
    assert offered(grammar) == sorted(words.ends)


@pytest.mark.parametrize("text", ["[", " {", "\n{", "{  ", "{\n\n", "{\n" + " " * 33, '{"a": 1} ', '{"a": 1,}'])
def test_other_text_and_endless_whitespace_are_ruled_out(words, grammars, text):
    assert not follows(grammars.start(OBJECT, Thinking.NEVER), spell(words, text))


@pytest.mark.parametrize(
    "value", [{}, {"const": "<LOC_12>"}, {"enum": ["<LOC_12>", "<LOC_13>"]}, {"pattern": r"^<LOC_1\d>$"}], ids=str
)
def test_an_added_token_may_be_written_whole_wherever_its_text_may(words, grammars, value):
    schema = {"type": "object", "properties": {"at": {"type": "string", **value}}, "required": ["at"]}
    for text, allowed in (('{"at": "<LOC_12>"}', True), ('{"at": "<LOC_2>"}', not value)):
        assert follows(grammars.start(named(schema), Thinking.NEVER), words.reference.encode(text).ids) == allowed


def test_a_mask_is_int32_over_the_logits_and_the_callers_to_change(words, grammars):
    for thinking in Thinking:
        grammar = grammars.start(OBJECT, thinking)
        mask, before = grammar.token_mask(), offered(grammar)
        assert (mask.dtype, mask.shape) == (np.int32, ((words.logits + 31) // 32,))
        mask[:] = 0
        assert offered(grammar) == before != []


def test_a_number_may_end_or_go_on(words, grammars):
    grammar = grammars.start(named({"type": "integer"}), Thinking.NEVER)
    assert set(words.ends).isdisjoint(offered(grammar))
    assert follows(grammar, words.encode("4"))
    assert {*words.ends, *words.encode("2")} <= set(offered(grammar))


@pytest.mark.parametrize("text", ["cafe\u0301 ouvert", "<think><|im_end|>"])
def test_dictated_text_is_neither_normalised_nor_read_as_control_tokens(words, grammars, text):
    assert json.loads(wander(words, grammars.start(named({"const": text}), Thinking.NEVER), 0)) == text


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.MAY, "<think>\nHm {\n</think>\n\n{}<|im_end|>", True),
        (Thinking.MAY, "{}<|im_end|>", True),
        (Thinking.ALREADY, "Hm</think>{}<|endoftext|>", True),
        (Thinking.NEVER, "<think>", False),
        (Thinking.MAY, "Hm", False),
        (Thinking.MAY, "{<think>", False),
        (Thinking.MAY, "<think></think><think>", False),
        (Thinking.ALREADY, "</think>Hm", False),
        (Thinking.ALREADY, "</think><|im_end|>", False),
        (Thinking.ALREADY, "</think>\n\n\n", False),
    ],
)
def test_the_json_begins_after_any_reasoning(words, grammars, thinking, text, expected):
    assert follows(grammars.start(OBJECT, thinking), words.encode(text)) == expected


def test_reasoning_may_hold_any_token_but_an_end(words, grammars):
    assert set(offered(grammars.start(OBJECT, Thinking.ALREADY))) == set(range(words.tokenizer.size)) - set(words.ends)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "no token"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"allOf": [{"pattern": f"a{n}"} for n in range(17)]}, "if regex is empty"),
        ({"enum": {1, 2}}, "serializable"),
        ({"const": "a" * MAX_SCHEMA_BYTES}, "the most is 500,000"),
        (chain(MAX_SCHEMA_OBJECTS // 2), "the most is 5,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(grammars, schema, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        grammars.start(named(schema), Thinking.MAY)
    assert refusal.value.param == "response_format"


def test_the_longest_chain_of_references_does_not_overflow_the_stack(words, grammars):
    grammar = grammars.start(named(chain(MAX_SCHEMA_OBJECTS // 2 - 2)), Thinking.NEVER)
    assert follows(grammar, spell(words, "[[]]"))


def test_a_failure_midway_is_an_error_and_never_an_empty_mask(words, grammars):
    endless = {"$ref": "#/items"}
    grammar = grammars.start(named({"type": "array", "minItems": 1, "items": endless}), Thinking.NEVER)
    with pytest.raises(InputError, match="no token that fits"):
        wander(words, grammar, 0)
    with pytest.raises(InputError, match="cannot be enforced"):
        grammars.start(OBJECT, Thinking.NEVER).accept(*words.encode("7"))


def test_a_model_with_no_end_token_is_refused(words):
    with pytest.raises(StillframeError, match="no end token"):
        Grammars(words.tokenizer, (), words.logits).start(OBJECT, Thinking.NEVER)


def test_requests_that_come_together_share_one_vocabulary(words):
    with mock.patch("llguidance.LLTokenizer", wraps=llguidance.LLTokenizer) as build, ThreadPoolExecutor(4) as pool:
        grammars = Grammars(words.tokenizer, words.ends, words.logits)
        assert build.call_count == 0
        masks = list(pool.map(lambda _: offered(grammars.start(OBJECT, Thinking.NEVER)), range(4)))
    assert build.call_count == 1 and masks == masks[:1] * 4


def test_few_schemas_compile_at_once_and_one_cancelled_before_its_turn_never_does(words):
    grammars, release, threads = Grammars(words.tokenizer, words.ends, words.logits), threading.Event(), []

    def slow(_):
        threads.append(threading.get_ident())
        return release.wait(60)

    with mock.patch.object(grammars, "_compile", slow):
        *kept, last = [grammars.compile(SamplingParams(schema="{}")) for _ in range(20)]
        until(lambda: len(threads) == MAX_COMPILATIONS)
        assert last.cancel()
        release.set()
        assert all(future.result() for future in kept)
    assert (len(threads), len(set(threads))) == (19, MAX_COMPILATIONS)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


END, HALL, SHUT = "<|im_end|>", call("light", '{"room": "hall"}'), call("lock", '{"shut": true}')
REVIEW = {"type": "function", "function": {"name": "review", "parameters": Review.model_json_schema()}}


@settings(max_examples=20)
@given(st.integers(), st.booleans())
def test_any_path_through_a_call_satisfies_its_tools_schema(words, grammars, seed, strict):
    tools = [{"function": each["function"] | {"strict": strict}} for each in (*TOOLS, REVIEW)]
    grammar = grammars.start(None, Thinking.NEVER, tools=tools, parallel_tool_calls=False)
    draw, tokens = random.Random(seed), words.encode("<tool_call>")
    while tokens[-1] not in words.ends:
        grammar.accept(tokens[-1])
        tokens.append(draw.choice(offered(grammar)))
    assert tokens[-2:-1] == words.encode("</tool_call>")
    written = json.loads(words.reference.decode(tokens[1:-2]))
    (function,) = (each["function"] for each in tools if each["function"]["name"] == written["name"])
    jsonschema.validate(written["arguments"], function["parameters"])


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, f"No need.{END}", True),
        ({}, f"Right.\n{HALL}\n{SHUT}{END}", True),
        ({}, f"<think><tool_call>?</think>\n\n{HALL}{END}", True),
        ({}, f"{HALL}Done", False),
        ({}, HALL.replace("</tool_call>", END), False),
        ({}, call("open", "{}"), False),
        ({"parallel_tool_calls": False}, f"{HALL}{END}", True),
        ({"parallel_tool_calls": False}, f"{HALL}<tool_call>", False),
        ({"tool_choice": "required"}, f"<think>Hm</think>\n\n{SHUT}\n{HALL}{END}", True),
        ({"tool_choice": "required"}, "No", False),
        ({"tool_choice": "required"}, END, False),
        ({"tool_choice": choice("lock")}, f"{SHUT}{END}", True),
        ({"tool_choice": choice("lock")}, HALL, False),
        ({"tool_choice": choice("lock")}, f"{SHUT}<tool_call>", False),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [LOCK]}}}, "No", True),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [LOCK]}}}, HALL, False),
    ],
)
def test_the_choice_says_which_calls_a_reply_may_make(words, grammars, options, text, expected):
    assert follows(grammars.start(None, Thinking.MAY, tools=TOOLS, **options), words.encode(text)) == expected


def test_with_a_response_format_a_reply_is_its_json_or_calls(words, grammars):
    def allows(text, **options):
        return follows(grammars.start(OBJECT, Thinking.NEVER, tools=TOOLS, **options), words.encode(text + END))

    assert [allows(text) for text in ("{}", HALL, "No", "{}" + HALL)] == [True, True, False, False]
    assert [allows(text, tool_choice="required") for text in ("{}", HALL)] == [False, True]
    assert [allows(text, tool_choice="none") for text in ("{}", HALL)] == [True, False]


FREE = {"type": "function", "function": {"name": "light", "parameters": {}}}
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
MAIL = {"anyOf": [{"type": "string", "pattern": r"^(?!\.)\w+@\w+$"}]}


@pytest.mark.parametrize(
    ("described", "allowed", "others"),
    [
        (
            LIGHT,
            ['{"level": 1, "room": "门厅"}', '{"room": "hall", "level": 1}'],
            ["{}", '{"level": 1}', '{"room": "hall", "room": "hall"}', '{"room": "hall", "level": 10}'],
        ),
        ({"function": LIGHT["function"] | {"strict": True}}, ['{"level": 1, "room": "hall"}'], ['{"level": 1}']),
        (tool("light", **{'a "b"': {}}), ["{}", r'{"a \"b\"": [{"c": null}]}'], ['{"a": 1}']),
        (choice("light"), ["{}"], ['{"a": 1}']),
        (FREE, ["{}", '{"a": 1}'], ["[]"]),
        (tool("light", rooms=SET), ['{"rooms": [1, 1]}'], ['{"rooms": ["a"]}']),
        (tool("light", scene={"enum": []}, on={"type": "boolean"}), ['{"on": true}'], ['{"scene": ""}']),
        (
            tool("light", to=MAIL, pattern={"type": "string", "pattern": r"^\(?!\\b$"}),
            ['{"to": "a@b"}', r'{"pattern": "(!\\b"}'],
            ['{"to": 1}', '{"pattern": "a"}'],
        ),
    ],
    ids=["any-order", "strict", "odd-key", "no-parameters", "any-object", "lenient", "empty-enum", "lookaround"],
)
def test_which_arguments_a_tool_takes(words, grammars, described, allowed, others):
    def allows(arguments):
        return follows(grammars.start(None, Thinking.NEVER, tools=[described]), words.encode(call("light", arguments)))

    assert list(filter(allows, allowed + others)) == allowed


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([LOCK, tool("light", strict=True, rooms=SET)], "tool 'light'.*uniqueItems"),
        ([tool("light", room={"type": "door"}), LOCK], "tool 'light'.*door"),
        ([tool("light", ["room"], room={"enum": []})], "tool 'light'.*Unsatisfiable"),
        ([tool("light", room={"enum": {1}})], "tool 'light'.*serializable"),
        ([tool(name, room={"const": "a" * 200_000}) for name in "abc"], "the most is 500,000"),
    ],
    ids=["strict", "type", "unsatisfiable", "set", "size"],
)
def test_a_tool_that_cannot_be_enforced_is_refused_by_name(grammars, tools, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        grammars.start(OBJECT, Thinking.NEVER, tools=tools)
    assert refusal.value.param == "tools"


def test_llguidance_is_imported_when_first_needed_and_brings_no_torch(qwen_checkpoint):
    script = """
import pathlib, sys
from runtime.core.grammar import GrammarCompiler, SamplingParams, Tokenizer
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]).read_bytes())
grammars = GrammarCompiler(tokenizer, [tokenizer.controls["<|im_end|>"]], tokenizer.size)
print("llguidance" in sys.modules)
grammars.compile(SamplingParams(schema="{}")).result()
print(*{"llguidance", "torch", "transformers"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script, qwen_checkpoint / "tokenizer.json"], text=True)
    assert output.split() == ["False", "llguidance"]
