"""The kernels that read a stored matrix, in every format, against PyTorch on the plain weights that it stands for."""

import pytest
import torch

from compile.config.buckets import FEW_ROWS
from tests.support.layers import defined, layer, matrix
from tests.support.triton_interpreter import ForOrin, dequantize, multiply, project

linear = pytest.importorskip("compile.backends.kernels.linear")
matmul = pytest.importorskip("compile.backends.kernels.matmul")
quantized = pytest.importorskip("compile.backends.kernels.quantized")
# The kind, the group, and outputs and inputs that fill no tile evenly where the format allows.
FORMATS = [
    ("plain", 1, 37, 72),
    ("int8", 32, 21, 96),
    ("int4", 32, 21, 96),
    ("int4", 128, 32, 512),
    ("fp8", 128, 128, 256),
    ("fp8_rows", 32, 21, 96),
]
BOUNDS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("gate_up", torch.float32), ("down", torch.float16)])
def test_the_fused_layer_gives_the_defined_result(run, name, dtype, form, rows):
    arguments, plain = layer(name, rows, *form, dtype)
    found = run(project, *arguments, linear.tilings(rows, form[3], *form[:2], dtype)[-1])
    torch.testing.assert_close(found.float(), defined(arguments, plain), atol=BOUNDS[dtype], rtol=BOUNDS[dtype])


@pytest.mark.parametrize("form", [FORMATS[n] for n in (0, 1, 2, 5)], ids=str)
def test_so_does_the_kernel_that_loads_mma_fragments_itself(run, form):
    arguments, plain = layer("qkv", 3, *form, torch.float16)
    found = run(project, *arguments, [8, 16, 0, 2, 2, 1])
    torch.testing.assert_close(found.float(), defined(arguments, plain), atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("gate_up", 11, torch.float16),
        ("down", 1, torch.float16),
        ("qkv", 7, torch.bfloat16),
        ("qkv", 1, torch.bfloat16),
    ],
)
def test_so_does_every_tiling_that_a_build_may_choose(form, name, rows, dtype):
    arguments, plain = layer(name, rows, *form, dtype)
    moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
    for tiling in linear.tilings(rows, form[3], *form[:2], dtype):
        found = project(*moved, tiling).float().cpu()
        torch.testing.assert_close(found, defined(arguments, plain), atol=BOUNDS[dtype], rtol=0.01)


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("form", FORMATS[::2], ids=str)
def test_an_fp32_result_is_not_rounded_to_the_inputs_type(run, form, rows):
    """Rounded to FP16, it would be up to 2 ** -11 off."""
    held, _ = matrix(*form, torch.float16)
    plain = held[0] if form[0] == "plain" else run(dequantize, *held, torch.float32 if rows == 1 else torch.float16)
    x = torch.randn(rows, form[3]).half()
    if rows > FEW_ROWS:
        found = run(multiply, x, *held, None, "none", None, matmul.tilings(rows, *form[:2], x.dtype)[-1], True)
    else:
        tiling = linear.tilings(rows, form[3], *form[:2], x.dtype)[-1]
        found = run(project, x, *held, None, 0.0, False, None, tiling, True)
    torch.testing.assert_close(found, x.float() @ plain.float().T, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_outlier_with_a_large_gain_does_not_overflow_float16(run, rows):
    arguments, plain = layer("qkv", rows, "plain", 1, 16, 64, torch.float16)
    arguments[0][:, 3], arguments[5][3] = 30000, 20
    found = run(project, *arguments, linear.tilings(rows, 64, "plain", 1, torch.float16)[-1])
    torch.testing.assert_close(found.float(), defined(arguments, plain), atol=0.02, rtol=0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("form", FORMATS[1:], ids=str)
def test_dequantizing_gives_the_plain_weights(run, form, dtype):
    held, plain = matrix(*form, dtype)
    torch.testing.assert_close(run(dequantize, *held, dtype).float(), plain, atol=1e-7, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", quantized.KINDS)
def test_every_format_compiles_for_an_orin_within_its_shared_memory(kind):
    for rows in (1, 8):
        arguments, plain = layer("gate_up", rows, kind, 128, 128, 1024, torch.float16)
        tilings = linear.tilings(rows, 1024, kind, 128, torch.float16)
        for tiling in [tilings[-1], tilings[1]] if rows > 1 else tilings[-1:]:
            assert linear.launch(ForOrin, *arguments, tiling).shape == (rows, 128)
    if kind != "plain":
        assert (
            quantized.launch_dequantize(ForOrin(quantized.dequantize_kernel), *arguments[1:5], torch.float16).shape
            == plain.shape
        )
