"""The product of many rows with integer weights, against PyTorch. Without a GPU, its PTX is emulated."""

import pytest
import torch

from tests.support.gpu import pretend_orin
from tests.support.layers import defined, layer
from tests.support.triton_interpreter import ForOrin, multiply_integers

int_matmul = pytest.importorskip("compile.backends.kernels.int_matmul")


def without_norm(name, rows, *form):
    arguments, plain = layer(name, rows, *form, torch.float16)
    arguments[5] = None
    return [*arguments[:5], *arguments[7:]], defined(arguments, plain)


@pytest.mark.parametrize(("kind", "group"), [("int8", 64), ("int4", 32), ("int4", 64)])
@pytest.mark.parametrize(("name", "splits"), [("gate_up", 1), ("down", 1), ("qkv", 2)])
def test_it_gives_the_defined_result(run, kind, group, name, splits):
    arguments, expected = without_norm(name, 21, kind, group, 40, 192)
    found = run(multiply_integers, *arguments, [16, 64, 32, 4, 2, 0, splits]).view(splits, 21, 40).sum(0)
    torch.testing.assert_close(found.float(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind", "rows"), [("gate_up", "int4", 300), ("down", "int8", 300), ("down", "int4", 17)]
)
def test_so_does_every_tiling_that_a_build_may_choose(name, kind, rows):
    arguments, expected = without_norm(name, rows, kind, 128, 208, 640)
    moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
    for tiling in int_matmul.tilings(moved[0], len(moved[1]), kind, 128, name == "gate_up", 3 if rows > 128 else 132):
        found = int_matmul.matmul(*moved, tiling, False)
        torch.testing.assert_close(found.float().cpu(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.gpu
def test_no_product_reads_weights_that_the_next_step_is_overwriting():
    """That race shows only on a full GPU."""
    arguments, expected = without_norm("gate_up", 128, "int4", 128, 9728, 2560)
    moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
    found = int_matmul.matmul(*moved, [128, 128, 64, 4, 3, 0, 1], False)
    torch.testing.assert_close(found.float().cpu(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_it_compiles_for_an_orin_within_its_shared_memory(kind, monkeypatch):
    pretend_orin(monkeypatch)
    arguments, expected = without_norm("down", 256, kind, 128, 128, 1024)
    tiling = int_matmul.tilings(arguments[0], 128, kind, 128, True, 8)[0]
    assert int_matmul.launch(ForOrin(int_matmul.int_matmul_kernel), *arguments, tiling).shape == expected.shape
