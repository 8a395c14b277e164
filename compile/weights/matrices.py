"""Quantized matrices as a package stores them. Every checkpoint format is converted to one of these layouts.

docs/package.md gives the layouts byte by byte.
"""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from compile.config.buckets import FEW_ROWS
from compile.config.plan import Scheme
from compile.graph.operators import Matrix, Operators, refine_largest
from runtime.errors import StillframeError

# The most weights that are dequantized at a time.
SLICE = 32 << 20
# A slice's rows begin at a multiple of this, which suits every layout's blocks.
ROW_BLOCK = 128


class Codes(NamedTuple):
    """A matrix as `scales × (codes − zeros)`, with one scale for each group of neighbouring inputs."""

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # int32 [outputs, groups]

    @staticmethod
    def join(parts: Sequence["Codes"]) -> "Codes":
        return Codes(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def stored(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class QuantizedMatrix(Matrix):
    """Stays quantized in memory. A backend with no kernel for it dequantizes one slice at a time."""

    codes: Tensor
    scales: Tensor

    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, *parts)
        self.scheme = scheme

    @abstractmethod
    def encode(self, codes: Codes) -> dict[str, Tensor]:
        """Converts codes to this layout. Returns its parameters, by name."""

    @abstractmethod
    def dequantize(self, rows: slice) -> Tensor:
        """These rows in FP32. They begin at a multiple of `ROW_BLOCK`."""

    def slices(self) -> list[slice]:
        step = max(1, SLICE // self.inputs // ROW_BLOCK) * ROW_BLOCK
        return [slice(first, min(first + step, self.outputs)) for first in range(0, self.outputs, step)]

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return torch.cat([functional.linear(x, self.dequantize(rows).to(x.dtype)) for rows in self.slices()], 1)


class Reordered(Matrix):
    """A matrix whose inputs are stored permuted, as GPTQ's `desc_act` needs."""

    def __init__(self, inner: Matrix) -> None:
        super().__init__(inner.inputs, *inner.parts)
        self.inner, self.order = inner, stored(inner.inputs, dtype=torch.int32)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return ops.project(x.index_select(1, self.order), self.inner)

    def multiply_fp32(self, x: Tensor, ops: Operators) -> Tensor:
        return ops.multiply_fp32(x.index_select(1, self.order), self.inner)


class Stacked(Matrix):
    """A fused matrix whose parts are quantized in different ways, and so take a product each."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        super().__init__(parts[0].inputs, *(part.outputs for part in parts))
        self.part = nn.ModuleList(parts)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return torch.cat([ops.project(x, part) for part in self.part if isinstance(part, Matrix)], 1)


# A scale's word is a float32 whose lowest bits, which a 16-bit scale leaves empty, hold the zero point.
ZERO_MASK = 511
# At four bits, a run of this many bytes holds as many inputs in its low halves, and the next ones in its high halves.
RUN = 8


class IntMatrix(QuantizedMatrix):
    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, parts, scheme)
        self.codes = stored(self.outputs, inputs * scheme.bits // 8, dtype=torch.uint8)
        self.scales = stored(self.outputs, inputs // scheme.group, dtype=torch.int32)

    def encode(self, codes: Codes) -> dict[str, Tensor]:
        values = codes.codes
        if self.scheme.bits == 4:
            runs = values.view(self.outputs, -1, 2, RUN)
            values = (runs[:, :, 0] | runs[:, :, 1] << 4).flatten(1)
        nearest = codes.scales.view(torch.int32) + (ZERO_MASK + 1) // 2
        return {"codes": values, "scales": nearest & ~ZERO_MASK | codes.zeros}

    def dequantize(self, rows: slice) -> Tensor:
        return self._decode(self.codes[rows], self.scales[rows])

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._decode(self.codes.index_select(0, ids), self.scales.index_select(0, ids)).to(dtype)

    def _decode(self, codes: Tensor, words: Tensor) -> Tensor:
        if self.scheme.bits == 4:
            shifts = torch.arange(0, 8, 4, dtype=torch.int32, device=codes.device)
            codes = codes.unflatten(1, (-1, 1, RUN)).int() >> shifts[:, None] & 15
        scales, zeros = (words & ~ZERO_MASK).view(torch.float32), (words & ZERO_MASK).float()
        groups = torch.unflatten(codes.flatten(1), 1, (-1, self.scheme.group)).float()
        return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)


# FP8: E4M3 weights, with one scale for each block of 128 × 128, or for each row.
FP8_BLOCK, FP8_MAX, FP8_DTYPE = 128, 448.0, "float8_e4m3fn"


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Dynamic quantization, as the checkpoints expect: x [..., K] in FP8, and a scale for each 128 values."""
    groups = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / FP8_MAX
    return (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2), scales


def fake_quantize_fp8(x: Tensor) -> Tensor:
    codes, scales = quantize_fp8(x)
    return (torch.unflatten(codes.float(), -1, (-1, FP8_BLOCK)) * scales[..., None]).flatten(-2).to(x.dtype)


class Fp8Matrix(QuantizedMatrix):
    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, parts, scheme)
        self.codes = stored(self.outputs, inputs, dtype=torch.uint8)
        self.block = (1, inputs) if scheme.by_row else (FP8_BLOCK, FP8_BLOCK)
        self.scales = stored(self.outputs // self.block[0], inputs // self.block[1], dtype=torch.float32)

    def encode(self, codes: Codes) -> dict[str, Tensor]:
        return {"codes": codes.codes, "scales": codes.scales}

    def uses_fp8_activations(self, rows: int) -> bool:
        """Whether a product of this many rows runs on FP8 tensor cores."""
        return self.scheme.activations == FP8_DTYPE and rows > FEW_ROWS

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return super().multiply(fake_quantize_fp8(x) if self.uses_fp8_activations(ops.rows(x)) else x, ops)

    def dequantize(self, rows: slice) -> Tensor:
        # Uses integer operations, as compilers for older GPUs have no FP8 type, and a CPU converts it one value at a
        # time.
        codes = self.codes[rows].int()
        exponent, fraction = codes >> 3 & 15, codes & 7
        size = torch.where(exponent == 0, fraction << 1, (fraction | 8) << exponent)
        height, width = self.block
        blocks = torch.where(codes < 128, size, -size).float().view(-1, height, self.inputs // width, width)
        scales = self.scales[rows.start // height : rows.stop // height] * 2.0**-10
        return (blocks * scales[:, None, :, None]).view(-1, self.inputs)


# Private API, torch 2.8 to 2.14: `_convert_weight_to_int4pack_for_cpu`, its layout, and `_weight_int4pack_mm_for_cpu`.
# The outputs must fill the kernel's widest blocks.
CPU_INT4_BLOCK = 64
# The kernel dequantizes the weights again for every four rows, so beyond this it is faster to dequantize them once.
CPU_INT4_MAX_ROWS = 16
_UNKNOWN = "This PyTorch lays out four-bit weights in an unknown way. Use dtype=float32."


@functools.cache
def read_layout() -> tuple[int, bool]:
    """Bytes are [outputs / block, inputs, block / 2]. Returns the block, and whether a byte holds neighbouring rows."""
    # Probed from PyTorch, as the block is four of the CPU's vectors: 64 on AVX-512, and 16 on Arm.
    probe = torch.zeros(CPU_INT4_BLOCK, 32, dtype=torch.int32, device="cpu")
    probe[1, 0], probe[0, 1] = 1, 2
    values: list[int] = torch.ops.aten._convert_weight_to_int4pack_for_cpu(probe, 1).flatten().tolist()
    if 2 not in values:
        raise StillframeError(_UNKNOWN)
    return 2 * values.index(2), values[0] == 1 << 4


class CpuInt4Matrix(QuantizedMatrix):
    """Int4 in the layout of PyTorch's vectorized CPU kernel, which depends on the CPU's instruction set.

    A weight is `scale × (code − 8) + offset`. Both of those are BF16, as the kernel's input and output are.
    """

    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, parts, scheme)
        self.codes = stored(self.outputs, inputs // 2, dtype=torch.uint8)
        self.scales = stored(inputs // scheme.group, self.outputs, 2, dtype=torch.bfloat16)
        self.layout = self._block, self._neighbours = read_layout()

    def encode(self, codes: Codes) -> dict[str, Tensor]:
        convert = torch.ops.aten._convert_weight_to_int4pack_for_cpu
        values = torch.cat([convert(codes.codes[rows].int(), 1) for rows in self.slices()])
        if not torch.equal(self._unpack(values[:CPU_INT4_BLOCK]), codes.codes[:CPU_INT4_BLOCK].int()):
            raise StillframeError(_UNKNOWN)
        scales = codes.scales.bfloat16().float()
        return {"codes": values, "scales": torch.stack([scales.T, (scales * (8 - codes.zeros)).T], 2).bfloat16()}

    def kernel(self, x: Tensor) -> Tensor:
        product = torch.ops.aten._weight_int4pack_mm_for_cpu
        y: Tensor = product(x.bfloat16().contiguous(), self.codes, self.scheme.group, self.scales)
        return y.to(x.dtype)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return self.kernel(x) if ops.rows(x) <= CPU_INT4_MAX_ROWS else super().multiply(x, ops)

    def multiply_fp32(self, x: Tensor, ops: Operators) -> Tensor:
        y = super().multiply_fp32(x, ops)
        if ops.rows(x) > CPU_INT4_MAX_ROWS:
            return y
        # The kernel is 15 times slower with an FP32 result.
        return refine_largest(y, x, lambda ids: self.rows(ids, torch.float32))

    def dequantize(self, rows: slice) -> Tensor:
        return self._decode(self._unpack(self.codes[rows]), self.scales[:, rows])

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        half, within = self._block // 2, ids % self._block
        byte, high = (within // 2, within % 2) if self._neighbours else (within % half, within // half)
        codes = self.codes.view(-1, self.inputs, half)[(ids // self._block).long(), :, byte.long()]
        return self._decode(codes.int() >> 4 * high[:, None] & 15, self.scales.index_select(1, ids)).to(dtype)

    def _unpack(self, codes: Tensor) -> Tensor:
        blocks = codes.view(-1, self.inputs, self._block // 2).transpose(1, 2).int()
        return torch.stack([blocks & 15, blocks >> 4], 2 if self._neighbours else 1).reshape(-1, self.inputs)

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        scale, offset = scales.float().permute(2, 1, 0)[..., None]
        return torch.flatten((torch.unflatten(codes, 1, (-1, self.scheme.group)) - 8) * scale + offset, 1)
