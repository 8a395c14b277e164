"""What each type's bound catches, and how near FP16's limit a build says that the activations come."""

import functools
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from compile import steps
from compile.pipeline import report
from compile.verify.running import check
from compile.verify.verdict import Position, bounds, distance, mean_error
from tests.support import tiny
from tests.support.faults import plant


@pytest.fixture(scope="module")
def build(qwen_checkpoint, tmp_path_factory):
    """A type's package, and a function that verifies it again."""

    @functools.cache
    def run(dtype):
        with mock.patch.object(steps, "check", wraps=steps.check) as spy:
            built = tiny.build_inline(qwen_checkpoint, tmp_path_factory.mktemp(dtype) / "package", f"dtype={dtype}")
        plan, expected = spy.call_args.args
        return built, lambda: check(replace(plan, package=built.folder), expected)

    return run


def with_input(index, change):
    return lambda run, inputs: run([change(x) if n == index else x for n, x in enumerate(inputs)])


def scaled(factor):
    """What a layer adds to the residual stream is off by this factor."""
    return lambda run, inputs: [(inputs[0] + (x.float() - inputs[0]) * factor).to(x.dtype) for x in run(inputs)]


def rounded(run, inputs):
    return [x.bfloat16().to(x.dtype) for x in run(inputs)]


def shifted(run, inputs):
    return [x + 0.05 for x in run(inputs)]


GROSS = {
    "no DeepStack": ("text_inject", lambda _, inputs: [inputs[0].clone()]),
    "no M-RoPE": ("text_embed", with_input(1, lambda positions: positions[:, [0, 0, 0]])),
    "a tree's branches see each other": ("text_layer-2", with_input(3, lambda end: end * 0 + len(end))),
    "a cached prefix lacks a token": ("text_layer-2", with_input(6, lambda length: (length - 1).clamp(min=0))),
    "the position grid is a patch off": ("vision_grid", with_input(1, lambda corner: corner + 1)),
    "padding is attended to": ("vision_block.", with_input(1, lambda patches: patches + 64)),
    "text layers are 5% off": ("text_layer", scaled(1.05)),
    "log-probabilities are not normalized": ("text_finish", shifted),
}
# These are within BF16's own rounding.
FINE = {
    "text layers are 1% off": ("text_layer", scaled(1.01)),
    "vision blocks are 2% off": ("vision_block", scaled(1.02)),
    "every block rounds to BF16": ("", rounded),
}
FINEST = {"text layers are 0.1% off": ("text_layer", scaled(1.001))}
CAUGHT = {"float16": GROSS | FINE, "bfloat16": GROSS, "float32": FINE | FINEST}


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        pytest.param(dtype, fault, marks=[] if dtype == "float16" and fault in FINE else [pytest.mark.slow])
        for dtype, faults in CAUGHT.items()
        for fault in faults
    ],
)
def test_a_planted_fault_fails_its_types_bound(build, monkeypatch, dtype, fault):
    _, verify = build(dtype)
    plant(monkeypatch, *CAUGHT[dtype][fault])
    assert not verify().passed


def test_a_correct_float16_package_has_room_for_twice_its_error(build):
    verdict = build("float16")[0].verdict
    assert 2 * verdict.error < verdict.bound and 2 * verdict.worst_error < verdict.worst_bound


@pytest.mark.parametrize(("backend", "measured"), [("inductor", 0.004), ("tensorrt", 0.013)])
def test_float16s_bound_admits_what_an_h200_measured_and_is_at_most_half_of_bfloat16s(backend, measured):
    rows = [Position(np.zeros(0), np.zeros(0), 0.032)]
    half, brain = (bounds(rows, dtype, {backend})[0] for dtype in ("float16", "bfloat16"))
    assert 1.5 * measured < half <= brain / 2


def test_a_position_counts_once_however_many_rows_of_a_batch_ask_for_it():
    batched, alone = (Position(np.zeros(0), np.zeros(0), 0.0) for _ in range(2))
    assert mean_error({batched: [0.25, 0.75] * 128, alone: [0.1]}) == pytest.approx(0.3)


def test_one_position_that_rounding_moves_far_fails_no_correct_bfloat16_package():
    """On SmolVLM-256M, a position that erred by 0.09 in one run erred by 0.33 in another, where most err by 0.05."""
    theirs, ours = ([0.05] * 38 + last for last in ([0.12, 0.09], [0.12, 0.33]))
    rows = [Position(np.zeros(0), np.zeros(0), error) for error in theirs]
    bound, worst_bound = bounds(rows, "bfloat16", {"eager"})
    assert mean_error({row: [error] for row, error in zip(rows, ours, strict=True)}) < bound and max(ours) < worst_bound


def test_one_tokens_error_counts_once_and_a_shift_of_all_counts_in_full():
    logits = torch.cat([torch.tensor([8.0]), torch.zeros(255)]).double()
    truth, moved = (x.log_softmax(0).numpy() for x in (logits, logits + 0.16 * (logits > 0)))
    assert distance(moved, truth) == pytest.approx(0.01, rel=0.01) and distance(truth + 0.1, truth) == pytest.approx(
        0.1
    )


def test_the_report_says_how_near_fp16s_limit_the_activations_come(build):
    built = build("float16")[0]
    assert "under 1% of FP16's limit" in report(built) and "bfloat16" not in report(built)
    assert json.loads((built.folder / "verification.json").read_text())["verdict"]["peak"]["value"] > 1


def test_activations_near_the_limit_are_a_warning_that_names_bfloat16(qwen_checkpoint, tmp_path):
    checkpoint = shutil.copytree(qwen_checkpoint, tmp_path / "checkpoint")
    weights, mlp = load_file(checkpoint / "000.safetensors"), "model.visual.blocks.2.mlp"
    weights[f"{mlp}.linear_fc1.bias"][0], weights[f"{mlp}.linear_fc2.weight"][:, 0] = 40960, 0
    save_file(weights, checkpoint / "new", {"format": "pt"})
    (checkpoint / "new").replace(checkpoint / "000.safetensors")
    built = tiny.build_inline(checkpoint, tmp_path / "package", "dtype=float16")
    assert built.verdict.peak.value == pytest.approx(40960, abs=20)
    assert re.search(rf"WARNING: .* in {mlp}\.linear_fc., which is 63% .* dtype=bfloat16", report(built))
