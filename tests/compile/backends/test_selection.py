import contextlib
import errno
import os
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from compile import steps
from compile.backends.selection import Selection
from compile.config.overrides import read_settings
from compile.config.plan import Plan, Stage
from compile.progress import Progress
from compile.steps import Children
from runtime.errors import PackageError, StillframeError
from runtime.package.manifest import Placement

ORDER = ("tensorrt", "inductor", "eager")
BLOCKS = {"vision": ("vision_block", "vision_embed"), "language": ("text_layer", "text_finish")}


class Crash(BaseException):
    """The death of a worker."""


class Pool(Executor):
    """As in a real pool, everything that follows a crash fails too."""

    broken = False

    def submit(self, function, /, *arguments):
        if self.broken:
            raise BrokenProcessPool
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Crash:
            self.broken = True
            future.set_exception(BrokenProcessPool())
        except Exception as error:
            future.set_exception(error)
        return future


@dataclass
class Compilers:
    """Stands in for the steps. Its tables go by backend and block."""

    milliseconds: dict = field(default_factory=lambda: {"tensorrt": 1, "inductor": 2, "eager": 3})
    failures: dict = field(default_factory=dict)
    scratch: dict = field(default_factory=dict)
    lowered: list = field(default_factory=list)

    def lower(self, plan, backend, block):
        self.lowered.append((backend, block))
        if (backend, block) in self.failures:
            raise self.failures[backend, block]
        return f"kernels/{block}.{backend}", ""

    def unfused_bytes(self, plan, backend, block, file):
        return self.scratch.get((backend, block), 0)

    def time_kernel(self, plan, backend, block, file):
        return self.milliseconds.get((backend, block), self.milliseconds[backend]) / 1e3

    def bindings(self, plan, backend, stage):
        return {"library": backend}


@pytest.fixture
def compilers(monkeypatch):
    fake = Compilers()
    for name in ("lower", "unfused_bytes", "time_kernel", "bindings"):
        monkeypatch.setattr(steps, name, getattr(fake, name))
    monkeypatch.setattr(Children, "pool", lambda *_: contextlib.nullcontext(Pool()))
    return fake


def select(*arguments, dtype="float16"):
    settings = read_settings(arguments)
    stages = {
        stage: Stage(BLOCKS[stage], BLOCKS[stage][0], ORDER if wanted == "auto" else (wanted,), {})
        for stage, wanted in settings.backends.items()
    }
    known = {
        "settings": settings,
        "stages": stages,
        "placements": dict.fromkeys(stages, Placement("cuda", 0, dtype)),
        "jobs": 2,
    }
    return Selection(Plan(**dict.fromkeys(Plan.__struct_fields__) | known), Children(Path("build.log")), Progress())


def chosen(selection):
    """The vision stage's backend and the language stage's."""
    for stage, choice in selection.choices().items():
        assert choice.files == {block: f"kernels/{block}.{choice.backend}" for block in BLOCKS[stage]}
        assert choice.backend == selection.backend(stage) == choice.binding["library"]
    return tuple(map(selection.backend, BLOCKS))


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ((109, 100, 200), "tensorrt"),
        ((111, 100, 200), "inductor"),
        ((200, 109, 100), "inductor"),
        ((200, 111, 100), "eager"),
        ((111, 102, 100), "inductor"),
    ],
)
def test_a_backend_yields_only_to_one_over_a_tenth_faster(compilers, times, winner):
    compilers.milliseconds = dict(zip(ORDER, times, strict=True))
    selection = select()
    assert chosen(selection) == (winner, winner)
    (reason,) = selection.reasons("vision")
    assert "tensorrt {} ms, inductor {} ms, eager {} ms".format(*times) in reason and "10%" in reason


def test_each_stage_is_timed_apart_and_only_its_winner_compiles_the_rest(compilers):
    compilers.milliseconds["inductor", "text_layer"] = 0.5
    assert chosen(select()) == ("tensorrt", "inductor")
    timed = [(backend, blocks[0]) for backend in ORDER for blocks in BLOCKS.values()]
    assert sorted(compilers.lowered) == sorted([*timed, ("tensorrt", "vision_embed"), ("inductor", "text_finish")])


@pytest.mark.parametrize(
    ("inductor", "said"),
    [
        (0.95, "it serves without torch, which saves about 0.7 GB of host memory"),
        (0.8, "takes about 0.7 GB of host memory; backend=tensorrt needs none, but the package would be 25% slower"),
    ],
)
def test_the_report_says_what_the_choice_costs_in_memory(compilers, inductor, said):
    compilers.milliseconds["inductor"] = inductor
    assert all(choice.reasons[-1].endswith(said) for choice in select().choices().values())


