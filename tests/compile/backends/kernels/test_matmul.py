"""The Triton matrix product against PyTorch's. Without a GPU, Triton's interpreter runs it."""

import pytest
import torch
from torch.nn import functional

from tests.support import triton_interpreter
from tests.support.layers import matrix

matmul = pytest.importorskip("compile.backends.kernels.matmul")

SMALL = [16, 32, 32, 4, 2]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(16, 32, 64), (150, 40, 72), (1, 80, 20)])
@pytest.mark.parametrize("activation", matmul.ACTIVATIONS)
def test_the_epilogue_follows_the_product_at_any_size(run, rows, outputs, inputs, activation):
    gated = activation == "swiglu"
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    weight, bias = torch.randn(outputs << gated, inputs) / 4, torch.randn(outputs << gated)
    y = functional.linear(x, weight, bias)
    if activation != "none":
        y = functional.silu(y[:, :outputs]) * y[:, outputs:] if gated else functional.gelu(y, approximate="tanh")
    found = run(triton_interpreter.multiply, x, weight, None, "plain", 1, bias, activation, residual, SMALL)
    torch.testing.assert_close(found, y + residual, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="our kernels use no TMA there")
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(144, 128, 128), (81, 72, 40), (9, 136, 64)])
@pytest.mark.parametrize("activation", matmul.ACTIVATIONS)
def test_the_persistent_kernel_covers_whole_tiles_overhangs_and_a_tail(run, rows, outputs, inputs, activation):
    gated = activation == "swiglu"
    shapes = [(rows, inputs), (outputs << gated, inputs), (outputs << gated,), (rows, outputs)]
    x, weight, bias, residual = (torch.randn(shape).half() / 2 for shape in shapes)
    y = functional.linear(x.float(), weight.float(), bias.float())
    if activation != "none":
        y = functional.silu(y[:, :outputs]) * y[:, outputs:] if gated else functional.gelu(y, approximate="tanh")
    found = run(triton_interpreter.multiply_with_tma, x, weight, bias, activation, residual, [64, 64, 32, 4, 3, 3])
    torch.testing.assert_close(found.float(), y + residual, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "group"), [("int8", 128), ("int4", 32), ("int4", 128), ("fp8", 128), ("fp8_rows", 64)]
)
def test_quantized_weights_multiply_as_their_values_do(run, kind, group):
    (codes, scales, *_), values = matrix(kind, group, 256, 256, torch.float16)
    x = torch.randn(40, 256)
    gate, up = functional.linear(x, values).chunk(2, 1)
    tiling = matmul.tilings(40, kind, group, torch.float16)[0]
    found = run(triton_interpreter.multiply, x.half(), codes, scales, kind, group, None, "swiglu", None, tiling)
    expected = functional.silu(gate) * up
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("kind", ["plain", "int8", "int4", "fp8"])
def test_the_last_tiling_compiles_for_an_orin_within_its_shared_memory(kind):
    x, group = torch.empty(256, 256, dtype=torch.float16), 1 if kind == "plain" else 128
    weight, scales = matrix(kind, group, 256, 256, x.dtype)[0][:2]
    for_orin, tiling = triton_interpreter.ForOrin(matmul.kernel), matmul.tilings(256, kind, group, x.dtype)[-1]
    assert matmul.launch(for_orin, x, weight, scales, kind, group, x[0], "swiglu", x, tiling).shape == (256, 128)
