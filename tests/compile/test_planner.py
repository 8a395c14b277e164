"""What a build plans, and refuses, before any slow step."""

import sys
from types import SimpleNamespace

import pytest

from compile import backends, models
from compile.config import hardware
from compile.config.overrides import read_settings
from compile.planner import make_plan
from compile.weights import formats
from runtime import Engine, InputError
from runtime.errors import StillframeError
from runtime.media import processor_of
from tests.support import tiny
from tests.support.quantized import write_copy
from tests.support.reference import frame, user


@pytest.fixture
def plan(qwen_checkpoint, tmp_path):
    return lambda *keys, source=qwen_checkpoint: make_plan(read_settings([*tiny.DEFAULTS, *keys]), source, tmp_path)


@pytest.fixture
def all_installed(monkeypatch):
    generates = {name: backends.find(name).GENERATES for name in backends.BUILT_IN}
    monkeypatch.setattr(backends, "find", lambda n: SimpleNamespace(GENERATES=generates[n], obstacle=lambda _: None))


@pytest.mark.usefixtures("all_installed")
class TestBackendsUnderChat:
    def test_auto_times_vision_alone(self, plan):
        vision, language = plan(*tiny.CHAT, "backend=auto").stages.values()
        assert (
            vision.backends == backends.BUILT_IN
            and vision.main
            and vision.layers == tiny.QWEN["vision_config"]["depth"]
        )
        assert language.backends == ("inductor", "triton", "eager") and not language.main

    def test_tensorrt_for_all_means_for_vision(self, plan):
        vision, language = plan(*tiny.CHAT, "backend=tensorrt").stages.values()
        assert (vision.backends, language.backends) == (("tensorrt",), ("inductor", "triton", "eager"))
        assert language.skipped == {"tensorrt": "it has no paged attention"}

    def test_tensorrt_for_language_is_refused(self, plan):
        with pytest.raises(StillframeError, match=r"no paged attention\. Or use language\.backend=auto"):
            plan(*tiny.CHAT, "language.backend=tensorrt")


def test_multiprocessors_is_refused_on_a_cpu(plan):
    with pytest.raises(StillframeError, match="multiprocessors tunes a GPU's kernels"):
        plan("multiprocessors=8")


def test_the_chat_keys_size_the_programs_and_the_cache(plan):
    programs = plan("workload=chat", "shapes.context=1000", "shapes.batch=6", "shapes.cache_tokens=3000").programs
    assert [program.size for program in programs if program.kind == "decode"] == [1, 2, 4, 6]
    assert {program.kind for program in programs} == {"grid", "vision", "padded_vision", "prefill", "decode"}
    assert {program.values["cache.3"].shape for program in programs if "cache.3" in program.values} == {
        (3008, 2, 2, 32)
    }


def test_the_video_keys_reach_the_processor(plan):
    planned = plan(*tiny.CHAT, "shapes.video_fps=0.5", "shapes.video_frames=8", "shapes.video_pixels=320x180")
    video = processor_of(planned.model).video
    assert (video.fps, video.max_frames, video.max_pixels) == (0.5, 8, 57600)


def test_a_score_package_has_no_cache_and_reads_no_video(plan):
    planned = plan()
    assert not any(name.startswith(("cache", "history")) for program in planned.programs for name in program.values)
    assert processor_of(planned.model).video is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["shapes.context=256"], r"too few of a context of 256\. Raise shapes\.context, or lower shapes\.max_pixels"),
        (["shapes.context=262144"], r"trained on up to 128000 tokens\. Lower shapes\.context"),
    ],
)
def test_a_context_that_does_not_suit_the_model_is_refused(plan, keys, message):
    with pytest.raises(StillframeError, match=message):
        plan("workload=chat", *keys)


def test_the_cache_counts_against_the_memory(plan, monkeypatch):
    monkeypatch.setattr(hardware, "available_bytes", lambda: 8 * 10**9)
    with pytest.raises(StillframeError, match=r"needs .* of memory.* cache takes 17\.\d+ GB.*shapes\.cache_tokens"):
        plan(*tiny.CHAT, f"shapes.cache_tokens={2**23}")


def test_a_text_model_has_no_vision_stage_and_takes_no_frames(plan, text_checkpoint):
    with pytest.raises(StillframeError, match="reads text alone"):
        plan("frames=door", "prompt.question=Open?", source=text_checkpoint)
    assert list(plan(*tiny.CHAT, source=text_checkpoint).stages) == ["language"]


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Puts a file in one of the compiler's packages, for this test alone."""

    def add(package, name, source):
        (folder := tmp_path / name).mkdir()
        (folder / f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])

    yield add
    for name in ("compile.models.mistral", "compile.weights.formats.own_gptq"):
        sys.modules.pop(name, None)


def test_a_new_family_and_a_new_format_are_one_file_each(plan, add_module, text_checkpoint, tmp_path):
    declared = {"quant_method": "own-gptq", "bits": 8, "group_size": 32}
    fields = {"model_type": "mistral", "sliding_window": None, "quantization_config": declared}
    source = write_copy(text_checkpoint, tmp_path / "source", {}, **fields)
    family = "from compile.models.text_only import TextOnly\nclass Mistral(TextOnly): MODEL_TYPES = ('mistral',)"
    add_module(models, "mistral", family)
    add_module(formats, "own_gptq", "from compile.weights.formats.gptq import parse_config")
    assert {scheme.title for scheme in plan(source=source).schemes} == {"GPTQ Int8"}


def test_a_text_model_scores_too(text_checkpoint, text_engine, text_reference, tmp_path):
    with Engine.load(tiny.build_inline(text_checkpoint, tmp_path / "package").folder) as engine:
        assert text_reference.distance(engine, user("Is the door open?")) < 1e-4
        ours, theirs = (e.choose(None, "What is it?", ["red car", "red van"]) for e in (engine, text_engine))
        assert ours.probabilities == pytest.approx(theirs.probabilities, rel=1e-3)
        with pytest.raises(InputError, match="reads text alone"):
            engine.choose(frame(64, 64), "Is it dark?", ["yes", "no"])
