import shlex

import pytest
from PIL import ExifTags, Image

from compile.fit.__main__ import main
from compile.fit.options import read_options
from runtime import StillframeError
from tests.support import clips


@pytest.mark.parametrize(("given", "needed"), [([], 2 / 0.85), (["headroom=20%"], 2.5), (["headroom=0.5"], 4)])
def test_the_needed_rate_may_fall_by_the_headroom_and_still_reach_qps(given, needed, tmp_path):
    assert read_options(["qps=2", *given], tmp_path).needed == pytest.approx(needed)


def test_the_command_keeps_the_compilers_arguments_and_replaces_the_budget(tmp_path):
    kept = ["model=smolvlm-256m", "prompt.question=Is Bob's door open, or $HUT?", "shapes.images=[640x480,1920x1080]"]
    options = read_options(["qps=2", "+shapes.max_pixels=1600x900", *kept, "headroom=5%", "duration=9"], tmp_path)
    assert shlex.split(options.command("800x450")) == ["python", "-m", "compile", *kept, "shapes.max_pixels=800x450"]
    assert shlex.split(options.command(None))[3:] == ["+shapes.max_pixels=1600x900", *kept]
    assert options.camera == (1920, 1080)


def test_the_camera_is_the_frames_commonest_size_unless_one_is_given(frames, tmp_path):
    options = read_options(["qps=2", f"frames={frames}", "prompt.question=Open?"], tmp_path)
    assert options.camera == (512, 320) and "shapes.images=[512x320]" in shlex.split(options.command(None))
    assert read_options(["qps=2", *options.arguments[:2], "shapes.images=[640x480]"], tmp_path).camera == (640, 480)


def test_the_cameras_size_is_upright_and_an_earlier_plot_is_no_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (640, 480)).save("turned.jpg", exif=exif)
    Image.new("RGB", (1080, 780)).save("fit.png")
    options = read_options(["qps=2", "frames=.", "prompt.question=Open?"], tmp_path)
    assert options.camera == (480, 640) and [frame.name for frame in options.frames] == ["turned.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs the rate to sustain, such as qps=2"),
        *(([f"qps={value}"], "qps cannot be") for value in ("0", "-1", "fast", "nan", "inf")),
        (["qps=2", "duration=1m"], "duration cannot be"),
        *((["qps=2", f"headroom={value}"], "such as 15% or 0.15") for value in ("15", "100%", "-0.1", "")),
        (["qps=2", "plot=a.png"], "Add frames="),
        (["qps=2", "clip=a.mp4"], "clip needs a question"),
        (["qps=2", "clip_seconds=5"], "Add clip="),
        (["qps=2", "clip=a.mp4", "frames=.", "prompt.question=Open?"], "one of the two"),
        (["qps=2", "clip=a.mp4", "backend=tensorrt", "prompt.question=Open?"], "tensorrt cannot keep"),
        (["qps=2", "clip=none.mp4", "prompt.question=Open?"], "none.mp4"),
        (["qps=2", f"frames={__file__}", "prompt.question=Open?"], "use clip="),
        (["qps=2", "backnd=eager"], "Did you mean backend"),
        (["qps=2", "frames=."], "frames needs a question"),
        (["qps=2", "frames=.", "prompt.question=Open?", "plot=a.txt"], "Name a .png"),
        (["qps=2", "frames=.", "prompt.question=Open?", "plot=no/such/folder/a.png"], "cannot be written"),
    ],
)
def test_a_mistake_ends_in_a_message(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments)


def test_a_damaged_frame_is_named_before_anything_is_built(frames):
    (frames / "cut.jpg").write_bytes((frames / "b.jpg").read_bytes()[:2000])
    with pytest.raises(SystemExit, match=r"cut\.jpg is damaged"):
        main(["qps=2", f"frames={frames}", "prompt.question=Open?", "model.source=/no/such/model"])


def test_a_clip_gives_the_frames_that_the_rate_would_have_answered(tmp_path):
    (clip := tmp_path / "porch.mp4").write_bytes(clips.clip(clips.moving(90), rate=30))

    def times(*arguments):
        return list(read_options([f"clip={clip}", "prompt.question=Open?", *arguments], tmp_path).times.values())

    assert times("qps=2") == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5])
    assert times("qps=100", "clip_seconds=0.11") == pytest.approx([0, 1 / 30, 2 / 30, 3 / 30])
    with pytest.raises(StillframeError, match="nothing to compare"):
        times("qps=0.2")


def test_help_lists_its_own_keys_and_the_compilers(capsys):
    main(["--help"])
    text = capsys.readouterr().out
    assert all(key in text for key in ("qps=", "headroom=15%", "duration=60", "plot=fit.png", "shapes.images="))
