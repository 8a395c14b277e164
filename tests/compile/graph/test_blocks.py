from fractions import Fraction

import pytest
import torch
from torch import nn

from compile.graph.blocks import Recorder, block
from runtime.package.manifest import Call


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.empty(4, 4)), nn.Parameter(torch.empty(4))

    @block("layer", main=True)
    def forward(self, x):
        return x @ self.weight


@pytest.fixture
def model():
    with torch.device("meta"):
        return nn.Sequential(Layer(), Layer())


def record(recorder, forward, size, *variant):
    return recorder.record("any", size, lambda: {"y": forward(recorder.input("x", "float32", size, 4))}, *variant)


def test_a_program_lists_each_call_with_the_weights_that_it_reads(model):
    program = record(Recorder(model), model, 8)
    assert program.calls == (Call("layer", ("x", "0.weight"), ("%1",)), Call("layer", ("%1", "1.weight"), ("y",)))
    assert {name: spec.shape for name, spec in program.values.items()} == dict.fromkeys(["x", "%1", "y"], (8, 4))


@pytest.mark.parametrize(
    "between",
    [lambda x: x.add(1), torch.relu, lambda x: x[:2], lambda x: x.half(), lambda x: x.mul_(2), lambda x: x.view(-1, 4)],
    ids=["add", "function", "slice", "cast", "in-place", "view"],
)
def test_an_operator_between_blocks_is_refused(model, between):
    with pytest.raises(RuntimeError, match="between blocks"):
        record(Recorder(model), lambda x: model[1](between(model[0](x))), 8)


def test_so_is_one_written_as_a_symbol(model):
    with pytest.raises(RuntimeError, match="between blocks"):
        record(Recorder(model), lambda x: model[1](x + model[0](x)), 8)


def test_reading_a_shape_between_blocks_is_allowed(model):
    assert len(record(Recorder(model), lambda x: model(x) if x.shape[0] > 4 else model[0](x), 8).calls) == 2


def test_lengths_share_a_block_unless_the_program_is_a_variant(model):
    recorder = Recorder(model)
    for size, variant in [(32, ""), (8, ""), (16, "at_16")]:
        record(recorder, model, size, variant)
    assert {name: found.varying() for name, found in recorder.blocks.items()} == {
        "layer": [[0], []],
        "layer_at_16": [[], []],
    }


def test_an_exported_block_takes_its_weights_as_inputs_at_any_length_between(model):
    recorder = Recorder(model)
    for size in (8, 32):
        record(recorder, model, size)
    exported = recorder.blocks["layer"].export("cpu")
    x, weight = torch.arange(44.0).view(11, 4), torch.arange(16.0).view(4, 4)
    assert not exported.state_dict
    assert torch.equal(exported.module()(x, weight)[0], x @ weight)


@pytest.mark.parametrize(
    "compute", [lambda x: x.T, lambda x: x.sum(0), lambda x: x.flatten(), lambda x: x[1:], lambda x: x @ x.T]
)
def test_a_blocks_result_has_its_true_shape_at_every_length(compute):
    class Module(nn.Module):
        @block("any")
        def forward(self, x):
            return compute(x)

    recorder = Recorder(module := Module())
    for size in (2, 4, 9, 16, 3):
        assert record(recorder, module, size).values["y"].shape == compute(torch.empty(size, 4)).shape


def test_a_main_block_is_tuned_where_its_programs_say_whatever_its_name(model):
    recorder = Recorder(model)
    for size in range(2, 8):
        record(recorder, model, size, "keyed")
        record(recorder, model, size, "early", Fraction(1, 3))
    assert {name: found.typical()[0].shape[0] for name, found in recorder.blocks.items()} == {
        "layer_keyed": 6,
        "layer_early": 4,
    }
