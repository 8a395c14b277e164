"""Tool calls and `n`, as the `openai` package sends and reads them."""

import logging
import shlex
from unittest import mock

import openai
import pydantic
import pytest
import yaml

from compile.config.overrides import CONF, read_settings
from compile.planner import make_plan
from runtime.http.chat import _DEFAULT_CONTEXT, _chat_command
from tests.support import tiny
from tests.support.tools import TOOLS, calling, checked, choice

ASK = [{"role": "user", "content": "Lights!"}]


def create(server, messages=ASK, stream=False, **options):
    body = {"temperature": 1, "seed": 3, **options}
    return server.client.chat.completions.create(model="any", messages=messages, stream=stream, extra_body=body)


def test_a_call_is_made_and_its_result_is_read(chat_server, chat_engine):
    options = {"tools": TOOLS, "temperature": 1, "seed": 3, **calling(chat_server.frontend, "@")}
    (first,) = create(chat_server, **options).choices
    (call,) = first.message.tool_calls
    assert (first.message.content, first.finish_reason, call.type) == ("@", "tool_calls", "function")
    reply = chat_engine.chat(ASK, **options)
    assert checked(call.function) == checked(*reply.tool_calls)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Lit."}
    second = create(chat_server, [*ASK, first.message, result], tools=TOOLS, tool_choice="none", max_tokens=5)
    expected = chat_engine.chat([*ASK, reply.message, result], **options | {"logit_bias": None, "max_tokens": 1})
    assert second.usage.prompt_tokens == expected.usage.prompt_tokens
    assert second.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens - 16


def test_a_stream_gives_each_call_whole_and_none_that_is_cut_short(chat_server):
    opener = chat_server.frontend.prompter.tokenizer.controls["<tool_call>"]
    options = {"tools": TOOLS, "logit_bias": {opener: 100}, "logprobs": True}
    tokens = [each.token for each in create(chat_server, max_tokens=220, **options).choices[0].logprobs.content]
    options["max_tokens"] = [n for n, token in enumerate(tokens) if token == "</tool_call>"][2]
    (whole,) = create(chat_server, **options).choices
    chunks = [chunk.choices[0] for chunk in create(chat_server, stream=True, **options)]
    calls = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [call.index for call in calls] == [0, 1] and calls[0].id != calls[1].id
    assert [checked(call.function) for call in calls] == [checked(call.function) for call in whole.message.tool_calls]
    assert whole.finish_reason == chunks[-1].finish_reason == "length"
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == ""


def test_the_packages_own_helpers_parse_a_strict_tool(text_server):
    class Lock(pydantic.BaseModel):
        shut: bool

    request = {"model": "any", "messages": ASK, "tools": [openai.pydantic_function_tool(Lock)], "temperature": 0}
    request |= {"tool_choice": choice("Lock"), "reasoning_effort": "none"}
    whole = text_server.client.chat.completions.parse(**request)
    with text_server.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    first, second = (each.choices[0].message.tool_calls[0].function.parsed_arguments for each in (whole, streamed))
    assert isinstance(first, Lock) and first == second


def test_python_streams_a_call_too(chat_engine):
    *deltas, last = chat_engine.stream(ASK, tools=TOOLS, tool_choice=choice("lock"))
    assert checked(*deltas[-1].tool_calls)[0] == "lock" and last.finish_reason == "tool_calls"
    assert not any(delta.text or delta.tool_calls for delta in deltas[:-1])


def test_under_none_the_model_sees_the_tools_and_cannot_call(chat_server):
    options = {"tools": TOOLS, "logprobs": True, **calling(chat_server.frontend), "max_tokens": 3}
    free, held = (create(chat_server, tool_choice=each, **options) for each in ("auto", "none"))
    assert free.usage.prompt_tokens == held.usage.prompt_tokens > create(chat_server, max_tokens=1).usage.prompt_tokens
    assert free.choices[0].logprobs.content[0].token == "<tool_call>"
    assert "<tool_call>" not in [each.token for each in held.choices[0].logprobs.content]


