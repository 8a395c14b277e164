"""The queue's bounds and its forecast, on a simulated server with a clock of its own."""

import contextlib
import heapq
import itertools
import random
from collections import deque
from concurrent.futures import CancelledError, Future
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.http.admission import Admission
from runtime.http.failures import Refusal
from runtime.http.settings import Settings

BODY, PIXELS = 300_000, 2_700_000
# `prefill` holds the device for each start, and then a request keeps its slot for `reply`.
LARGE_GPU = {"slots": 256, "prefill": 1 / 40, "reply": 3}
FULL_SLOTS = {"slots": 256, "prefill": 1 / 200, "reply": 6.4}
BOARD = {"slots": 1, "prefill": 0, "reply": 0.7}
CHAT = {"slots": 8, "prefill": 0.3, "reply": 8}
CPU = {"slots": 1, "prefill": 0, "reply": 20}


class Simulation:
    def __init__(self, slots, prefill, reply, **settings):
        self.now, self.events, self.order, self.draw = 0.0, [], itertools.count(), random.Random(0)
        self.admission = Admission(Settings(**settings), slots, lambda: self.now)
        self.free, self.prefill, self.reply, self.reading, self.waiting = slots, prefill, reply, False, deque()
        self.capacity = min(1 / prefill if prefill else 1e9, slots / (prefill + reply))

    def offer(self, arrivals):
        """Runs until all of them have ended, and says what became of them."""
        self.seen = seen = SimpleNamespace(waits=[], starts=[], refused=[], late=[], bytes=0, requests=0)
        for arrival in arrivals:
            self.after(arrival, self.arrive)
        while self.events:
            self.now, _, act = heapq.heappop(self.events)
            act()
            self.schedule()
            seen.bytes, seen.requests = (
                max(seen.bytes, self.admission.bytes),
                max(seen.requests, self.admission.requests),
            )
        assert (self.admission.requests, self.admission.bytes, self.admission.forecast.running) == (0, 0, 0)
        return seen

    def poisson(self, load, seconds):
        times = itertools.accumulate(iter(lambda: self.draw.expovariate(load * self.capacity), None))
        return list(itertools.takewhile(lambda time: time < seconds, times))

    def after(self, seconds, act):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), act))

    def arrive(self):
        try:
            ticket = self.admission.admit(BODY, self.seen.late.append)
        except Refusal as refusal:
            self.seen.refused.append(refusal)
            return
        ticket.received()
        self.after(ticket.seconds_left, ticket.expire)
        self.after(0.02, lambda: self.prepare(ticket))

    def prepare(self, ticket):
        try:
            ticket.prepared(Future(), PIXELS)
        except CancelledError:
            return
        self.waiting.append(ticket)

    def schedule(self):
        while self.waiting and self.free and not self.reading:
            if (ticket := self.waiting.popleft()).start():
                self.seen.waits.append(self.now - ticket.since)
                self.seen.starts.append(self.now)
                self.free, self.reading = self.free - 1, True
                self.after(self.prefill * self.draw.uniform(0.5, 1.5), lambda: setattr(self, "reading", False))
                self.after(self.prefill + self.reply * self.draw.uniform(0.9, 1.1), lambda t=ticket: self.finish(t))

    def finish(self, ticket):
        ticket.close()
        self.free += 1


@pytest.mark.parametrize("load", [2, 10])
@pytest.mark.parametrize(
    ("server", "max_wait", "seconds"),
    [
        (LARGE_GPU, 30, 60),
        (LARGE_GPU, 2, 60),
        (LARGE_GPU, 0.5, 60),
        (FULL_SLOTS, 2, 60),
        (BOARD, 30, 600),
        (BOARD, 2, 600),
        (CHAT, 30, 900),
        (CPU, 30, 6000),
    ],
    ids=["gpu", "gpu-2s", "gpu-half-s", "slots-2s", "board", "board-2s", "chat", "cpu"],
)
def test_under_overload_the_rate_holds_and_refusals_come_at_once(server, max_wait, seconds, load):
    simulation = Simulation(**server, max_wait=max_wait)
    arrivals = simulation.poisson(load, seconds)
    seen = simulation.offer(arrivals)
    assert sum(start < seconds for start in seen.starts) >= 0.9 * simulation.capacity * seconds
    assert len(seen.starts) + len(seen.refused) + len(seen.late) == len(arrivals)
    assert max(seen.waits) <= max_wait and seen.bytes <= 512 * 2**20 and seen.requests <= 256
    assert len(seen.late) <= 0.05 * len(arrivals)
    assert all(1 <= int(refusal.headers["retry-after"]) <= 60 for refusal in seen.refused)


