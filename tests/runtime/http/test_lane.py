"""However many long requests there are, a small one finds a worker and room for its pixels."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from runtime.core import grammar
from runtime.frontend import choices, lifecycle, prompts, schema
from runtime.http import workers
from runtime.http.admission import Admission
from runtime.http.errors import ApiError
from runtime.http.lane import LaneFullError, LongLane
from runtime.http.settings import Settings
from runtime.http.ticket import Ticket
from runtime.media import pictures, video
from tests.support.clips import clip, moving
from tests.support.odd_pictures import data_url, saved, scene
from tests.support.replies import until
from tests.support.serving import CHAT, HELLO, connected, figures, sent, settled, slow_host

CLIP_PIXELS = 3 * 96 * 64  # What a clip reserves.


def about(kind, *urls):
    content = [{"type": kind, kind: {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "temperature": 0, "ignore_eos": True}


def small():
    return about("image_url", data_url(saved(scene(96, 64), "JPEG")))


def long_request(kind):
    if kind == "choices":
        question = {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in "abc"]}
        return "/v1/decisions", {"input": "A porch.", "questions": [question]}
    if kind == "documents":
        return "/v1/rerank", {"query": "A cat?", "documents": ["A cat.", "A dog."]}
    return CHAT, {
        "clip": lambda: about("video_url", data_url(clip(moving(4)))),
        "pictures": lambda: about("image_url", *[data_url(saved(scene(96, 64)))] * 4),
        "large picture": lambda: about("image_url", data_url(saved(scene(160, 128)))),
    }[kind]()


@pytest.fixture
def lanes(monkeypatch):
    """Four workers, and so little room that tiny media count as long. Gives the lane of each server started."""
    made = []
    monkeypatch.setattr(workers, "count_workers", lambda _: 4)
    monkeypatch.setattr(workers, "LongLane", lambda *given: made.append(LongLane(*given)) or made[-1])
    monkeypatch.setattr(pictures, "MAX_PIXELS_IN_FLIGHT", 4 * CLIP_PIXELS)
    monkeypatch.setattr(prompts, "SMALL_PIXELS", CLIP_PIXELS)
    monkeypatch.setattr(choices, "LONG_QUERIES", 0)
    monkeypatch.setattr(lifecycle, "LONG_TEXTS", 1)
    return made


@contextlib.contextmanager
def stalled(owner, name, monkeypatch):
    """Calls of this function wait, on their workers, until `free` is set."""
    gate, original = SimpleNamespace(calls=[], free=threading.Event(), shut=True), getattr(owner, name)

    def wait(*given):
        if gate.shut:
            gate.calls.append(name)
            gate.free.wait()
        return original(*given)

    monkeypatch.setattr(owner, name, wait)
    try:
        yield gate
    finally:
        gate.free.set()


@pytest.mark.parametrize("kind", ["clip", "pictures", "large picture", "choices", "documents"])
def test_a_small_request_passes_long_ones_which_still_get_their_answers(chat_server, lanes, monkeypatch, kind):
    def outcome(response):
        body = response.raise_for_status().json()
        if kind == "documents":
            return [each["index"] for each in body["results"]]
        return body["answers"][0]["choice"] if kind == "choices" else (body["choices"], body["usage"]["total_tokens"])

    route, request = long_request(kind)
    expected = outcome(chat_server.raw.post(route, json=request))
    with (
        connected(chat_server.frontend) as raw,
        ThreadPoolExecutor(6) as pool,
        stalled(chat_server.frontend.core, "submit", monkeypatch) as gate,
    ):
        long = [pool.submit(raw.post, route, json=request) for _ in range(6)]
        until(lambda: len(lanes[0]._turns) == 6 and len(gate.calls) == 3)
        gate.shut = False
        assert raw.post(CHAT, json=small()).status_code == 200
        assert not any(each.done() for each in long)
        gate.free.set()
        assert [outcome(each.result()) for each in long] == [expected] * 6
        until(lambda: not lanes[0]._turns)


def patterned(pattern):
    described = {"name": "reply", "schema": {"type": "string", "pattern": pattern}}
    return HELLO | {"max_tokens": 2, "response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize("stage", ["dry run", "core"])
def test_a_new_schema_passes_slow_ones_which_still_get_their_answers(chat_server, lanes, monkeypatch, stage):
    held, free, make = [], threading.Event(), grammar.Grammar

    def dry_run(source, seconds, *_):
        if b"slow" in source and seconds == schema.MAX_CPU_SECONDS and stage == "dry run":
            held.append(source)
            free.wait(60)
        return b"slow" not in source or seconds == schema.MAX_CPU_SECONDS

    def compile_in_core(params, vocabulary):
        if "slow" in params.schema and stage == "core":
            held.append(params.schema)
            free.wait(60)
        return make(params, vocabulary)

    monkeypatch.setattr(schema, "_dry_run", dry_run)
    monkeypatch.setattr(grammar, "Grammar", compile_in_core)
    with connected(chat_server.frontend) as raw, ThreadPoolExecutor(6) as pool, contextlib.ExitStack() as stack:
        stack.callback(free.set)
        slow = [pool.submit(raw.post, CHAT, json=patterned(f"slow {stage} {n}")) for n in range(6)]
        until(lambda: len(lanes[0]._turns) == 6 and held)
        assert raw.post(CHAT, json=patterned(f"quick {stage}")).status_code == 200
        assert len(held) == 1 and len(lanes[0]._turns) == 6 and not any(each.done() for each in slow)
        free.set()
        assert [each.result().status_code for each in slow] == [200] * 6
        until(lambda: not lanes[0]._turns)


def test_a_slow_schemas_own_compilation_does_not_count_as_waiting():
    ticket = Ticket(Admission(Settings(max_wait=2), 1), 0, 2, lambda: 0.0)
    ticket.on_slow_grammar(10)
    assert ticket.seconds_left == ticket.deadline == 12


def test_clips_leave_the_small_pictures_lane_free_and_one_that_is_abandoned_its_turn(chat_server, lanes, monkeypatch):
    large, slight = (about("video_url", data_url(clip(moving(4, *size)))) for size in ((192, 128), (96, 64)))
    with (
        connected(chat_server.frontend) as raw,
        stalled(video, "to_rgb", monkeypatch) as gate,
        contextlib.ExitStack() as staying,
    ):
        staying.enter_context(sent(raw.base_url, **large))
        until(lambda: gate.calls)  # It holds all the room but that lane's.
        for _ in range(2):
            staying.enter_context(sent(raw.base_url, **slight))
        until(lambda: len(lanes[0]._turns) == 3)
        with sent(raw.base_url, **slight):
            until(lambda: len(lanes[0]._turns) == 4)
            assert raw.post(CHAT, json=small()).status_code == 200
        until(lambda: len(lanes[0]._turns) == 3 and figures(raw)["queue_requests",] == 3)
        assert len(gate.calls) == 1


def test_a_request_that_waited_for_its_turn_fetches_its_media_once(chat_server, lanes, monkeypatch):
    with (
        slow_host() as host,
        connected(chat_server.frontend, allow_media_host=(host.name,)) as raw,
        ThreadPoolExecutor(4) as pool,
        stalled(chat_server.frontend.core, "submit", monkeypatch) as gate,
    ):
        host.free.set()
        request = about("image_url", *[f"http://{host.name}/snapshot.png"] * 5)
        long = [pool.submit(raw.post, CHAT, json=request) for _ in range(4)]
        until(lambda: len(lanes[0]._turns) == 4)
        gate.free.set()
        assert [each.result().status_code for each in long] == [200] * 4
        assert len(host.asked) == 20 and settled(raw)["queue_bytes",] == 0


def test_the_wait_of_long_requests_refuses_other_long_ones_and_no_small_one():
    now = [0.0]
    admission, lane = Admission(Settings(max_wait=30), 1, clock=lambda: now[0]), LongLane(1, patience=0)

    def long():
        ticket = Ticket(admission, 0, 30, lambda: now[0])
        ticket.enter_lane = lambda: lane.enter(ticket, contextlib.ExitStack())
        ticket.received()
        ticket.on_long()

    long()
    with pytest.raises(LaneFullError):
        long()
    now[0] = 29
    with pytest.raises(ApiError, match="would not start within"):
        long()
    assert Ticket(admission, 0, 30, lambda: now[0]).seconds_left == 30
