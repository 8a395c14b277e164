"""A server's limits follow its memory, and a request's cost follows its size."""

import contextlib
import json
import random
import re
import resource
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from runtime.errors import InputError
from runtime.frontend.choices import Question, Scores, decide
from runtime.frontend.messages import parse_messages
from runtime.http import body, workers
from runtime.http.capacity import Capacity, TokenBudget
from runtime.platform import memory
from tests.support.clips import clip, moving
from tests.support.odd_pictures import data_url, saved, scene
from tests.support.replies import until
from tests.support.serving import CHAT, HELLO, ROOT, connected, figures, settled, started, uploading

MIB = 2**20


def showing(picture):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(picture)}]}]}


@pytest.fixture(scope="module")
def board(frontend):
    with connected(frontend, spare=256 * MIB) as raw:
        yield raw


def test_a_board_answers_a_full_hd_frame(board):
    assert board.post(CHAT, json=showing(saved(scene(1920, 1080), "JPEG"))).status_code == 200


@pytest.mark.parametrize(
    ("make", "status", "cause"),
    [
        (lambda: showing(saved(Image.new("1", (4000, 3000)))), 400, "can spare 80.5 MB"),
        (lambda: HELLO | {"unknown": "a" * 9 * MIB}, 413, "8 MiB, which this server's spare memory sets"),
        (lambda: HELLO | {"unknown": [[]] * 200_000}, 400, "commas and brackets"),
    ],
    ids=["picture", "body", "values"],
)
def test_a_board_refuses_what_a_larger_machine_answers(board, raw, make, status, cause):
    refused = board.post(CHAT, json=(request := make()))
    assert refused.status_code == status and cause in refused.text
    assert raw.post(CHAT, json=request).status_code == 200


def test_a_boards_queue_takes_a_quarter_of_its_memory(board, monkeypatch):
    monkeypatch.setattr(body, "PLACE_SECONDS", 600)
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(uploading(board.base_url, 7 * MIB))
        until(lambda: figures(board)["queue_requests",] == 8)
        with uploading(board.base_url, 8 * MIB) as last:
            assert b"fill 64 MiB" in last.getresponse().read()


def questions(count, choices):
    options = [{"value": f"item {n}"} for n in range(choices)]
    return {
        "input": "A porch.",
        "questions": [{"type": "choice", "instructions": "Which?", "choices": options}] * count,
    }


DETAILED = {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}


@pytest.mark.parametrize(
    ("route", "sent"),
    [
        (CHAT, HELLO | DETAILED | {"n": 4, "max_tokens": 20}),
        ("/v1/completions", {"prompt": [[1]] * 4, "max_tokens": 20, "logprobs": 20, "ignore_eos": True}),
        ("/v1/decisions", questions(40, 10)),
        ("/v1/rerank", {"query": "7" * 500, "documents": ["A cat."] * 100}),
    ],
    ids=["replies", "prompts", "queries", "documents"],
)
def test_what_a_small_body_multiplies_is_bounded_and_given_back(chat_server, monkeypatch, route, sent):
    monkeypatch.setattr(Capacity, "tokens", 100_000)
    with connected(chat_server.frontend) as raw:
        refused = raw.post(route, json=sent)
        assert refused.status_code == 400 and "this server can spare for them" in refused.text
        settled(raw)
        assert raw.post(CHAT, json=HELLO | DETAILED | {"max_tokens": 52}).status_code == 200  # Over an ordinary one's.


def test_requests_share_the_room_for_tokens_and_an_ordinary_one_needs_none():
    budget = TokenBudget(100, ordinary=10)
    for request in "abc":
        budget.open(request)
    assert budget.add("a", 110) and budget.add("b", 10) and not budget.add("c", 11) and budget.add("b", 0)
    budget.close("a")
    assert budget.add("a", 500) and budget.add("c", 99)  # A request's thread may outlast it.
    with pytest.raises(InputError, match="can spare"):
        budget.add("c", 1)


@pytest.mark.parametrize("length", [2000, 20_000])
def test_a_query_that_is_too_long_is_tokenized_for_one_document_and_not_for_each(chat_server, length):
    tokenizer = chat_server.frontend.prompter.tokenizer
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        refused = chat_server.raw.post("/v1/rerank", json={"query": "7" * length, "documents": ["A cat."] * 200})
    assert refused.status_code == 400 and "shapes.context" in refused.text and encode.call_count == 2


CAP = 256 * MIB
# Once the model has loaded, the process may take only so much more.
CAPPED = f"""
import psutil, resource
from runtime import serve
load = serve.Frontend

def load_and_cap(package):
    frontend = load(package)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + {CAP},) * 2)
    return frontend

serve.Frontend = load_and_cap
serve.main()
"""


