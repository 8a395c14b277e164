"""The fused linear layer for a few rows, against its definition in PyTorch."""

import pytest
import torch

from compile.models.operators import Norm, Operators
from tests.support.triton_interpreter import ForOrin, project

linear = pytest.importorskip("compile.backends.kernels.linear")
generation = pytest.importorskip("compile.backends.gpu_generation")
KINDS = {"qkv": (True, False, False), "gate_up": (True, True, False), "down": (False, False, True)}


def layer(kind, rows, outputs, inputs, dtype=torch.float32):
    normed, gated, added = KINDS[kind]
    torch.manual_seed(rows)
    x, gain, residual = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (inputs,), (rows, outputs)))
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    return x, weight, gain if normed else None, 1e-6, gated, residual if added else None


def defined(x, weight, gain, eps, gated, residual):
    return Operators().project(x.float(), weight.float(), None if gain is None else Norm(gain, eps), gated, residual)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 32, 128), (1, 37, 72), (3, 37, 72), (16, 32, 128)])
def test_it_gives_the_defined_result_at_even_and_ragged_sizes(run, kind, rows, outputs, inputs):
    arguments = layer(kind, rows, outputs, inputs)
    tiling = generation.linear_tiling(rows, arguments[1], arguments[4], 8)
    torch.testing.assert_close(run(project, *arguments, tiling), defined(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_outlier_with_a_large_gain_does_not_overflow_float16(run, rows):
    x, weight, gain, *rest = layer("qkv", rows, 16, 64, torch.float16)
    x[:, 3], gain[3] = 30000, 20
    found = run(project, x, weight, gain, *rest, generation.linear_tiling(rows, weight, False, 8))
    torch.testing.assert_close(found.float(), defined(x, weight, gain, *rest), atol=0.02, rtol=0.005)


@pytest.mark.parametrize(("rows", "kernel"), [(1, "one_row"), (8, "few_rows")])
def test_it_compiles_for_an_orin_within_its_shared_memory(rows, kernel):
    arguments = layer("gate_up", rows, 3072, 1024, torch.float16)
    tiling = generation.linear_tiling(rows, arguments[1], True, 8)
    assert linear.launch(ForOrin(getattr(linear, kernel)), *arguments, tiling).shape == (rows, 3072)
