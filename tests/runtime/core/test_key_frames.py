"""Key frames as a user meets them. Each build here also verifies the arithmetic, against the plain reference."""

import contextlib
import itertools
import json
import logging

import numpy as np
import pytest
from PIL import Image

from compile.bench.engines import InProcess
from compile.bench.key_frames import measure_curve
from compile.bench.scoring import Scoring
from compile.pipeline import report
from runtime import Engine, InputError, watch
from runtime.camera.site import Site
from runtime.core import key_frames, scorer
from runtime.core.key_frames import REST_SECONDS
from runtime.core.protocol import Camera, Event, Job, Query, Request
from runtime.device.executor import Executor
from runtime.errors import NumericError
from runtime.frontend.choices import Question
from runtime.frontend.messages import Message
from runtime.package.folder import Package
from tests.support import tiny
from tests.support.key_frames import MOST, STEP, TOKENS, assert_stored_tokens_reach_the_exact_answer, with_thing
from tests.support.late_device import LateDevice
from tests.support.odd_pictures import saved, scene
from tests.support.reference import Transformers, user

YES_NO = ["yes", "no"]


def still(seed=0, size=(512, 320)):
    return scene(*size, seed).astype(np.uint8)


@pytest.fixture(scope="module")
def loaded(camera_build):
    made = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "KeyFrames", lambda executor: made.append(key_frames.KeyFrames(executor)) or made[0])
        engine = Engine.load(camera_build.folder)
    with engine:
        yield engine, made[0]


@pytest.fixture
def engine(loaded):
    """With every slot free."""
    engine, keys = loaded
    keys._keys.clear()
    return engine


@pytest.fixture(autouse=True)
def never_at_rest(monkeypatch):
    """A slow machine must not take a key between two requests."""
    monkeypatch.setattr(key_frames, "REST_SECONDS", 60)


@pytest.fixture
def launches(monkeypatch):
    """The kind and size of each program that runs."""
    seen, launch = [], Executor.launch

    def watched(self, program, *arguments):
        seen.append((program.kind, program.size))
        return launch(self, program, *arguments)

    monkeypatch.setattr(Executor, "launch", watched)
    return seen


def ask(engine, frame, camera="porch", question="Is it dark?", **options):
    return engine.choose(frame, question, YES_NO, camera=camera, **options)


def yes(answer):
    return pytest.approx(answer.probabilities["yes"], abs=1e-4)


def test_the_build_says_what_a_key_frame_takes(camera_build):
    # Keys and values in FP32: 4 layers with 4 patches of 32 a token, and 4 with 64 a token and 128 tokens of text.
    size = 2 * 4 * 4 * (MOST * 4 * 32 + (MOST + 128) * 64)
    assert f"room for 2, whose key frames take {size / 2**20:.1f} MiB" in report(camera_build)


def test_a_first_frame_is_exact(engine, qwen_engine):
    answer = ask(engine, still())
    assert answer.reused == 0 and answer.probabilities["yes"] == yes(ask(qwen_engine, still(), None))


def test_a_frame_like_the_key_gets_its_answers_with_no_pass(engine, launches):
    questions = {"Is it dark?": YES_NO, "Which colour is it?": ["red", "dark green"]}
    first = engine.choose_many(still(), questions, camera="porch")
    launches.clear()
    noisy = (still() + np.random.default_rng(0).normal(0, 6, still().shape)).clip(0, 255).astype(np.uint8)
    again = engine.choose_many(saved(noisy, "JPEG", quality=80), dict(reversed(questions.items())), camera="porch")
    assert not launches
    assert all(again[q].probabilities == first[q].probabilities and again[q].reused == 1 for q in questions)
    assert ask(engine, still()).probabilities == first["Is it dark?"].probabilities and not launches


def test_a_new_question_about_the_key_runs_its_own_tokens_alone(engine, qwen_engine, launches):
    ask(engine, still(), instruction="Look well.")
    launches.clear()
    answer = ask(engine, still(), question="Is it wet?", instruction="Look well.")
    ((kind, size),) = launches
    assert kind == "keyed_tree" and size < TOKENS
    assert answer.probabilities["yes"] == yes(ask(qwen_engine, still(), None, "Is it wet?", instruction="Look well."))


