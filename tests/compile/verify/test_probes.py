import contextlib
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from compile.config import buckets
from compile.config.overrides import read_settings
from compile.planner import make_plan
from compile.verify import probes, reference
from compile.verify.probes import list_frames
from compile.verify.running import Runner
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package
from tests.support import tiny


@pytest.mark.parametrize(
    ("fixture", "keys"), [("qwen_package", ()), ("chat_package", tiny.CHAT)], ids=["score", "chat"]
)
def test_a_gpus_probes_reach_every_program_and_compare_only_text_after_the_picture(
    request, qwen_checkpoint, tmp_path, monkeypatch, fixture, keys
):
    package = Package.open(request.getfixturevalue(fixture))
    monkeypatch.setattr(buckets, "MIN_CHUNK", 512)
    monkeypatch.setattr(probes, "sizes_to_probe", lambda _, sizes, *__: list(sizes))
    plan = replace(make_plan(read_settings([*tiny.DEFAULTS, *keys]), qwen_checkpoint, tmp_path), package=package.folder)
    flat = mock.Mock(embeds=False, logprobs=lambda tiles, prompt, rows, key: np.zeros((len(rows), 256)))
    with contextlib.closing(Runner(package, (prompter := Prompter(package)).tokenizer)) as runner:
        monkeypatch.setattr(runner.executor, "launch", launch := mock.Mock(wraps=runner.executor.launch))
        positions = set()
        for probe in probes.make_probes(plan, prompter):
            shortest = min(length for one in probe.requests for length in one.lengths)
            assert (probe.prompt.features[shortest - 1 :] < 0).all()
            for case in reference._cases(probe, flat, None, plan.settings.generates):
                runner.run_case(case)
                positions.update(case.rows)
    assert len(positions) >= 64
    launched = {(call.args[0].kind, call.args[0].size) for call in launch.call_args_list}
    assert launched == {(program.kind, program.size) for program in package.manifest.programs}


def test_frames_come_in_a_file_managers_order_and_may_be_jfif(tmp_path):
    frames = [tmp_path / name for name in ("frame2.jpg", "frame3.jfif", "frame10.jpg")]
    for frame in frames:
        frame.touch()
    assert list_frames(str(tmp_path)) == frames