def test_a_short_question_that_its_tools_make_too_long_is_told_so(chat_server):
    with pytest.raises(openai.BadRequestError, match=r"shapes\.context=.*40 tools are part"):
        create(chat_server, tools=[choice(f"light_{n}") for n in range(40)])


def warnings(server, caplog):
    server.frontend.warn_once.cache_clear()
    caplog.clear()
    return lambda: [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_a_template_with_no_tools_ignores_them_says_so_once_and_refuses_to_require_one(chat_server, caplog):
    logged, plain = warnings(chat_server, caplog), create(chat_server, max_tokens=4)
    with mock.patch.object(chat_server.frontend.prompter, "calls_tools", False):
        for each in ("auto", "none", None):
            reply = create(chat_server, max_tokens=4, tools=TOOLS, tool_choice=each)
            assert (reply.choices, reply.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)
        for each in ("required", choice("lock")):
            with pytest.raises(openai.BadRequestError, match="has no tool calls") as refusal:
                create(chat_server, tools=TOOLS, tool_choice=each)
            assert refusal.value.param == "tool_choice"
    (line,) = logged()
    assert "tools of requests are ignored" in line


def test_a_score_package_begins_a_call_at_most(score_server):
    tools, opener = [choice("lock")], score_server.frontend.prompter.tokenizer.controls["<tool_call>"]
    (cut,) = create(score_server, tools=tools, logit_bias={opener: 100}).choices
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == ("", None, "length")
    with pytest.raises(openai.BadRequestError, match="workload=chat"):
        create(score_server, tools=tools, tool_choice="required")


def test_a_score_package_that_is_asked_for_a_description_logs_once_how_to_build_one_that_chats(score_server, caplog):
    logged = warnings(score_server, caplog)
    create(score_server, max_tokens=1)
    create(score_server, logprobs=True)
    assert not logged()
    assert [create(score_server).usage.completion_tokens for _ in range(2)] == [1, 1]
    (line,) = logged()
    settings = read_settings(shlex.split(line.partition("python -m compile ")[2]))
    assert settings.workload == "chat" and "tiny-qwen" in settings.model.source


def test_that_command_is_planned_whatever_the_score_package_was_given(qwen_checkpoint, tmp_path):
    own = [f"shapes.{key}=64" for key in yaml.safe_load((CONF / "workload/score.yaml").read_text())["shapes"]]
    keys = [f"model.source={qwen_checkpoint}", *tiny.DEFAULTS, *own, "+language.backend=tensorrt"]
    command = _chat_command(read_settings([*keys, "shapes.images=2560x1600"]).command, picture_tokens=4000)
    assert make_plan(read_settings(shlex.split(command)[3:]), qwen_checkpoint, tmp_path).buckets.context == 5120
    assert read_settings(["workload=chat"]).shapes.context == _DEFAULT_CONTEXT


@pytest.mark.parametrize("server", ["chat_server", "score_server"])
def test_n_gives_as_many_choices_and_counts_the_prompt_once(request, server):
    server, options = request.getfixturevalue(server), {"max_tokens": 5, "ignore_eos": True}
    alone = [create(server, seed=3 + index, **options) for index in range(3)]
    whole = create(server, n=3, **options)
    *chunks, last = create(server, stream=True, n=3, stream_options={"include_usage": True}, **options)
    for index, each in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert each.index == index and each.message == alone[index].choices[0].message
        assert "".join(chunk.delta.content or "" for chunk in own) == each.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
    expected = alone[0].usage.prompt_tokens, 3 * alone[0].usage.completion_tokens
    assert [(each.usage.prompt_tokens, each.usage.completion_tokens) for each in (whole, last)] == [expected] * 2


def test_the_choices_of_several_prompts_go_prompt_by_prompt(chat_server):
    def texts(prompt, seed=3, n=1):
        request = {"prompt": prompt, "n": n, "seed": seed, "temperature": 1}
        choices = chat_server.raw.post("/v1/completions", json=request).json()["choices"]
        assert [each["index"] for each in choices] == list(range(len(choices)))
        return [each["text"] for each in choices]

    assert texts(["a", "b"], n=2) == [*texts("a"), *texts("a", 4), *texts("b"), *texts("b", 4)]
