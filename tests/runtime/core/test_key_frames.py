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
from runtime.core.protocol import Camera
from runtime.device.executor import Executor
from runtime.errors import NumericError
from runtime.frontend.choices import Question
from runtime.frontend.messages import Message
from runtime.package.folder import Package
from tests.support import tiny
from tests.support.odd_pictures import saved, scene
from tests.support.reference import Transformers, user

YES_NO = ["yes", "no"]
# The tokens of a frame, the most that a picture may have, and the step between the vision tower's buckets.
TOKENS, MOST, STEP = 160, 178, 11


def still(seed=0, size=(512, 320)):
    return scene(*size, seed).astype(np.uint8)


def with_thing(frame, left, top, width, height):
    frame = frame.copy()
    frame[top : top + height, left : left + width] += 128
    return frame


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
    assert ask(engine, still()).probabilities == key.probabilities  # The key frame is only read.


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


def test_a_key_is_renewed_after_a_set_time(engine):
    def reused(time):
        messages, camera = [Message("user", (Image.fromarray(still()),))], Camera("porch", time)
        return engine._frontend.decide(messages, [Question("Wet?", YES_NO)], camera=camera)[0][0].reused

    assert [reused(time) for time in (0, 59, 60, 119)] == [0, 1, 0, 1]


def test_a_thing_that_stays_earns_a_new_key_and_one_that_moves_does_not(engine):
    ask(engine, still())
    moving = [ask(engine, with_thing(still(), 128 * (n % 4), 0, 128, 320)).reused for n in range(8)]
    share = 1 - 4 * STEP / TOKENS
    assert moving == [share] * 8
    last = with_thing(still(), 384, 0, 128, 320)
    assert [ask(engine, last, question=f"Are there {n}?").reused for n in range(4)] == [share] * 4
    parked = [ask(engine, last ^ np.uint8(n % 2 == 0)).reused for n in range(10)]  # A sensor never repeats itself.
    # Its 40 tokens must first cost three times the 116 that a key adds.
    assert parked == [share] * 8 + [0, 1]


def filmed(engine, frames):
    """Each frame's `reused`, from a sensor that never repeats itself."""
    return [ask(engine, frame ^ np.uint8(n % 2)).reused for n, frame in enumerate(frames)]


def test_a_small_thing_that_appears_takes_a_key_and_none_when_it_leaves(engine):
    *_, arrives, stays, leaves = filmed(engine, [*[still()] * 5, *[with_thing(still(), 200, 100, 20, 20)] * 2, still()])
    assert (arrives, stays, leaves) == (0, 1, 1 - 8 / TOKENS)  # The smallest bucket.


@pytest.mark.parametrize(
    "things",
    [[(200, 100, 100, 100)], [(200, 100, 100, 100), (310, 100, 20, 20), (350, 100, 20, 20)]],
    ids=["large", "from nearby"],
)
def test_other_things_take_no_key(engine, things):
    assert all(filmed(engine, [*[still()] * 5, *(with_thing(still(), *thing) for thing in things)])[1:])


def test_things_that_keep_appearing_take_a_key_in_four_frames_at_most(engine):
    frames = [with_thing(still(), 6 + 128 * (n % 4), 6 + 96 * (n % 3), 20, 20) for n in range(13)]
    assert [n for n, reused in enumerate(filmed(engine, frames)) if not reused] == [0, 4, 8, 12]


def test_a_thing_in_the_key_is_computed_beside_other_changes_and_its_neighbours_once_it_has_gone(engine, monkeypatch):
    plans, plan = [], key_frames.KeyFrames.plan
    monkeypatch.setattr(key_frames.KeyFrames, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    grey = np.full_like(still(), 64)
    ball = with_thing(grey, 326, 230, 6, 6)  # In the top left patch of the token in row 7 and column 10.
    # Elsewhere, 22 tokens change, which is a whole bucket.
    filmed(engine, [*[grey] * 5, ball, ball, *(with_thing(frame, 0, 0, 352, 64) for frame in (ball, grey))])
    beside, gone = (each.computed.reshape(10, 16) for each in plans[-2:])
    assert beside[:2, :11].all() and beside[7, 10]
    assert gone[:2, :11].all() and gone[6:8, 9:11].all() and gone[7, 11]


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
