"""Products on FP8 tensor cores, against PyTorch on the values that the codes stand for."""

import pytest
import torch

from compile.graph.operators import rms_norm
from compile.weights import matrices
from tests.support.layers import defined, layer
from tests.support.triton_interpreter import multiply_fp8

fp8 = pytest.importorskip("compile.backends.kernels.fp8")


@pytest.fixture(autouse=True)
def _needs_fp8(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no FP8 arithmetic.")


def rounded_layer(name, rows, kind):
    arguments, plain = layer(name, rows, kind, 128, 256, 512, torch.float16)
    codes, scales = matrices.quantize_fp8(arguments[0])
    arguments[0], arguments[5] = matrices.fake_quantize_fp8(arguments[0].float()), None
    operands = [codes, scales.T.contiguous(), arguments[1].view(codes.dtype), arguments[2]]
    return [*operands, *arguments[7:], torch.float16], defined(arguments, plain)


def assert_defined(found, scales, expected):
    if found.dtype == torch.float16:
        torch.testing.assert_close(found.float().cpu(), expected, atol=0.01, rtol=0.01)
        return
    torch.testing.assert_close(scales.T.cpu(), matrices.quantize_fp8(expected)[1], atol=0, rtol=5e-3)
    values = found.float() * scales.T.repeat_interleave(128, 1)
    torch.testing.assert_close(values.cpu(), expected, atol=0.01, rtol=2**-4 + 0.01)  # Half a step of E4M3.


@pytest.mark.parametrize("kind", ["fp8", "fp8_rows"])
@pytest.mark.parametrize(("name", "blocks"), [("gate_up", 2), ("down", 2), ("qkv", 1)])
def test_it_gives_the_product_of_the_rounded_activations(run, kind, name, blocks):
    arguments, expected = rounded_layer(name, 70, kind)
    assert_defined(*run(multiply_fp8, *arguments, [64, blocks, 4, 2, 0]), expected)


def test_a_block_with_a_scale_of_zero_adds_nothing(run):
    arguments, _ = rounded_layer("qkv", 64, "fp8")
    arguments[3][:, 1] = 0
    x = arguments[0].float() * arguments[1].T.repeat_interleave(128, 1)
    expected = x @ (arguments[2].float() * arguments[3].kron(torch.ones(128, 128))).T
    assert_defined(*run(multiply_fp8, *arguments, [64, 1, 4, 2, 0]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), [("gate_up", "fp8"), ("down", "fp8_rows")])
def test_so_does_every_tiling_that_a_build_may_choose(name, kind):
    arguments, expected = rounded_layer(name, 300, kind)
    moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
    for tiling in fp8.tilings(256, name == "gate_up", 1):
        assert_defined(*fp8.matmul(*moved, tiling), expected)


@pytest.mark.gpu
def test_so_does_cublas():
    if torch.cuda.get_device_capability() != (9, 0) or torch.__version__ < "2.11":
        pytest.skip("cuBLAS takes block scales on SM 9.0 alone, and not through every torch.")
    arguments, expected = rounded_layer("qkv", 100, "fp8")
    assert_defined(fp8.matmul_cublas(*(x.cuda() for x in arguments[:4]), torch.float16), None, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("normed", "gated"), [(False, False), (True, False), (False, True)])
def test_activations_are_rounded_as_defined_after_their_norm_or_gate(normed, gated):
    x, gain = torch.randn(9, 2560 * (1 + gated), device="cuda"), torch.randn(2560, device="cuda")
    exact = rms_norm(x, gain, 1e-6) if normed else torch.nn.functional.silu(x[:, :2560]) * x[:, 2560:] if gated else x
    codes, scales = fp8.quantize(x, gain if normed else None, 1e-6, gated)
    expected = matrices.quantize_fp8(exact)
    torch.testing.assert_close(scales.T, expected[1])
    assert (codes.float() != expected[0].float()).float().mean() < 1e-3  # Those on the edge between two codes.
