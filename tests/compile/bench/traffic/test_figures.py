"""Servers whose behaviour is known exactly, played out on paper."""

from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from rich.console import Console

from compile.bench.generation.requests import Prompts
from compile.bench.results import Memory
from compile.bench.streams import Stream
from compile.bench.traffic.client import Exchange, Sent
from compile.bench.traffic.figures import judge, summarise
from compile.bench.traffic.inside import parse_metrics
from compile.bench.traffic.results import Report
from compile.bench.traffic.tables import show
from compile.bench.traffic.trial import Offer, draw_arrivals

START, DURATION, TOKENS, GAP = 1000.0, 60, 101, 0.05
PROMPTS = Prompts(None, 0, 47, 20, 4, [])


def play(rate, capacity=40, max_wait=np.inf, late=0.0):
    """One prompt is read at a time, and then its tokens come at a fixed pace."""
    exchanges, free = [], 0.0
    for due in START + draw_arrivals(rate, DURATION):
        sent = due + late
        if free - sent > max_wait:
            exchanges.append(Exchange(due, Stream(sent), sent + 0.002, 429))
            continue
        free = max(free, sent) + 1 / capacity
        times = (free + GAP * np.arange(TOKENS)).tolist()
        exchanges.append(Exchange(due, Stream(sent, times, 47), times[-1], 200))
    return exchanges


def sum_up(rate, exchanges, readings=(), memory=()):
    trial = SimpleNamespace(new_tokens=TOKENS)
    return summarise(trial, Offer(rate, DURATION, PROMPTS), START, [Sent(exchanges, 0.1)], readings, memory)


def shown(*runs):
    known = {"model": "m (random weights)", "backends": [], "duration_seconds": DURATION, "notes": []}
    report = Report(**dict.fromkeys(Report.__struct_fields__) | known | {"runs": runs, "verdicts": judge(runs)})
    console = Console(width=80, soft_wrap=True)
    with console.capture() as capture:
        show(report, console)
    return capture.get()


def readings(**cores):
    registry = CollectorRegistry()
    stages = Counter("stillframe_stage_seconds", "", ["stage"], registry=registry)
    steps, rows = (Counter(f"stillframe_{name}", "", registry=registry) for name in ("steps", "step_sequences"))
    pages = Gauge("stillframe_cache_pages", "", ["state"], registry=registry)
    queue = Gauge("stillframe_queue_requests", "", registry=registry)
    waits = Histogram("stillframe_wait_seconds", "", registry=registry, buckets=(0.1, 1, 5, 10))
    Gauge("stillframe_workers", "", registry=registry).set(8)
    waits.observe(7)  # In an earlier run.
    for second in range(DURATION + 5):
        queue.set(33 if second == 2 else 1)
        pages.labels("total").set(200)
        pages.labels("used").set(50)
        yield parse_metrics(START + second, generate_latest(registry).decode())
        waits.observe(0.5)
        steps.inc(20)
        rows.inc(2000)
        for stage, share in cores.items():
            stages.labels(stage).inc(share)


def test_arrivals_are_seeded_and_poisson_at_exactly_their_rate():
    arrivals = draw_arrivals(100, 100)
    gaps = np.diff(arrivals)
    assert len(arrivals) == 10_000 and np.array_equal(arrivals, draw_arrivals(100, 100))
    assert (gaps.mean(), gaps.std(), np.median(gaps)) == pytest.approx((0.01, 0.01, 0.01 * np.log(2)), rel=0.05)


def test_the_times_follow_vllms_definitions():
    streams = [Stream(START, [START + 0.2, *(START + 1.2 + 0.01 * np.arange(TOKENS - 1))], 47)]
    run = sum_up(1, [Exchange(START, stream, stream.times[-1], 200) for stream in streams])
    assert (run.first_token.median, run.whole_reply.median) == pytest.approx((200, 2190))
    assert (run.per_token.median, run.inter_token.median, run.inter_token.most) == pytest.approx((19.9, 10, 1000))
    assert (run.requests_per_second, run.tokens_per_second) == pytest.approx((1 / 2.19, TOKENS / 2.19))


