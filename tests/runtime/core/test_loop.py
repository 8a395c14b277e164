"""The loop, its thread and the front end's tracker, around a workload that computes nothing."""

import threading
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from runtime.core.protocol import Job, Output, Request
from runtime.core.transport import ThreadClient
from runtime.core.workload import Step, Workload
from runtime.errors import InputError, PackageError, StillframeError
from runtime.frontend import lifecycle
from runtime.frontend.lifecycle import AbortedError, Lifecycle, Tracker
from tests.support.replies import until

WAIT = 30
REFUSED, BUGGY, LOST_LAUNCHING, LOST_WAITING = range(100, 104)


@dataclass
class FakeStep(Step):
    id: int

    def ready(self):
        return False


class FakeWorkload(Workload):
    """A request takes one step, and its id says how it goes. Nothing starts until `gate` is set."""

    def __init__(self):
        super().__init__(SimpleNamespace(failed=False, check_seconds=None, rank_bytes=()), None, None)
        self.gate, self.waiting, self.events, self.threads = threading.Event(), deque(), [], set()

    def load(self, send):
        self.send = send
        return self

    def add(self, request):
        if request.id in (REFUSED, BUGGY):
            raise InputError("too long", "messages") if request.id == REFUSED else KeyError("a detail")
        self.waiting.append(request.id)

    def abort(self, request_id):
        self.waiting = deque(other for other in self.waiting if other != request_id)

    def launch(self):
        assert self.gate.wait(WAIT)
        if not self.waiting:
            return None
        self.note("launch", request_id := self.waiting.popleft(), LOST_LAUNCHING)
        return FakeStep([], request_id)

    def outputs(self, step):
        self.note("collect", step.id, LOST_WAITING)
        return [Output(step.id, finished=True)]

    def close(self):
        self.note("close", "device", None)

    def note(self, action, subject, fatal):
        if subject == fatal:
            raise RuntimeError("an illegal memory access")
        self.events.append(f"{action} {subject}")
        self.threads.add(threading.current_thread())


def submit(core, request_id, lifecycle=None):
    return core.submit(Request(request_id, Job((), ())), lifecycle or Lifecycle(), lambda output: output.id)


@pytest.fixture
def workload():
    return FakeWorkload()


@pytest.fixture
def core(workload):
    core = Tracker(ThreadClient(workload.load), SimpleNamespace(devices={"cuda"}))
    yield core
    workload.gate.set()
    core.close()


def test_it_launches_one_step_ahead_and_finishes_them_all_before_closing(core, workload):
    futures = [submit(core, n) for n in (1, 2, 3)]
    workload.gate.set()
    core.close()
    assert [future.result(0) for future in futures] == [1, 2, 3]
    assert workload.events == [
        "launch 1",
        "launch 2",
        "collect 1",
        "launch 3",
        "collect 2",
        "collect 3",
        "close device",
    ]
    assert len(workload.threads) == 1 and threading.current_thread() not in workload.threads


def test_a_lone_request_does_not_wait_for_another(core, workload):
    workload.gate.set()
    assert submit(core, 1).result(WAIT) == 1


def test_a_closed_core_refuses_requests(core, workload):
    workload.gate.set()
    core.close()
    assert not core.healthy
    with pytest.raises(StillframeError, match="closed"):
        submit(core, 1)


def test_a_request_that_is_refused_or_meets_a_bug_leaves_its_neighbours_alone(core, workload):
    before, refused, buggy, after = (submit(core, n) for n in (1, REFUSED, BUGGY, 2))
    workload.gate.set()
    assert (before.result(WAIT), after.result(WAIT)) == (1, 2)
    assert isinstance(refused.exception(WAIT), InputError) and refused.exception().param == "messages"
    assert "failed on this request with KeyError" in str(buggy.exception(WAIT))
    assert core.healthy


def test_an_aborted_request_never_runs_whether_or_not_it_was_sent(core, workload):
    first, unsent, sent = submit(core, 1), Lifecycle(), Lifecycle()
    until(lambda: core.stats.busy)
    unsent.abort()
    with pytest.raises(AbortedError):
        submit(core, 2, unsent)
    future = submit(core, 3, sent)
    sent.abort()
    workload.gate.set()
    core.close()
    assert (first.result(0), future.cancelled(), workload.events) == (
        1,
        True,
        ["launch 1", "collect 1", "close device"],
    )


@pytest.mark.parametrize("fault", [LOST_WAITING, LOST_LAUNCHING], ids=["waiting", "launching"])
def test_a_failed_device_fails_every_waiting_request_and_each_later_one(core, workload, fault):
    futures = [submit(core, n) for n in (fault, 1, 2, 3)]
    workload.gate.set()
    for future in futures:
        with pytest.raises(StillframeError, match="device failed: an illegal memory access"):
            future.result(WAIT)
    assert not core.healthy
    with pytest.raises(StillframeError, match="new process"):
        submit(core, 4)


def test_a_gpu_that_is_busy_and_silent_is_taken_for_hung_and_an_idle_one_is_not(workload, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_STEP_SECONDS", 0)
    core = Tracker(ThreadClient(workload.load), SimpleNamespace(devices={"cuda"}))
    assert core.healthy
    submit(core, 1)
    assert "has not answered" in until(lambda: core.failure)
    workload.gate.set()
    core.close()


def test_a_failure_to_load_reaches_the_caller():
    def load(_):
        raise PackageError("damaged")

    with pytest.raises(PackageError, match="damaged"):
        ThreadClient(load)
