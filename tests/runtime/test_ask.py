import json

import pytest
from PIL import Image

from runtime import Engine, ask
from tests.support import clips
from tests.support.odd_pictures import saved, scene
from tests.support.replies import thinking_options

QUESTION = "Is the door open?"


@pytest.fixture
def frame(tmp_path):
    path = tmp_path / "frame.jpg"
    path.write_bytes(saved(scene(512, 320), "JPEG"))
    return path


@pytest.fixture
def run(qwen_package, capsys):
    def run(*arguments):
        ask.main([str(qwen_package), *map(str, arguments)])
        return capsys.readouterr().out

    return run


def test_it_prints_the_choice_then_each_probability_then_the_mass(run, frame, qwen_engine):
    answer = qwen_engine.choose(frame, QUESTION, ["yes", "no"])
    choice, *rows, mass = run(frame, QUESTION, "--choices", "yes", "no").splitlines()
    assert choice == answer.choice
    assert [row.split() for row in rows] == [[f"{share:.1%}", text] for text, share in answer.probabilities.items()]
    assert qwen_engine.name in mass and f"{answer.mass:.1%}" in mass


def test_options_reach_the_engine_from_anywhere_on_the_line(run, frame, qwen_engine):
    answer = qwen_engine.choose(frame, QUESTION, ["a", "b"], instruction="A porch.", list_choices=False)
    output = run("--json", frame, "--instruction", "A porch.", QUESTION, "--choices", "a", "b", "--no-list-choices")
    assert json.loads(output) == {
        "choice": answer.choice,
        "probabilities": pytest.approx(answer.probabilities, rel=1e-4),
        "mass": pytest.approx(answer.mass, rel=1e-4),
        "model": qwen_engine.name,
    }


def test_without_choices_it_prints_one_token_and_the_likeliest_five(run, frame, qwen_engine):
    parts = [
        {"type": "text", "text": "A porch."},
        {"type": "image", "image": frame},
        {"type": "text", "text": QUESTION},
    ]
    reply = qwen_engine.chat([{"role": "user", "content": parts}], top_logprobs=5)
    output = json.loads(run(frame, QUESTION, "--instruction", "A porch.", "--json"))
    assert output["text"] == reply.text
    assert output["top_logprobs"] == [
        {"token": token.text, "logprob": pytest.approx(token.logprob, abs=1e-4)}
        for token in reply.tokens[0].top_logprobs
    ]


def test_the_picture_may_be_left_out(run, qwen_engine):
    reply = qwen_engine.chat([{"role": "user", "content": QUESTION}], top_logprobs=5)
    output = run(QUESTION)
    assert output.startswith(reply.text + "\n")
    assert all(repr(token.text) in output for token in reply.tokens[0].top_logprobs)


@pytest.mark.parametrize("misspelt", [False, True])
def test_a_picture_with_no_question_is_not_taken_for_one(run, frame, capsys, misspelt):
    with pytest.raises(SystemExit, match="2"):
        run("fraem.JPG" if misspelt else frame, "--choices", "yes", "no")
    assert "Put a question after it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-frame.jpg", QUESTION], "no-such-frame.jpg.*No such file"),
        ([__file__, QUESTION], "not an image"),
        ([QUESTION, "--choices", "yes"], "2 to 255 choices"),
        (["no-such-clip.mp4", QUESTION], "no-such-clip.mp4.*No such file"),
        ([QUESTION, "--max-tokens", "0"], "max_tokens must be"),
        ([QUESTION], "no-such-package"),
    ],
)
def test_a_mistake_ends_in_a_message_before_anything_loads(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        ask.main([str(tmp_path / "no-such-package"), *arguments])


@pytest.mark.parametrize("arguments", [[QUESTION, "--temperature", "1"], ["clip.mp4", QUESTION]])
def test_what_does_not_go_with_choices_is_refused(run, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments, "--choices", "yes", "no")
    assert "--choices" in capsys.readouterr().err.splitlines()[-1]


def test_a_region_is_cut_for_choices_and_for_a_free_reply(run, frame, tmp_path):
    Image.open(frame).crop((256, 0, 512, 160)).save(cropped := tmp_path / "cropped.png")
    for more in (["--choices", "yes", "no"], []):
        assert run(frame, QUESTION, "--region", 0.5, 0, 1, 0.5, *more) == run(cropped, QUESTION, *more)


@pytest.mark.parametrize("file", [[], ["clip.mp4"]])
def test_a_region_needs_a_picture(run, capsys, file):
    with pytest.raises(SystemExit, match="2"):
        run(*file, QUESTION, "--region", 0, 0, 1, 1)
    assert "--region takes a picture" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 2])
def test_a_file_is_never_taken_for_the_question(run, frame, capsys, count):
    with pytest.raises(SystemExit, match="2"):
        run(*[frame] * count)
    assert "names a file" in capsys.readouterr().err


def test_what_needs_choices_is_refused_without_them(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(QUESTION, "--no-list-choices")
    assert "goes with --choices" in capsys.readouterr().err


def test_a_chat_package_prints_the_answer_alone_and_says_when_it_was_cut(chat_package, chat_engine, frame, capsys):
    parts = [{"type": "image", "image": frame}, {"type": "text", "text": QUESTION}]
    reply = chat_engine.chat([{"role": "user", "content": parts}], max_tokens=9, temperature=0)
    ask.main([str(chat_package), str(frame), QUESTION, "--max-tokens", "9", "--temperature", "0"])
    output = capsys.readouterr()
    assert output.out == reply.text + "\n"
    assert "9 tokens" in output.err and "Raise --max-tokens" in output.err


@pytest.mark.parametrize("name", ["clip.gif", "clip.mp4", "clip.avi", "clip.h264"])
def test_a_video_is_read_as_one_and_json_holds_the_whole_reply(chat_package, chat_engine, tmp_path, capsys, name):
    clip = tmp_path / name
    clip.write_bytes(clips.clip(clips.moving(20), clip.suffix[1:], codec="gif" if "gif" in name else "libx264"))
    parts = [{"type": "video", "video": clip}, {"type": "text", "text": QUESTION}]
    reply = chat_engine.chat([{"role": "user", "content": parts}], max_tokens=4, temperature=0)
    ask.main([str(chat_package), str(clip), QUESTION, "--max-tokens", "4", "--temperature", "0", "--json"])
    assert json.loads(capsys.readouterr().out) == {
        "text": reply.text,
        "reasoning": "",
        "finish_reason": reply.finish_reason,
        "usage": {"prompt_tokens": reply.usage.prompt_tokens, "cached_tokens": 0, "completion_tokens": 4},
        "model": chat_engine.name,
    }


def test_thinking_goes_to_standard_error_unless_it_is_turned_off(text_package, capsys, monkeypatch):
    stream = Engine.stream

    def steered(engine, messages, **options):
        return stream(engine, messages, **options | thinking_options(engine._frontend))

    monkeypatch.setattr(Engine, "stream", steered)
    ask.main([str(text_package), QUESTION])
    output = capsys.readouterr()
    assert output.out == "#\n" and output.err.startswith("@\n")
    ask.main([str(text_package), QUESTION, "--no-thinking"])
    output = capsys.readouterr()
    assert "@" in output.out and "@" not in output.err