@pytest.mark.parametrize(("width", "height", "changed"), [(6, 6, 1), (100, 60, 8), (300, 200, 70)])
def test_all_that_changed_is_computed_and_little_more(engine, launches, width, height, changed):
    key = ask(engine, still())
    launches.clear()
    answer = ask(engine, with_thing(still(), 32, 32, width, height))
    computed = round(TOKENS * (1 - answer.reused))
    assert changed <= computed < changed + STEP and launches[0] == ("keyed_vision", computed)
    assert answer.probabilities != key.probabilities


def test_a_change_is_computed_once_and_then_stands_in_the_key(engine, launches):
    later = with_thing(still(), 32, 32, 100, 60)
    for camera, question in (("porch", "Is it dark?"), ("gate", "Is it wet?")):
        key, changed = (ask(engine, frame, camera, question) for frame in (still(), later))
    launches.clear()
    assert ask(engine, later ^ np.uint8(1), "gate", "Is it wet?").probabilities == changed.probabilities
    assert not launches and changed.probabilities != key.probabilities
    stored = ask(engine, later, "porch", "Is it wet?")
    assert stored.reused == 1 and stored.probabilities == pytest.approx(changed.probabilities, rel=1e-4)


def test_later_frames_store_their_tokens_in_both_towers(engine):
    assert_stored_tokens_reach_the_exact_answer(engine, 1e-4)


def test_questions_that_take_several_passes_agree_with_one_asked_alone(engine, launches):
    questions = {f"Are there {n} cats?": YES_NO for n in range(40)}
    for frame in (still(), with_thing(still(), 64, 64, 90, 90)):
        launches.clear()
        together = engine.choose_many(frame, questions, camera="porch")
        assert sum(kind == "keyed_tree" for kind, _ in launches) > 1
        for question in ("Are there 0 cats?", "Are there 9 cats?"):
            assert together[question].probabilities["yes"] == yes(ask(engine, frame, "gate", question))


def test_an_instruction_too_long_to_keep_is_computed(engine, qwen_engine):
    instruction = "x y " * 80
    ask(engine, still(), instruction=instruction)
    messages = [Message("user", (instruction, Image.fromarray(still())))]
    (answer,), usage = engine._frontend.decide(messages, [Question("Wet?", YES_NO)], camera=Camera("porch"))
    assert usage.cached_tokens == MOST + 128
    assert answer.probabilities["yes"] == yes(ask(qwen_engine, still(), None, "Wet?", instruction=instruction))


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (still(size=(320, 480)), {}),
        (still(), {"instruction": "Look well."}),
        (with_thing(still(), 0, 0, 512, 240), {}),
        ((still() * 0.94).astype(np.uint8), {}),
    ],
    ids=["size", "instruction", "most of it", "light"],
)
def test_a_frame_becomes_the_key_when_this_changes(engine, qwen_engine, frame, options):
    ask(engine, still())
    answer = ask(engine, frame, **options)
    assert answer.reused == 0 and answer.probabilities["yes"] == yes(ask(qwen_engine, frame, None, **options))
    assert ask(engine, frame, **options).reused == 1


def ask_at(engine, frame, time):
    messages, camera = [Message("user", (Image.fromarray(frame),))], Camera("porch", time)
    return engine._frontend.decide(messages, [Question("Wet?", YES_NO)], camera=camera)[0][0]


def test_a_key_is_renewed_after_a_set_time(engine):
    assert [ask_at(engine, still(), time).reused for time in (0, 59, 60, 119)] == [0, 1, 0, 1]


@pytest.mark.parametrize("noise", [0, 1])
def test_a_scene_that_comes_to_rest_gets_exact_answers(engine, qwen_engine, monkeypatch, noise):
    monkeypatch.setattr(key_frames, "REST_SECONDS", REST_SECONDS)
    parked = with_thing(still(), 0, 0, 352, 64)
    ask_at(engine, still(), 0)
    answers = [ask_at(engine, parked ^ np.uint8(noise * time % 2), time) for time in range(1, 7)]
    assert [answer.reused for answer in answers] == [1 - 22 / TOKENS, 1, 0, 1, 1, 1]
    assert answers[-1].probabilities["yes"] == yes(ask(qwen_engine, parked ^ np.uint8(noise), None, "Wet?"))


