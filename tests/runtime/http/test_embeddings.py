"""Embeddings as OpenAI's, vLLM's and llama.cpp's clients ask for them."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import openai
import pytest

from tests.support.embedding import FRAME, SMALL, TEXTS, held, same, steps_since, vectors
from tests.support.odd_pictures import data_url
from tests.support.replies import until
from tests.support.serving import connected, figures


@contextlib.contextmanager
def served(model):
    with connected(model.frontend) as raw:
        yield SimpleNamespace(raw=raw, **vars(model))


@pytest.fixture(scope="module")
def vision(vision_embed):
    with served(vision_embed) as server:
        yield server


@pytest.fixture(scope="module")
def text(text_embed):
    with served(text_embed) as server:
        yield server


def picture(file):
    return {"type": "image_url", "image_url": {"url": data_url(file, "image/jpeg")}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # By default the client asks for base64, and decodes it.
def test_openais_client_gets_lists_and_dimensions(text, encoding):
    direct, before = openai.DefaultHttpxClient(trust_env=False), figures(text.raw)
    with openai.OpenAI(base_url=f"{text.raw.base_url}/v1", api_key="unused", http_client=direct) as client:
        reply = client.embeddings.create(model="any", input=TEXTS, dimensions=24, encoding_format=encoding)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    assert np.array([item.embedding for item in reply.data]) == same([text.reference(t, dimensions=24) for t in TEXTS])
    tokens = sum(text.reference.inputs(each)["input_ids"].shape[1] for each in TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens
    until(lambda: figures(text.raw)["tokens_total", "prompt"] - before.get(("tokens_total", "prompt"), 0) == tokens)


def test_pictures_come_in_vllms_messages(vision):
    words, blank = {"type": "text", "text": "Where?"}, {"type": "text", "text": ""}
    opened = [
        {"role": "system", "content": [{"type": "text", "text": "Find it."}]},
        user(picture(FRAME), blank),
        {"role": "assistant", "content": [blank]},
    ]
    body = {"messages": opened, "continue_final_message": True, "add_special_tokens": True, "encoding_format": "float"}
    assert vectors(vision.raw.post("/v1/embeddings", json=body)) == same([vision.reference("", [FRAME], "Find it.")])
    several = vision.raw.post("/embeddings", json={"messages": [[user(picture(SMALL), words)], [user(words)]]})
    assert vectors(several) == same([vision.reference("Where?", [SMALL]), vision.reference("Where?")])


def test_frigates_llama_cpp_provider_gets_the_models_own_embeddings(vision):
    props = vision.raw.get("/props", params={"model": "any"}).json()
    assert props["modalities"]["vision"] and props["default_generation_settings"]["n_ctx"] > 256
    thumbnail = {"prompt_string": f"{props['media_marker']}\n", "multimodal_data": [base64.b64encode(SMALL).decode()]}
    reply = vision.raw.post("/embeddings", json={"model": "any", "content": [{"prompt_string": "a cat"}, thumbnail]})
    found = [np.array(item["embedding"]).mean(0) for item in reply.json()]
    assert np.array(found) == same([vision.reference("a cat"), vision.reference("", [SMALL])])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": "a", "messages": [user()]}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": [[1, 2]]}, "input[0]"),
        ({"input": ["a"] * 60 + ["x " * 900]}, "input[60]"),
        ({"input": "a", "dimensions": 768}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 8}, "truncate_prompt_tokens"),
        ({"input": "a", "mm_processor_kwargs": {"colour": 1}}, "mm_processor_kwargs.colour"),
        ({"messages": []}, "messages"),
        ({"messages": [user(picture(SMALL))] * 2}, "messages"),
        ({"messages": [user(picture(SMALL[:300]))]}, "messages[0].content[0].image_url.url"),
        (
            {"messages": [user({"type": "video_url", "video_url": data_url(b"x", "video/mp4")})]},
            "messages[0].content[0].video_url",
        ),
        ({"messages": [user(picture(SMALL))], "continue_final_message": True}, "continue_final_message"),
        ({"messages": [{"role": "system", "content": "a"}, user(picture(SMALL))], "instruction": "b"}, "instruction"),
        ({"content": [{"prompt_string": "no marker", "multimodal_data": ["AAAA"]}]}, "content[0].multimodal_data"),
        ({"content": {"prompt_string": "<__media__>", "multimodal_data": ["AAAA"]}}, "content.multimodal_data[0]"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(vision, body, param):
    response = vision.raw.post("/embeddings" if "content" in body else "/v1/embeddings", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_more_requests_than_workers_share_steps(text):
    inbox, count = text.frontend.core.client._queues.inbox, 24
    with ThreadPoolExecutor(count) as clients:
        with held(text.frontend) as before:
            sent = [clients.submit(text.raw.post, "/v1/embeddings", json={"input": f"{n}"}) for n in range(count)]
            until(lambda: inbox.qsize() == count)
        found = np.concatenate([vectors(each.result()) for each in sent])
    assert steps_since(before, text.frontend) == 1 + count // 8
    assert found == same(text.engine.embed(map(str, range(count))))


def test_a_list_of_many_texts_is_a_long_request(text, monkeypatch):
    monkeypatch.setattr("runtime.frontend.lifecycle.LONG_TEXTS", 2)
    with mock.patch("runtime.http.lane.LongLane.enter") as enter:
        for count, entered in ((2, 0), (3, 1)):
            assert text.raw.post("/v1/embeddings", json={"input": ["a"] * count}).status_code == 200
            assert enter.call_count == entered


def test_vectors_that_would_outgrow_the_spare_memory_are_refused_before_any_is_computed(text_embed, monkeypatch):
    monkeypatch.setattr("runtime.http.workers.REPLY_TOKEN_BYTES", 0)
    monkeypatch.setattr("runtime.http.capacity.Capacity.tokens", 20_000)
    with connected(text_embed.frontend) as raw:
        body, steps = {"input": ["a"] * 8}, figures(raw)["steps_total",]
        refused = raw.post("/v1/embeddings", json=body)
        assert refused.status_code == 400 and "can spare" in refused.text and figures(raw)["steps_total",] == steps
        for smaller in ({"dimensions": 32}, {"encoding_format": "base64"}):
            assert raw.post("/v1/embeddings", json=body | smaller).status_code == 200
