"""Whole runs on tiny models. A candidate's rate is injected, as 1000 over its tokens."""

import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from compile import pipeline, steps
from compile.config.overrides import read_settings
from compile.fit import trial
from compile.fit.__main__ import main
from compile.fit.options import read_options
from compile.fit.planning import plan_trial
from compile.fit.search import Meter, Rate
from compile.progress import Progress
from compile.verify.probes import ask_about
from runtime import Engine
from runtime.frontend.frontend import Frontend
from runtime.media import processor_of
from runtime.package.folder import last_built_file
from tests.support import clips, tiny
from tests.support.odd_pictures import scene

QUESTION, INSTRUCTION, CHOICES = "What's there, if anything?", "You watch a door.", ["a parcel", "nobody"]
PROMPT = [f"prompt.question={QUESTION}", f"prompt.instruction={INSTRUCTION}", "prompt.choices=[a parcel,nobody]"]
EAGER = ["backend=eager", "device=cpu", "dtype=float32"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, which holds the user's state too."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setattr(Meter, "rate", lambda self, candidate, seconds: Rate(1000, candidate.tokens))
    with tiny.inline_children():
        yield folder


@pytest.mark.parametrize(
    ("geometry", "camera", "qps", "budget"),
    [
        pytest.param(tiny.QWEN, [], 7, "410x256", marks=pytest.mark.slow),
        (tiny.SMOLVLM, ["shapes.images=[1280x960]"], 3, "1152x864"),
    ],
    ids=["qwen", "smolvlm"],
)
def test_the_printed_command_builds_what_was_measured(
    geometry, camera, qps, budget, frames, folder, tmp_path, capsys, monkeypatch
):
    asked, ask = {}, Meter.ask
    monkeypatch.setattr(Meter, "ask", lambda *given: asked.setdefault((given[1].name, given[2]), ask(*given)))
    checkpoint = tiny.write_checkpoint(geometry, tmp_path / "tiny")
    main([f"qps={qps}", f"model.source={checkpoint}", f"frames={frames}", *EAGER, *PROMPT, *camera])
    assert [path.name for path in folder.iterdir()] == ["fit.png"] and not last_built_file().exists()
    with Image.open("fit.png") as plot:
        assert plot.format == "PNG"

    lines = capsys.readouterr().out.splitlines()
    (command,) = (shlex.split(line) for line in lines if line.startswith("  python -m compile "))
    ((name, tokens, *_),) = (line.split() for line in lines if line.endswith("chosen"))
    assert name == budget and command[-1] == f"shapes.max_pixels={budget}"
    settings = read_settings(command[3:])
    built = pipeline.build(settings, Progress(quiet=True))
    assert sum(processor_of(built.manifest.model).tile_tokens(*settings.shapes.images[0])) == int(tokens)
    with closing(Frontend(built.folder)) as frontend:
        for frame in frames.iterdir():
            (answer, usage), (full, _) = asked[budget, frame], asked["full", frame]
            final = Engine(frontend).choose(frame, QUESTION, CHOICES, instruction=INSTRUCTION)
            assert final.choice == answer.choice and final.mass == pytest.approx(answer.mass, rel=1e-4, abs=0)
            assert final.probabilities == pytest.approx(answer.probabilities, rel=1e-4, abs=0)
            assert final.probabilities != pytest.approx(full.probabilities, rel=1e-4, abs=0)
            assert frontend.decide(*ask_about(frame, settings.prompt))[1].prompt_tokens == usage.prompt_tokens


def test_on_a_clip_key_frames_win_where_they_keep_more_answers(qwen_checkpoint, tmp_path, capsys, monkeypatch):
    frames = [scene(384, 256, 0).astype("uint8") for _ in range(20)]
    for frame in frames[5:]:
        frame[32:48, 32:48] += 128
    (tmp_path / "my porch.mp4").write_bytes(clips.clip(frames, rate=10))
    monkeypatch.setattr(Meter, "rate", lambda _, each, seconds: Rate(200 * (1 + each.keyed), each.tokens))
    main(["qps=2", f"clip={tmp_path / 'my porch.mp4'}", f"model.source={qwen_checkpoint}", *EAGER, PROMPT[0]])

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "clip 4 frames, over its first 2 s" in lines
    full, keyed, smaller = (line.split() for line in lines if "/4 " in line)
    assert (full[0], smaller[0], keyed[:4], keyed[-1]) == ("full", "346x231", ["full", "+", "key", "frames"], "chosen")
    assert float(smaller[2]) > 2 / 0.85 > float(full[2]) and float(keyed[-2]) < float(smaller[-1])
    assert 25 < int(keyed[-5].rstrip("%")) < 40  # One key frame of four, and a few tokens of the next.
    (command,) = (shlex.split(line) for line in lines if line.startswith("python -m compile "))
    shapes = read_settings(command[3:]).shapes
    assert (shapes.cameras, shapes.images, shapes.max_pixels) == (1, ((384, 256),), None)


def test_it_says_before_the_build_that_there_is_nothing_to_compare(qwen_checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(trial, "build", lambda *_: sys.exit("at the build"))
    with pytest.raises(SystemExit, match="at the build"):
        main(["qps=1", f"model.source={qwen_checkpoint}", *EAGER, "shapes.images=[256x256]"])
    assert "nothing to compare" in "".join(capsys.readouterr())


def test_a_rate_out_of_reach_fails_with_the_best_one_measured(qwen_checkpoint, folder, capsys):
    with pytest.raises(SystemExit, match=r"No budget of tiny-qwen \(random weights\) .* 14.3 QPS, at 346x231"):
        main(["qps=13", f"model.source={qwen_checkpoint}", "model.weights=random", *EAGER, "shapes.images=[384x256]"])
    text = capsys.readouterr().out
    assert "346x231" in text and "a stand-in" in text and "python -m compile " not in text
    assert not list(folder.iterdir())


def test_the_trial_takes_little_more_text_than_the_prompt(qwen_checkpoint, tmp_path_factory):
    def text_tokens(question):
        arguments = ["qps=1", f"model.source={qwen_checkpoint}", *tiny.DEFAULTS, f"prompt.question={question}"]
        work = tmp_path_factory.mktemp("plan")
        return plan_trial(read_options(arguments, work), work)[1].shapes.text_tokens

    assert (text_tokens("?"), text_tokens("?" * 120)) == (64, 192)


def test_a_prompt_too_long_for_the_final_package_is_refused_before_the_build(qwen_checkpoint, folder, monkeypatch):
    monkeypatch.delattr(trial, "build")
    with pytest.raises(SystemExit, match=r"use shapes\.text_tokens=384"):
        main(["qps=1", f"model.source={qwen_checkpoint}", *tiny.DEFAULTS, f"prompt.question={'?' * 320}"])
    assert not list(folder.iterdir())


def test_a_failed_build_leaves_only_the_log_that_its_error_names(qwen_checkpoint, folder, monkeypatch):
    def crash(plan):
        (plan.package.parents[1] / "trial.build.log").write_text("the child's output")
        raise RuntimeError("a library's fault")

    monkeypatch.setattr(steps, "convert_weights", crash)
    with pytest.raises(SystemExit) as ended:
        main(["qps=1", f"model.source={qwen_checkpoint}", *tiny.DEFAULTS])
    (log,) = folder.iterdir()
    assert str(log) in str(ended.value) and log.read_text() == "the child's output"


def test_the_parent_starts_without_torch():
    code = "import sys, compile.fit.__main__; print({'torch', 'transformers', 'matplotlib'} & sys.modules.keys())"
    root = Path(pipeline.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"
