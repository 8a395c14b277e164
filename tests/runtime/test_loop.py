import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import pytest

from runtime.errors import InputError, PackageError, StillframeError
from runtime.loop import Loop, settle

WAIT = 30


@dataclass
class Request:
    job: object
    future: Future = field(default_factory=Future)


class FakeWorkload:
    """A job takes one step, and is its own result or the error that it raises. Nothing starts until `gate` is set."""

    def __init__(self):
        self.gate, self.waiting, self.events, self.threads = threading.Event(), deque(), [], set()

    def add(self, request):
        assert self.gate.wait(WAIT)
        if isinstance(request.job, InputError):
            raise request.job
        self.waiting.append(request)

    def launch(self):
        if not self.waiting:
            return None
        request = self.waiting.popleft()
        if isinstance(request.job, Exception):
            raise request.job
        self.note("launch", request.job)
        return FakeStep(self, request)

    def close(self):
        self.note("close")

    def note(self, *event):
        self.events.append(event)
        self.threads.add(threading.current_thread())


class FakeStep:
    def __init__(self, workload, request):
        self.workload, self.request = workload, request

    def ready(self):
        return False

    def land(self):
        if self.request.job == "lost":
            raise RuntimeError("an illegal memory access")
        self.workload.note("land", self.request.job)
        settle(self.request.future, self.request.job)


def submit(loop, job):
    loop.submit(request := Request(job))
    return request.future


@pytest.fixture
def workload():
    return FakeWorkload()


@pytest.fixture
def loop(workload):
    loop = Loop(lambda: workload)
    yield loop
    workload.gate.set()
    loop.close()


def test_it_launches_one_job_ahead_and_finishes_them_all_before_closing(loop, workload):
    futures = [submit(loop, job) for job in "abc"]
    workload.gate.set()
    loop.close()
    assert [future.result(0) for future in futures] == ["a", "b", "c"]
    order = ["launch a", "launch b", "land a", "launch c", "land b", "land c", "close"]
    assert [" ".join(event) for event in workload.events] == order
    assert len(workload.threads) == 1 and threading.current_thread() not in workload.threads


def test_a_lone_job_does_not_wait_for_another(loop, workload):
    workload.gate.set()
    assert submit(loop, "a").result(WAIT) == "a"


def test_a_closed_loop_refuses_jobs(loop):
    loop.close()
    assert not loop.running
    with pytest.raises(StillframeError, match="closed"):
        submit(loop, "a")


def test_a_refused_job_leaves_its_neighbours_alone(loop, workload):
    before, refused, after = (submit(loop, job) for job in ("a", InputError("too long"), "b"))
    workload.gate.set()
    assert (before.result(WAIT), after.result(WAIT)) == ("a", "b")
    assert isinstance(refused.exception(WAIT), InputError)
    assert loop.running


@pytest.mark.parametrize("fault", ["lost", RuntimeError("an illegal memory access")], ids=["waiting", "launching"])
def test_a_failed_device_fails_every_waiting_job_and_each_later_one(loop, workload, fault):
    futures = [submit(loop, job) for job in (fault, "a", "b", "c")]
    workload.gate.set()
    for future in futures:
        with pytest.raises(StillframeError, match="device failed: an illegal memory access"):
            future.result(WAIT)
    assert not loop.running
    with pytest.raises(StillframeError, match="new process"):
        submit(loop, "d")


def test_a_failure_to_load_reaches_the_caller():
    def load():
        raise PackageError("damaged")

    with pytest.raises(PackageError, match="damaged"):
        Loop(load)
