"""Key frames through the backends that compile them. Each build verifies every program against the plain reference."""

import pytest

from compile.config.overrides import read_settings
from compile.pipeline import build
from compile.progress import Progress
from runtime import Engine
from tests.support import tiny
from tests.support.gpu import require_backends
from tests.support.key_frames import assert_stored_tokens_reach_the_exact_answer
from tests.support.odd_pictures import scene


@pytest.mark.parametrize(
    ("geometry", "backend", "device"),
    [
        pytest.param(tiny.QWEN, "inductor", "cpu", marks=pytest.mark.slow, id="qwen-inductor-cpu"),
        pytest.param(tiny.QWEN, "inductor", "cuda", marks=pytest.mark.gpu, id="qwen-inductor"),
        pytest.param(tiny.QWEN, "triton", "cuda", marks=pytest.mark.gpu, id="qwen-triton"),
        pytest.param(tiny.SMOLVLM, "triton", "cuda", marks=pytest.mark.gpu, id="smolvlm-triton"),
    ],
)
def test_two_cameras_that_take_turns_keep_their_own_key_frames(geometry, backend, device, tmp_path):
    if device == "cuda":
        require_backends(backend)
    checkpoint = tiny.write_checkpoint(geometry, tmp_path / "checkpoint")
    keys = [f"model.source={checkpoint}", f"output={tmp_path}/package", f"backend={backend}", f"device={device}"]
    keys += ["dtype=float32"] * (device == "cpu") + ["shapes.images=[512x320]", "shapes.cameras=2"]
    frames = {name: scene(512, 320, seed).astype("uint8") for seed, name in enumerate(("porch", "gate"))}
    with Engine.load(build(read_settings(keys), Progress(quiet=True)).folder) as engine:
        for reused, question in enumerate(("Is it dark?", "Is it wet?")):
            for name, frame in frames.items():
                keyed, exact = (engine.choose(frame, question, ["yes", "no"], camera=one) for one in (name, None))
                assert keyed.reused == reused and keyed.probabilities == pytest.approx(exact.probabilities, abs=0.01)
        assert_stored_tokens_reach_the_exact_answer(engine, 0.05)
