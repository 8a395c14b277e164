from contextlib import closing

import pytest

from compile.fit.ladder import Rung
from compile.fit.measure import MIN_REQUESTS, Meter, camera_jpegs
from compile.settings import Prompt
from runtime.board.sensors import Sensors
from runtime.inputs.pictures import open_picture
from runtime.responder import Responder
from tests.support import boards


def test_every_jpeg_has_the_cameras_size_and_the_cameras_own_keep_their_bytes(frames):
    own, drawn = camera_jpegs((512, 320), sorted(frames.iterdir())), camera_jpegs((512, 320), [])
    assert own[1] == (frames / "b.jpg").read_bytes() and len(set(drawn)) > 1
    assert {(data[:2], open_picture(data).size) for data in own + drawn} == {(b"\xff\xd8", (512, 320))}


@pytest.mark.parametrize(("files", "sensors"), [(boards.ORIN_NANO, Sensors("MAXN_SUPER", 7, 51.5)), ({}, None)])
def test_a_jetsons_rate_comes_with_its_sensors(qwen_package, tmp_path, files, sensors):
    with closing(Responder(qwen_package)) as responder:
        prompt, root = Prompt("Open?", ("yes", "no"), None), boards.write_files(tmp_path, files)
        meter = Meter(responder, prompt, camera_jpegs((512, 320), []), root)
        rate = meter.rate(Rung(None, responder.prompter.layout, 160, (512, 320)), 0)
    assert rate.sensors == sensors and rate.requests >= MIN_REQUESTS