@pytest.mark.parametrize(("server", "max_wait"), [(LARGE_GPU, 1), (FULL_SLOTS, 2), (BOARD, 30), (CHAT, 30)])
def test_a_load_that_fits_is_never_refused_even_after_overload(server, max_wait):
    simulation = Simulation(**server, max_wait=max_wait)
    assert simulation.offer(simulation.poisson(3, 1000 / simulation.capacity)).refused
    seen = simulation.offer(simulation.poisson(0.7, 1000 / simulation.capacity))
    assert (seen.refused, seen.late) == ([], [])


def test_a_slow_machine_that_has_answered_once_takes_what_it_can_of_a_burst():
    simulation = Simulation(**CPU)
    simulation.offer([0])
    seen = simulation.offer([0] * 10)
    assert (len(seen.starts), len(seen.refused), seen.late) == (2, 8, [])


def test_an_idle_server_fills_its_slots_however_slow_it_has_been():
    simulation = Simulation(slots=8, prefill=0.01, reply=500)
    assert simulation.offer(simulation.poisson(3, 5000)).refused
    assert len(simulation.offer([0] * 8).starts) == 8


def test_a_slow_upload_neither_counts_as_a_slow_server_nor_uses_up_its_own_wait():
    clock = SimpleNamespace(now=0)
    admission = Admission(Settings(max_wait=1), 1, lambda: clock.now)
    uploading = admission.admit(BODY, pytest.fail)
    clock.now = uploading.since = 100
    admission.admit(BODY, pytest.fail)
    uploading.received()
    assert uploading.start()


def test_a_request_above_the_bound_of_bytes_goes_alone():
    admission, refusals = Admission(Settings(max_queue_mb=1), 1), []
    alone = admission.admit(2 * 2**20, refusals.append)
    alone.prepared(Future(), 8 * 2**20)
    with pytest.raises(Refusal, match="--max-queue-mb"):
        admission.admit(1, refusals.append)
    assert (admission.bytes, refusals) == (10 * 2**20, [])


ACTS = st.sampled_from(["admit", "admit", "grow", "prepare", "start", "expire", "close", "wait"])


@given(st.lists(st.tuples(ACTS, st.integers(0, 9), st.integers(0, 2**19)), max_size=60))
def test_in_any_order_the_bounds_hold_no_place_leaks_and_none_both_starts_and_is_refused(acts):
    clock, requests = SimpleNamespace(now=1), []
    admission = Admission(Settings(max_wait=3, max_queue=4, max_queue_mb=1), 2, lambda: clock.now)
    for act, index, size in acts:
        before, request = admission.bytes, requests[index % len(requests)] if requests else None
        try:
            if act == "admit" or not request:
                ticket = admission.admit(size, (refusals := []).append)
                ticket.received()
                requests.append(SimpleNamespace(ticket=ticket, refusals=refusals))
            elif act == "grow":
                request.ticket.grow(size)
            elif act == "prepare":
                request.ticket.prepared(Future(), size)
            elif act == "wait":
                clock.now += 1
            else:
                getattr(request.ticket, act)()
        except (Refusal, CancelledError):
            pass
        assert admission.requests <= 4 and (admission.bytes <= max(2**20, before) or admission.requests == 1)
    for request in requests:
        ticket = request.ticket
        ticket.close()
        assert ticket.started_at is None or (not request.refusals and ticket.started_at - ticket.since <= 3)
    assert (admission.requests, admission.bytes, admission.undecoded, admission.forecast.running) == (0, 0, 0, 0)


def test_requests_that_wait_for_another_host_keep_nobody_from_an_idle_device():
    simulation = Simulation(**BOARD, max_wait=2)
    simulation.offer([0])
    admission = simulation.admission
    with contextlib.ExitStack() as fetches:
        tickets = []
        for _ in range(20):
            tickets.append(admission.admit(BODY, pytest.fail))
            tickets[-1].received()
            fetches.enter_context(tickets[-1].paused())
            simulation.now += 1
        tickets[0].close()
    assert [ticket.seconds_left for ticket in tickets] == pytest.approx([2] * 20)
    assert (admission.requests, admission.paused) == (19, 0)
    with pytest.raises(Refusal, match="would not start"):
        admission.admit(BODY, pytest.fail)


def test_a_cache_with_room_for_few_is_taken_as_that_many_slots():
    now, cramped = [0.0], [False]
    admission = Admission(Settings(max_wait=2), 256, lambda: now[0], lambda: cramped[0])
    ended, running, _ = tickets = [admission.admit(0, pytest.fail) for _ in range(3)]
    for ticket in tickets[:2]:
        ticket.received()
    ended.start()
    running.start()
    now[0] = 10
    ended.close()
    admission.admit(0, pytest.fail).close()
    cramped[0] = True
    with pytest.raises(Refusal, match="would not start"):
        admission.admit(0, pytest.fail)