def test_neither_filling_nor_draining_biases_the_steady_rate():
    run = sum_up(80, play(80, max_wait=5))
    assert run.steady_requests_per_second == pytest.approx(40, rel=0.002) and run.requests_per_second < 38
    assert run.refused == run.offered - run.accepted > 0 and run.refusal.median == pytest.approx(2)


def test_a_rate_is_held_only_with_no_refusal_and_no_growing_queue():
    runs = [sum_up(rate, play(rate)) for rate in (44, 20, 35)]
    assert [run.held for run in runs] == [False, True, True] and not runs[0].refused
    assert (judge(runs)[0].highest_held, judge(runs)[0].lowest_not_held) == (35, 44)
    assert not sum_up(35, play(35, max_wait=0.1)).held


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"cached_tokens": 32}, "32 of them cached"), ({"prompt_tokens": 46}, "had 46"), ({"times": []}, "had 0 tokens")],
)
def test_a_reply_that_took_other_work_has_failed(change, cause):
    exchanges = play(5)
    vars(exchanges[7].stream).update(change)
    run = sum_up(5, exchanges)
    assert (run.failed, run.accepted, run.held) == (1, 299, False) and cause in shown(run)


def test_a_run_with_no_answer_is_still_shown():
    run = sum_up(1, [Exchange(START, Stream(START), START + 1, 429)])
    assert "m (random weights), text: no rate was held. Offered 1, it served 0.0." in shown(run)


def test_an_overload_is_set_against_the_peak_with_its_waits_and_memory():
    memory = [Memory(host, host, gpu, False) for host, gpu in ((500, 9000), (800, 9000), (803, 9002))]
    swamped = sum_up(80, play(80, capacity=30, max_wait=1), list(readings()), memory)
    assert (
        f"At 80, it kept 75% of its peak of 40.0 a second, and {swamped.refused} of 4800 got 429. The accepted started "
        "within 1 s. In the second half, memory moved by +3 MiB on the host and +2 on the GPU."
    ) in shown(sum_up(50, play(50, max_wait=5)), swamped)


def test_a_late_client_is_named():
    assert "The client was a limit: its p99 was 200 ms late" in shown(sum_up(5, play(5, late=0.2)))
    assert "Note" not in shown(sum_up(5, play(5)))


@pytest.mark.parametrize(
    ("cores", "verdict"),
    [
        ({"device_vision": 0.65, "engine": 1}, "device, 95% busy, most of all in device_vision."),
        ({"prepare": 7.6, "device_vision": 0.7}, "prepare, 95% busy."),
        ({"http": 0.55}, "engine + http, 85% busy."),
        ({"http": 0.35}, "engine + http, 65% busy."),
    ],
)
def test_the_limit_is_the_first_stage_that_is_full_or_else_what_keeps_a_queue_from_the_device(cores, verdict):
    cores = {"prepare": 2, "queue": 200, "device_vision": 0.4, "device_decode": 0.3, "engine": 0.3, "http": 0.1} | cores
    run = sum_up(80, play(80, max_wait=5), list(readings(**cores)))
    inside = run.inside
    assert f"it served 40.0. The limit is {verdict}" in shown(run)
    assert (inside.stages["queue"].ms, inside.stages["device_decode"].ms) == pytest.approx((5000, 7.5), rel=0.01)
    assert (inside.peak_queue, inside.mean_cache, inside.wait_bound_ms) == (33, 0.25, 1000)
    assert inside.mean_batch == pytest.approx(100)


def test_with_no_queue_and_no_full_stage_the_limit_is_the_fullest():
    cores = {"prepare": 2, "queue": 1, "device_vision": 0.7, "engine": 0.3, "http": 0.1}
    assert sum_up(80, play(80, max_wait=5), list(readings(**cores))).inside.busiest == "device"