def test_a_backend_that_was_asked_for_is_not_timed(compilers):
    compilers.milliseconds.clear()
    assert chosen(select("backend=eager", "vision.backend=inductor")) == ("inductor", "eager")


@pytest.mark.parametrize("block", BLOCKS["language"])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (RuntimeError("\nno converter for aten.gelu\nat length"), "RuntimeError: no converter for aten.gelu (see"),
        (OSError("libnvinfer.so.10: cannot open shared object file"), "libnvinfer.so.10"),
        (PackageError("TensorRT cannot load it."), "TensorRT cannot load it."),
        (SystemExit("a library gave up"), "a library gave up"),
        (Crash(), "crashed or was killed"),
    ],
)
def test_a_failure_costs_only_its_own_stage_the_backend(compilers, capsys, block, failure, cause):
    compilers.failures["tensorrt", block] = failure
    selection = select()
    assert chosen(selection) == ("tensorrt", "inductor")
    reason = selection.reasons("language")[-1]
    assert reason.startswith(f"not tensorrt: {block} failed") and cause in reason
    assert "The language stage drops tensorrt" in capsys.readouterr().out


def test_a_crash_that_does_not_recur_alone_costs_nothing(compilers, monkeypatch):
    crashes = [Crash()]

    def lower(*arguments):
        if crashes:
            raise crashes.pop()
        return compilers.lower(*arguments)

    monkeypatch.setattr(steps, "lower", lower)
    assert chosen(select("backend=tensorrt")) == ("tensorrt", "tensorrt")


def test_a_full_disk_is_not_a_backends_fault(compilers):
    compilers.failures["tensorrt", "vision_block"] = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with pytest.raises(StillframeError, match=r"A disk is full.*Free some"):
        select().choices()


def test_running_out_of_memory_is_tried_once_more_alone_and_on_no_other_backend(compilers):
    compilers.failures["tensorrt", "vision_block"] = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
    with pytest.raises(StillframeError, match="Memory ran out"):
        select().choices()
    assert (
        compilers.lowered.count(("tensorrt", "vision_block")) == 2
        and ("eager", "vision_embed") not in compilers.lowered
    )


def test_unfused_attention_moves_auto_on_and_warns_anyone_else(compilers, capsys):
    compilers.scratch["tensorrt", "vision_block"] = 400_000_000
    selection = select()
    assert chosen(selection) == ("inductor", "tensorrt")
    assert "attention is not fused, and takes 0.40 GB" in selection.reasons("vision")[-1]
    assert chosen(select("vision.backend=tensorrt")) == ("tensorrt", "tensorrt")
    assert "vision.backend=auto would avoid it" in capsys.readouterr().out


def test_a_rejected_backend_gives_way_to_the_fastest_left(compilers):
    compilers.milliseconds["eager"] = 1.5
    selection = select()
    assert chosen(selection) == ("tensorrt", "tensorrt")
    selection.reject("vision", "tensorrt", "verification failed")
    assert chosen(selection) == ("eager", "tensorrt")


@pytest.mark.parametrize(
    ("arguments", "dtype", "remedy"),
    [
        (["backend=inductor"], "float16", "Try backend=auto."),
        (["vision.backend=inductor"], "float16", "Try vision.backend=auto."),
        ([], "float16", "Try dtype=bfloat16."),
        ([], "float32", "runtime.doctor"),
    ],
)
def test_a_stage_with_no_backend_left_ends_the_build_with_every_cause(compilers, arguments, dtype, remedy):
    compilers.failures = {(backend, "vision_embed"): RuntimeError(f"{backend}'s fault") for backend in ORDER}
    with pytest.raises(StillframeError, match="The vision stage cannot be built") as raised:
        select(*arguments, dtype=dtype).choices()
    assert remedy in str(raised.value)
    assert all(f"{backend}'s fault" in str(raised.value) for backend in (["inductor"] if arguments else ORDER))


@pytest.mark.parametrize(
    ("workload", "triton_ms", "expected"),
    [("chat", 1.05, "triton"), ("chat", 1.2, "inductor"), ("throughput", 1.05, "inductor")],
)
def test_a_chat_package_does_without_torch_unless_its_vision_is_slower(compilers, workload, triton_ms, expected):
    compilers.milliseconds = {"inductor": 1, "triton": triton_ms}
    selection = select(f"workload={workload}")
    for stage, main in (("vision", "vision_block"), ("language", "")):
        any_backend = (stage, workload) == ("language", "chat")
        selection.plan.stages[stage] = Stage(BLOCKS[stage], main, ("inductor", "triton"), {}, any_backend=any_backend)
    assert [choice.backend for choice in selection.choices().values()] == [expected, expected]
