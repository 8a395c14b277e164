"""The C++ for a single row, compiled once for every format, against PyTorch on the expanded weights."""

import pytest
import torch
from torch import nn

from compile.backends import inductor
from compile.formats.cpu_int4 import CpuInt4
from compile.formats.fp8 import Float8
from compile.formats.integers import Integers
from compile.formats.packed import Codes
from compile.formats.scheme import Scheme
from compile.models.layers import Part
from compile.models.matrix import Dense
from compile.tracing.recorder import Recorder, block
from runtime.backends.inductor import load

OUTPUTS, INPUTS = 256, 384


def packed(kind, bits, group):
    """The matrix, and the weights that its codes stand for."""
    shape = (OUTPUTS, INPUTS // group)
    codes, zeros = torch.randint(2**bits, (OUTPUTS, INPUTS), dtype=torch.uint8), torch.randint(2**bits, shape).int()
    scales = 2.0 ** torch.randint(-9, -5, shape)
    matrix = kind(INPUTS, [OUTPUTS], Scheme("gptq", bits, group))
    matrix.load_state_dict(matrix.encode(Codes(codes, scales, zeros)))
    return matrix, (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)


def float8():
    """With every code but the two for NaN."""
    matrix, codes = Float8(INPUTS, [OUTPUTS], Scheme("fp8", 8, 128)), torch.randint(256, (OUTPUTS, INPUTS)).byte()
    codes[codes % 128 == 127] = 0
    codes[::2] &= 0x8F  # In these rows, nothing large hides the smallest.
    matrix.load_state_dict({"codes": codes, "scales": 1 + torch.rand(OUTPUTS // 128, INPUTS // 128)})
    return matrix, codes.view(torch.float8_e4m3fn).float() * matrix.scales.kron(torch.ones(128, 128))


class Products(Part):
    def __init__(self, matrices):
        super().__init__()
        self.matrices = nn.ModuleList(matrices)

    @block("text_products")
    def forward(self, x):
        return [self.ops.multiply(x, matrix) for matrix in self.matrices]


def test_every_format_gives_the_product_of_its_weights(tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(OUTPUTS, INPUTS), torch.randn(1, INPUTS).bfloat16().float()
    cases = [(Dense(INPUTS, OUTPUTS, weight=nn.Parameter(w)), w.float()) for w in (weight, weight.bfloat16())]
    cases += [float8(), *(packed(Integers, *form) for form in [(8, 32), (8, 128), (4, 64)])]
    cases += [packed(CpuInt4, 4, group) for group in (32, 128)]
    model = Products([matrix for matrix, _ in cases]).requires_grad_(False)
    weights = dict(model.named_parameters())
    model.to_empty(device="meta")
    recorder = Recorder(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dense, "multiply", lambda self, x, _: x @ self.weight.float().T)  # Types differ in this block.
        recorder.record("products", 1, lambda: dict(enumerate(model(recorder.input("x", "float32", 1, INPUTS)))))
    inductor.lower(traced := recorder.blocks["text_products"], "cpu", tmp_path / "products.pt2")
    found = load(tmp_path / "products.pt2", "cpu")([x, *(weights[name].data for name in traced.weights)])
    for y, (matrix, plain) in zip(found, cases, strict=True):
        rounds = isinstance(matrix, CpuInt4) and matrix.layout != (32, False)  # PyTorch's kernel gives BF16.
        assert ((y[0] - plain @ x[0]).abs() <= (4e-3 if rounds else 1e-5) * (plain.abs() @ x[0].abs())).all()
