"""The kernel for one token, against PyTorch on the plain weights. Without a GPU, its PTX is emulated."""

import pytest
import torch

from tests.support.layers import defined, layer
from tests.support.triton_interpreter import ForOrin, project_one_token

gemv = pytest.importorskip("compile.backends.kernels.gemv")
# Rows of five chunks, which no step divides, and outputs that overhang a tile.
FORMATS = [("plain", 1, 20, 160), ("int8", 64, 20, 320), ("int4", 128, 20, 640), ("fp8_rows", 64, 20, 320)]
# Several tiles to a program and several steps to a tile, so that the ring turns. Then everything at once.
TILINGS = {"gate_up": [16, 2, 2, 2, 0, 2, 0], "down": [8, 2, 2, 3, 0, 2, 0], "qkv": [16, 5, 1, 1, 0, 9, 1]}


def assert_defined(found, arguments, plain):
    torch.testing.assert_close(found.float().cpu(), defined(arguments, plain), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *zip(["qkv", "down", "gate_up", "gate_up"], FORMATS, strict=True),
        ("down", FORMATS[2]),
        ("qkv", ("fp8", 128, 128, 256)),
    ],
    ids=str,
)
def test_it_gives_the_defined_result(run, name, form):
    arguments, plain = layer(name, 1, *form, torch.float16)
    assert_defined(run(project_one_token, *arguments, TILINGS[name]), arguments, plain)


@pytest.mark.parametrize(("size", "outlier", "gain"), [(1, 60000, 400), (1e-3, 1e-3, 0.01)], ids=["huge", "tiny"])
def test_inputs_times_their_gains_neither_overflow_nor_underflow_float16(run, size, outlier, gain):
    arguments, plain = layer("qkv", 1, *FORMATS[0], torch.float16)
    arguments[0] *= size
    arguments[5] *= gain / 4
    arguments[0][:, 3], arguments[5][3] = outlier, gain
    found, expected = run(project_one_token, *arguments, TILINGS["qkv"], True), defined(arguments, plain)
    assert found.dtype == torch.float32 and (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind", "inputs"), [("gate_up", "int4", 2560), ("down", "int8", 9728), ("qkv", "fp8", 1024)]
)
def test_so_does_every_tiling_that_a_build_may_choose(name, kind, inputs):
    arguments, plain = layer(name, 1, kind, 128, 512, inputs, torch.float16)
    moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
    tilings = gemv.tilings(*moved[:2], kind, 128, name != "down", 8)
    assert tilings
    for tiling in tilings:
        assert_defined(project_one_token(*moved, tiling), arguments, plain)


@pytest.mark.parametrize(("kind", "group", "inputs"), [("int4", 64, 1024), ("int8", 32, 1024), ("plain", 1, 72)])
def test_it_is_no_candidate_where_a_chunk_would_cross_a_group_or_a_rows_end(kind, group, inputs):
    (x, weight, *_), _ = layer("down", 1, kind, group, 16, inputs, torch.float16)
    assert gemv.tilings(x, weight, kind, group, False, 8) == []


def test_it_compiles_for_an_orin():
    arguments, _ = layer("gate_up", 1, "int4", 128, 16, 1024, torch.float16)
    tiling = gemv.tilings(*arguments[:2], "int4", 128, True, 8)[0]
    assert gemv.launch(ForOrin(gemv.one_token), *arguments, tiling).shape == (1, 16)
