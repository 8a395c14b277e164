"""What a build plans, and refuses, before any slow step."""

from types import SimpleNamespace

import pytest

from compile import backends, hardware
from compile.overrides import read_settings
from compile.survey import survey
from runtime import Engine, InputError
from runtime.errors import StillframeError
from tests.support import tiny
from tests.support.reference import frame, user


@pytest.fixture
def plan(qwen_checkpoint, tmp_path):
    return lambda *keys, source=qwen_checkpoint: survey(read_settings([*tiny.DEFAULTS, *keys]), source, tmp_path)


@pytest.fixture
def all_installed(monkeypatch):
    generates = {name: backends.find(name).GENERATES for name in backends.BUILT_IN}
    monkeypatch.setattr(backends, "find", lambda n: SimpleNamespace(GENERATES=generates[n], obstacle=lambda _: None))


@pytest.mark.usefixtures("all_installed")
class TestBackendsUnderChat:
    def test_auto_prefers_inductor_for_language_and_times_vision_alone(self, plan):
        vision, language = plan(*tiny.CHAT, "backend=auto").stages.values()
        assert vision.backends == backends.BUILT_IN and vision.main
        assert language.backends == ("inductor", "eager") and not language.main

    def test_tensorrt_for_all_means_for_vision(self, plan):
        vision, language = plan(*tiny.CHAT, "backend=tensorrt").stages.values()
        assert (vision.backends, language.backends) == (("tensorrt",), ("inductor", "eager"))
        assert language.skipped == {"tensorrt": "it has no paged attention"}

    def test_tensorrt_for_language_is_refused(self, plan):
        with pytest.raises(StillframeError, match=r"no paged attention\. Or use language\.backend=auto"):
            plan(*tiny.CHAT, "language.backend=tensorrt")


def test_the_chat_keys_size_the_programs_and_the_cache(plan):
    programs = plan("workload=chat", "shapes.context=1000", "shapes.batch=6", "shapes.cache_tokens=3000").programs
    assert [program.size for program in programs if program.kind == "decode"] == [1, 2, 4, 6]
    assert {program.kind for program in programs} == {"grid", "vision", "padded_vision", "prefill", "decode"}
    assert {program.values["cache.3"].shape for program in programs if "cache.3" in program.values} == {
        (3008, 2, 2, 32)
    }


def test_the_video_keys_reach_the_layout(plan):
    video = plan(
        *tiny.CHAT, "shapes.video_fps=0.5", "shapes.video_frames=8", "shapes.video_pixels=320x180"
    ).model.layout.video
    assert (video.fps, video.max_frames, video.max_pixels) == (0.5, 8, 57600)


def test_a_score_package_has_no_cache_and_reads_no_video(plan):
    planned = plan()
    assert not any(name.startswith(("cache", "history")) for program in planned.programs for name in program.values)
    assert planned.model.layout.video is None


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


def test_a_text_model_scores_too(text_checkpoint, text_engine, text_reference, tmp_path):
    with Engine.load(tiny.build_inline(text_checkpoint, tmp_path / "package").folder) as engine:
        assert text_reference.distance(engine, user("Is the door open?")) < 1e-4
        ours, theirs = (e.choose(None, "What is it?", ["red car", "red van"]) for e in (engine, text_engine))
        assert ours.probabilities == pytest.approx(theirs.probabilities, rel=1e-3)
        with pytest.raises(InputError, match="reads text alone"):
            engine.choose(frame(64, 64), "Is it dark?", ["yes", "no"])
