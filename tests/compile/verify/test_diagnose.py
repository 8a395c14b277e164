import itertools
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from compile.config.overrides import read_settings
from compile.planner import make_plan
from compile.verify.diagnose import diagnose
from compile.verify.pictures import draw_picture
from compile.verify.verdict import Case, ReferenceOutputs
from runtime.core.protocol import Job, Query
from runtime.device import executor
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package
from tests.support import faults, tiny


@pytest.fixture(scope="module")
def examine(qwen_checkpoint, qwen_package, tmp_path_factory):
    plan = make_plan(read_settings(tiny.DEFAULTS), qwen_checkpoint, tmp_path_factory.mktemp("work"))
    tiles, (prompt,) = Prompter(Package.open(qwen_package)).build([[Message("user", (draw_picture(512, 320), "?"))]])
    return lambda: diagnose(
        replace(plan, package=qwen_package), ReferenceOutputs([Case(Job(tiles, [Query(prompt)]), [])], {})
    )


@pytest.fixture
def plant(monkeypatch):
    """Passes a block's inputs and outputs through `fault`, from one of its calls on."""

    def planted(block, fault, first_call=0):
        calls = itertools.count()

        def call(run, inputs):
            return fault(inputs, run(inputs)) if next(calls) >= first_call else run(inputs)

        faults.plant(monkeypatch, block, call)

    return planted


def test_correct_kernels_do_not_diverge_and_the_model_is_never_loaded_whole(examine):
    with mock.patch.object(executor, "load_weights", wraps=executor.load_weights) as load:
        assert examine() is None
    assert not load.call_args.args[2]


@pytest.mark.parametrize("layer", [0, 2])
def test_the_first_wrong_call_is_named_with_its_layer(examine, plant, layer):
    plant("text_layer", lambda _, outputs: [x * 1.001 for x in outputs], layer)
    plant("text_finish", lambda _, outputs: [x * 2 for x in outputs])
    found = examine()
    assert found.block.startswith("text_layer") and found.place == f"{found.block}, at layer {layer}"
    assert "relative error is 0.001" in found.cause and not found.overflow


def test_a_kernel_that_alone_gives_nan_is_at_fault_and_the_type_is_not(examine, plant):
    plant("vision_merger", lambda _, outputs: [x * torch.nan for x in outputs])
    found = examine()
    assert found.block.startswith("vision_merger") and not found.overflow


def test_a_kernel_that_writes_over_its_input_is_judged_on_the_original(examine, plant):
    plant("text_inject", lambda inputs, outputs: [inputs[0].mul_(2)])
    assert examine().block.startswith("text_inject")


def test_a_kernel_that_cannot_launch_is_named(examine, plant):
    def refuse(*_):
        raise RuntimeError("no kernel image")

    plant("vision_embed", refuse)
    found = examine()
    assert found.block.startswith("vision_embed") and "does not run (no kernel image)" in found.cause


def test_a_kernel_that_runs_out_of_memory_is_not_at_fault(examine, plant):
    plant("vision_embed", mock.Mock(side_effect=RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")))
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        examine()