def test_cameras_and_regions_keep_their_slots_until_idle(engine, qwen_engine, monkeypatch):
    views = [(still(1), "porch", None), (still(1), "porch", (0, 0, 0.5, 1)), (still(2), "gate", None)]
    for expected in ([0, 0, 0], [1, 1, 0]):
        question = f"Is it {expected}?"
        answers = [ask(engine, frame, name, question, region=region) for frame, name, region in views]
        assert [answer.reused for answer in answers] == expected
        for answer, (frame, _, region) in zip(answers, views, strict=True):
            assert answer.probabilities["yes"] == yes(ask(qwen_engine, frame, None, question, region=region))
    monkeypatch.setattr(key_frames, "IDLE_SECONDS", 0)
    assert [ask(engine, still(2), "gate").reused for _ in range(2)] == [0, 1]
    assert ask(engine, still(1), region=views[1][2]).reused == 1


def test_a_sites_camera_takes_its_slot_from_a_client_that_came_first(engine, tmp_path):
    assert [ask(engine, still(1), name).reused for name in "abab"] == [0, 0, 1, 1]
    (tmp_path / "frames").mkdir()
    for name in "12":
        (tmp_path / f"frames/{name}.png").write_bytes(saved(still()))
    cameras = {"a": {"source": "frames", "questions": {"q": {"ask": "Dark?"}}}}
    (tmp_path / "site.yaml").write_text(json.dumps({"cameras": cameras}))
    with contextlib.closing(Site(str(tmp_path / "site.yaml"), print)) as site:
        assert [result.answers["q"].reused for result in site.results(engine._frontend)] == [0, 1]
    assert [ask(engine, still(1), name).reused for name in "aab"] == [0, 0, 1]


def test_a_request_with_no_name_is_exact_between_a_cameras(engine, qwen_engine):
    later = with_thing(still(), 0, 0, 64, 64)
    ask(engine, still())
    keyed, exact = ask(engine, later), ask(engine, later, None)
    assert exact.reused == 0 and exact.probabilities["yes"] == yes(ask(qwen_engine, later, None))
    assert ask(engine, later).probabilities == keyed.probabilities


def test_a_key_frame_that_overflows_is_not_kept(engine, qwen_engine, monkeypatch):
    launch = Executor.launch

    def overflowing(self, program, *arguments):
        if program.kind == "keyed_tree":
            self.write("features.0", 0, np.full((1, 64), np.nan, np.float32))
        return launch(self, program, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "launch", overflowing)
        with pytest.raises(NumericError):
            ask(engine, still())
    assert ask(engine, still()).probabilities["yes"] == yes(ask(qwen_engine, still(), None))


def test_a_later_frames_overflow_fails_it_alone_though_others_are_in_flight(camera_build, engine):
    sent, executor = [], Executor(Package.open(camera_build.folder), lambda _: LateDevice())
    core, launch = scorer.Scorer(executor, None, sent.extend), executor.launch
    frames = [still(), with_thing(still(), 0, 0, 32, 32), *[with_thing(still(), 256, 256, 32, 32)] * 2]

    def overflowing(program, *arguments):
        if program.kind == "keyed_tree":
            executor.write("features.0", 0, np.full((1, 64), np.nan, np.float32))
        return launch(program, *arguments)

    def start(n, camera):
        tiles, (prompt,) = engine._frontend.prompter.build(
            [[Message("user", (Image.fromarray(frames[n]), "Wet?"))]], {}
        )
        core.add(Request(n, Job(tiles, [Query(prompt, (), [0, 1])], camera)))
        return core.launch()

    with contextlib.closing(core):
        core.collect(start(0, Camera("porch")))
        executor.launch = overflowing
        spoiling = start(1, Camera("porch"))
        executor.launch = launch
        behind = start(2, Camera("porch", recompute=[136]))
        core.collect(spoiling)
        exact = start(3, Camera("porch"))
        core.collect(behind)
        for step in (exact, core.launch()):
            core.collect(step)
    results = [output for output in sent if output.event == Event.RESULT]
    assert [output.id for output in results] == [0, 1, 3, 2] and np.isnan(results[1].rows).all()
    assert np.isfinite(results[2].rows).all() and np.allclose(results[3].rows, results[2].rows, atol=1e-4)
    assert (results[2].reused, results[3].reused) == (0, pytest.approx(1 - 1 / TOKENS))  # The new key was kept.


