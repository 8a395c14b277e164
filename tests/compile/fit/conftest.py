import pytest

from compile.fit.ladder import make_ladder
from compile.pictures import draw_picture
from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout


@pytest.fixture
def rungs():
    """Three of Qwen3-VL's for a 1280×720 camera: full, 1152x648 and 1024x576."""

    def layout(pixels):
        return Qwen3VLLayout("<image>", 16, 2, 65536, pixels or 1280 * 720)

    return make_ladder(layout, (1280, 720), None)[:3]


@pytest.fixture
def frames(tmp_path):
    """Two of a 512×320 camera, and one of another shape."""
    folder = tmp_path / "my frames"
    folder.mkdir()
    for seed, (name, size) in enumerate({"a.jpg": (300, 700), "b.jpg": (512, 320), "c.png": (512, 320)}.items()):
        draw_picture(*size, seed).save(folder / name)
    return folder