@pytest.mark.slow
def test_under_a_memory_cap_every_kind_of_load_at_once_is_answered_or_refused_within_it(chat_package, tmp_path):
    video = {"type": "video_url", "video_url": {"url": data_url(clip(moving(8, 1920, 1080)))}}
    loads = [
        (CHAT, showing(saved(scene(3840, 2160), "JPEG")), 200),
        (CHAT, showing(saved(Image.new("RGBA", (3600, 2700)))), 200),
        (CHAT, showing(saved(Image.new("RGB", (8000, 8000)), "WEBP")), 400),
        (CHAT, {"messages": [{"role": "user", "content": [video]}]}, 200),
        (CHAT, HELLO | {"unknown": "a" * 7 * MIB}, 200),
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 200_000}, 400),
        (CHAT, HELLO | DETAILED | {"n": 128, "max_tokens": 1000}, 400),
        ("/v1/decisions", questions(400, 150), 400),
        ("/v1/decisions", questions(400, 2) | {"input": "7" * 120_000}, 400),
        ("/v1/rerank", {"query": "7" * 120_000, "documents": ["A cat."] * 1000}, 400),
        (CHAT, HELLO, 200),
    ]

    def post(load):
        route, sent, status = load
        response = raw.post(route, content=json.dumps({"max_tokens": 2} | sent), timeout=300)
        assert response.status_code in (status, 429) and "this process can have" not in response.text, response.text
        return response.status_code

    def resident():
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) * 1024

    with started(["-c", CAPPED], chat_package, tmp_path) as (server, raw), ThreadPoolExecutor(44) as pool:
        idle, peaks = resident(), []
        answers = [pool.submit(post, load) for load in loads * 4]
        until(lambda: (peaks.append(resident()), all(each.done() for each in answers))[1], 600)
        assert 200 in [each.result() for each in answers] and max(peaks) - idle < CAP
        assert [post(load) for load in loads] == [status for _, _, status in loads]


def test_front_ends_divide_the_spare_memory(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 4096 * MIB)
    assert (Capacity.measure(4).spare, Capacity.measure().queue_mb) == (1024 * MIB, 512)


def test_a_limit_on_the_process_bounds_its_spare_memory():
    program = "from runtime.http.capacity import Capacity; print(Capacity.measure().spare)"
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_DATA}, (2**30, 2**30))"
    assert 256 * MIB <= int(subprocess.check_output([sys.executable, "-c", f"{limit}; {program}"], cwd=ROOT)) < 2**30


def test_memory_goes_back_once_after_a_burst_and_not_after_single_requests(frontend, monkeypatch):
    trims = []
    monkeypatch.setattr(workers, "TRIM_SECONDS", 0)
    # Other engines of this process trim too, on their own threads.
    monkeypatch.setattr(workers, "memory", SimpleNamespace(trim=lambda: trims.append(True)))
    with connected(frontend) as raw:
        assert all(raw.post(CHAT, json=HELLO).status_code == 200 for _ in range(workers.BURST)) and not trims
        with contextlib.ExitStack() as clients:
            for _ in range(workers.BURST):
                clients.enter_context(uploading(raw.base_url, 1000))
            until(lambda: figures(raw)["requests_in_progress",] == workers.BURST)
        until(lambda: trims)
        assert raw.post(CHAT, json=HELLO).status_code == 200
    assert len(trims) == 1


def cost(work):
    """The lines of Python that `work` runs, and the most bytes that it holds."""
    lines, before = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        work()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(before)
        tracemalloc.stop()


def words(draw, count):
    return " ".join(draw.choices(["a", "porch", "é", "门", "<|im_end|>", "12", "\n"], k=count)) + "."


def text_part(draw):
    return {"type": "text", "text": words(draw, 5)}


def picture_part(draw):
    return {"type": "image_url", "image_url": data_url(saved(scene(draw.randint(60, 70), 64)))}


def asking(content, questions=1, choices=2):
    return {"messages": [{"role": "user", "content": content}], "questions": questions, "choices": choices}


GROWTHS = {
    "text": lambda draw, n: asking(words(draw, 50 * n)),
    "messages": lambda draw, n: asking("") | {"messages": [{"role": "user", "content": words(draw, 5)}] * 4 * n},
    "parts": lambda draw, n: asking([text_part(draw) for _ in range(4 * n)]),
    "pictures": lambda draw, n: asking([picture_part(draw)] * n),
    "questions": lambda draw, n: asking(words(draw, 20), questions=2 * n),
    "choices": lambda draw, n: asking(words(draw, 20), choices=3 * n),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_ten_times_the_request_takes_about_ten_times_the_work_and_memory_at_most(chat_prompter, growth):
    prompter = chat_prompter(context=32768)

    def answer(sent):
        request = body.decode_object(sent)
        questions = [Question("Which?", [f"item {n}" for n in range(request["choices"])])] * request["questions"]
        decide(prompter, even_scores, parse_messages(request["messages"]), questions)

    def even_scores(job):
        return Scores([np.full(len(query.wanted), -5.0) for query in job.queries])

    @settings(max_examples=3)
    @given(st.integers(0, 2**32), st.integers(1, 2))
    def check(seed, size):
        usual, large = (
            bytearray(json.dumps(GROWTHS[growth](random.Random(seed), n)), "utf-8") for n in (size, 10 * size)
        )
        answer(usual)  # What is loaded or cached on first use is no part of a request's cost.
        for little, much in zip(cost(lambda: answer(usual)), cost(lambda: answer(large)), strict=True):
            assert much <= 15 * little

    check()