@pytest.mark.parametrize("fixture", ["qwen_package", "chat_package"])
def test_a_package_with_no_room_is_exact_and_says_so_once(request, fixture, caplog):
    with Engine.load(request.getfixturevalue(fixture)) as engine, caplog.at_level(logging.WARNING):
        assert [ask(engine, still(size=(64, 64))).reused for _ in range(2)] == [0, 0]
    assert caplog.text.count("shapes.cameras=1") == 1


@pytest.mark.parametrize(("frame", "camera"), [(None, "porch"), (still(), ""), (still(), 3), (still(), "x" * 257)])
def test_a_bad_camera_is_refused_by_name(engine, frame, camera):
    with pytest.raises(InputError, match="camera") as caught:
        ask(engine, frame, camera)
    assert caught.value.param == "camera"


def test_only_smolvlms_changed_tiles_run(tmp_path, launches):
    checkpoint = tiny.write_checkpoint(tiny.SMOLVLM, tmp_path / "checkpoint")
    shapes = ("shapes.images=[1024x512]", "shapes.max_pixels=1024x1024", "shapes.cameras=1")
    frame = still(size=(1024, 512))
    with Engine.load(tiny.build_inline(checkpoint, tmp_path / "package", *shapes).folder) as engine:
        reference = Transformers(checkpoint, pillow=True, size={"longest_edge": 1024})
        messages = user(Image.fromarray(frame), "Is it dark?\nAnswer yes or no.")
        said = [reference.probability(messages, w, f" {w}", w.title(), f" {w.title()}") for w in YES_NO]
        assert ask(engine, frame).probabilities["yes"] == pytest.approx(said[0] / sum(said), abs=1e-3)
        launches.clear()
        ask(engine, with_thing(frame, 730, 220, 10, 10))
    # The right tile and the whole picture, and not the left tile.
    assert [launch for launch in launches if launch[0] != "keyed_tree"] == [("keyed_vision", 4)] * 2


def test_watch_takes_a_key_frame_and_a_site_gives_them_out_in_its_files_order(camera_build, tmp_path, capsys):
    def reused(*arguments):
        watch.main([str(camera_build.folder), *map(str, arguments)])
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        return {(line.get("camera"), name) for line in lines for name, a in line["answers"].items() if a["reused"]}

    (frames := tmp_path / "frames").mkdir()
    for name in "12":
        (frames / f"{name}.png").write_bytes(saved(still()))
    assert reused(frames, "Dark?") == {(None, "Dark?")} and not reused(frames, "Dark?", "--exact")
    whole, left = {"ask": "Dark?"}, {"ask": "Dark?", "region": [0, 0, 0.5, 1]}
    questions = {"z": {"whole": whole}, "y": {"left": left, "whole": whole, "left too": left}, "x": {"whole": whole}}
    cameras = {name: {"source": "frames", "questions": asked} for name, asked in questions.items()}
    (tmp_path / "site.yaml").write_text(json.dumps({"cameras": cameras}))
    assert reused("--cameras", tmp_path / "site.yaml") == {("z", "whole"), ("y", "left"), ("y", "left too")}


def test_the_benchmarks_frames_change_the_share_that_they_claim(camera_build):
    package = Package.open(camera_build.folder)
    prompts = Scoring.plan(package, (512, 320), None, duration=0, concurrency=1, soak=0).prompts
    exact, *curve = measure_curve(InProcess(package), prompts, itertools.count(), seconds=0, concurrency=1)
    assert exact.computed == curve[-1].computed == 1 and curve[0].computed == 0
    # A column of tokens that the edge crosses, and the neighbours that fill a bucket.
    assert all(0 <= point.computed - point.changed < 1 / 16 + STEP / TOKENS for point in curve[:-2])
