"""Random linear layers in every stored format, and their results by PyTorch on the plain weights."""

import torch

from compile.config.plan import Scheme
from compile.graph.operators import Dense, Norm, Operators
from compile.weights.matrices import Codes, IntMatrix

LAYERS = {"qkv": (True, False, False), "gate_up": (True, True, False), "down": (False, False, True)}


def matrix(kind, group, outputs, inputs, dtype):
    """What is stored, and the plain weights."""
    if kind == "plain":
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        return (weight, None, kind, group), weight.float()
    if kind.startswith("fp8"):
        height, width = (group, group) if kind == "fp8" else (1, inputs)
        codes = (torch.randn(outputs, inputs) * 10 ** (4 * torch.rand(outputs, inputs) - 2)).to(torch.float8_e4m3fn)
        scales = (1 + torch.rand(outputs // height, inputs // width)) / 40 / inputs**0.5
        return (codes.view(torch.uint8), scales, kind, group), codes.float() * scales.kron(torch.ones(height, width))
    top, shape = 2 ** int(kind[3:]), (outputs, inputs // group)
    codes, zeros = torch.randint(top, (outputs, inputs), dtype=torch.uint8), torch.randint(top + 1, shape).int()
    scales = ((1 + torch.rand(shape)) / top / inputs**0.5).half().float()
    encoded = IntMatrix(inputs, [outputs], Scheme("gptq", int(kind[3:]), group)).encode(Codes(codes, scales, zeros))
    plain = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    return (encoded["codes"], encoded["scales"], kind, group), plain


def layer(name, rows, kind, group, outputs, inputs, dtype):
    normed, gated, added = LAYERS[name]
    torch.manual_seed(rows)
    x, gain, residual = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (inputs,), (rows, outputs)))
    held, plain = matrix(kind, group, outputs * (1 + gated), inputs, dtype)
    return [x, *held, gain if normed else None, 1e-6, gated, residual if added else None], plain


def defined(arguments, plain):
    x, *_, gain, eps, gated, residual = arguments
    dense = Dense(plain.shape[1], len(plain), weight=plain)
    return Operators().project(x.float(), dense, None if gain is None else Norm(gain, eps), gated, residual)
