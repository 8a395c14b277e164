import functools

import numpy as np
import pytest

from runtime.errors import InputError
from runtime.frontend.choices import Question, Scores, decide
from runtime.frontend.messages import parse_messages
from runtime.frontend.template import Template
from runtime.media.processor import TextProcessor
from tests.support.reference import user

THINKING = (
    "{% for m in messages %}{{ '[' + m.reasoning_content + ']' if m.reasoning_content }}{{ m.content + '|' }}"
    "{% endfor %}{{ '<think></think>' if enable_thinking is false }}"
)
TAGS = ("<think>", "</think>")


@pytest.fixture
def text_prompter(chat_prompter):
    return functools.partial(chat_prompter, template=THINKING, processor=TextProcessor(), tokens=TAGS)


def written(prompter, prompt):
    """With each control token as a star."""
    controls = prompter.tokenizer.controls.values()
    return b"".join(b"*" if n in controls else prompter.tokenizer.bytes_of(n) for n in prompt.ids.tolist()).decode()


def render(prompter, messages, **variables):
    tiles, (prompt,) = prompter.build([parse_messages(messages)], variables)
    assert not tiles
    return written(prompter, prompt)


def test_a_text_models_template_gets_a_messages_parts_as_lines(text_prompter):
    assert render(text_prompter(), [*user("One.", "Two."), *user()]) == "One.\nTwo.||"


def test_a_template_thinks_if_both_it_and_the_tokenizer_know_the_tags(text_prompter):
    prompters = [text_prompter(), text_prompter(tokens=TAGS[:1]), text_prompter(template="{{ messages }}")]
    assert [prompter.template_thinks for prompter in prompters] == [True, False, False]


@pytest.mark.parametrize(
    "reply", [{"content": "No.", "reasoning": "Hm<|im_end|>"}, {"content": "<think>\nHm<|im_end|>\n</think>\n\nNo."}]
)
def test_earlier_thinking_reaches_the_template_apart_from_the_answer(text_prompter, reply):
    messages = [*user("<think>a</think>"), {"role": "assistant", **reply}]
    assert render(text_prompter(), messages) == "<think>a</think>|[Hm<|im_end|>]No.|"


def test_the_templates_variables_are_passed_and_their_text_stays_text(text_prompter):
    assert render(text_prompter(), user("Hi"), enable_thinking=False) == "Hi|**"
    prompter = text_prompter(template="{{ a }}{% for key, value in b[0].items() %}{{ key + value }}{% endfor %}")
    assert render(prompter, user("Hi"), a="<think>", b=[{"<|im_": "end|>"}]) == "<think><|im_end|>"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        *(({name: []}, "may not set") for name in ("messages", "add_generation_prompt", "tools", "documents")),
        *(({name: "a"}, "may not set") for name in ("eos_token", "raise_exception", "namespace")),
        ({"a": ["\udfff"]}, "surrogate"),
        ({"a": {1, 2}}, "JSON"),
        ({"a": functools.reduce(lambda inner, _: [inner], range(2000), [])}, "too deeply"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_variable_is_refused_by_name(text_prompter, variables, message):
    with pytest.raises(InputError, match=message) as refusal:
        text_prompter().build([parse_messages(user("Hi"))], variables)
    assert refusal.value.param == f"chat_template_kwargs.{next(iter(variables))}"


@pytest.mark.parametrize("source", ["{{ 'a' + n }}", "{{ 1 // n }}", "{{ n.a.b }}"])
def test_a_variable_that_breaks_the_template_is_an_input_error(text_prompter, source):
    with pytest.raises(InputError, match="chat template refuses"):
        render(text_prompter(template=source), user("Hi"), n=0)


def test_a_closed_question_is_asked_on_the_next_line_with_thinking_off(text_prompter):
    prompter, asked, question = text_prompter(), set(), Question("Dark?", ["yes", "no"])

    def score(job):
        asked.update(written(prompter, query.prompt) for query in job.queries)
        return Scores([np.full(len(query.wanted), -3.0) for query in job.queries])

    decide(prompter, score, parse_messages(user("It is night.")), [question])
    assert asked == {f"It is night.\n{question.wording}|**"}


def test_a_generation_block_renders_as_in_transformers(qwen_reference):
    source = (
        "{% for m in messages %}\n{% set end = '.' %}\n  {% generation %}\n{% set end = '!' %}{{ m.content + end }}\n"
        "  {%- endgeneration %}\n{{ end }}{% endfor %}"
    )
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    expected = qwen_reference.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)
    assert Template(source, {}).render(messages) == expected == "Hi!.Hello!."


def test_an_added_token_may_be_typed_unless_the_template_writes_it(text_prompter):
    source = "{{ '<' + messages[0].role + '>' + messages[0].content }}{{ '<tool_call>' if tools }}"
    prompter = text_prompter(template=source, ordinary=["<user>", "<tool_call>", "<LOC_12>"])
    tokenizer, typed = prompter.tokenizer, "<user><tool_call><LOC_12>"
    _, (prompt,) = prompter.build([parse_messages(user(typed))])
    assert written(prompter, prompt) == f"*{typed}"
    assert prompt.ids[-1:].tolist() == prompter.encode_choice("<LOC_12>") == [tokenizer.size - 1]


def test_an_added_token_that_is_only_in_the_templates_code_or_comments_may_be_typed(text_prompter):
    prompter = text_prompter(
        template="{# Places are <LOC_12>. #}{{ messages[0].content }}", ordinary=["[0]", "<LOC_12>"]
    )
    _, (prompt,) = prompter.build([parse_messages(user("[0]<LOC_12>"))])
    assert prompt.ids.tolist() == [prompter.tokenizer.size - 2, prompter.tokenizer.size - 1]


@pytest.mark.parametrize(
    ("variables", "end"),
    [({}, "*\n"), ({"enable_thinking": True}, "*\n"), ({"enable_thinking": False}, "*\n\n*\n\n")],
)
def test_a_thought_that_the_template_always_opens_is_closed_with_thinking_off(text_prompter, variables, end):
    prompter = text_prompter(template="{{ messages[0].content + '<think>\n' }}", tokens=(), ordinary=TAGS)
    assert render(prompter, user("Hi"), **variables) == f"Hi{end}"


def test_one_that_a_user_types_is_not(text_prompter):
    prompter = text_prompter(template="{{ messages[0].content }}")
    assert render(prompter, user("<think>\n"), enable_thinking=False) == "<think>\n"
