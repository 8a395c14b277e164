"""Four-bit codes in the layout of PyTorch's vectorised CPU kernel, which depends on the processor's instructions."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from compile.formats.packed import Codes, Packed, stored
from compile.formats.scheme import Scheme
from compile.models.operators import Operators
from runtime.errors import StillframeError

# The outputs must fill the kernel's widest blocks.
BLOCK = 64
# The kernel unpacks the weights again for every four rows, so beyond this a plain product on expanded ones is faster.
MOST_ROWS = 16
_UNKNOWN = "This PyTorch lays out four-bit weights in an unknown way. Use dtype=float32."


@functools.cache
def read_layout() -> tuple[int, bool]:
    """Bytes are [outputs / block, inputs, block / 2]. Returns the block, and whether a byte holds neighbouring rows."""
    # Asked of PyTorch itself, as the block is four of the processor's vectors: 64 on AVX-512, and 16 on Arm.
    probe = torch.zeros(BLOCK, 32, dtype=torch.int32, device="cpu")
    probe[1, 0], probe[0, 1] = 1, 2
    values: list[int] = torch.ops.aten._convert_weight_to_int4pack_for_cpu(probe, 1).flatten().tolist()
    if 2 not in values:
        raise StillframeError(_UNKNOWN)
    return 2 * values.index(2), values[0] == 1 << 4


class CpuInt4(Packed):
    """A weight is `scale × (code − 8) + offset`, and both of those are BF16, as the kernel's input and output are."""

    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, parts, scheme)
        self.codes = stored(self.outputs, inputs // 2, dtype=torch.uint8)
        self.scales = stored(inputs // scheme.group, self.outputs, 2, dtype=torch.bfloat16)
        self.layout = self._block, self._neighbours = read_layout()

    def encode(self, codes: Codes) -> dict[str, Tensor]:
        convert = torch.ops.aten._convert_weight_to_int4pack_for_cpu
        values = torch.cat([convert(codes.codes[rows].int(), 1) for rows in self.slices()])
        if not torch.equal(self._unpack(values[:BLOCK]), codes.codes[:BLOCK].int()):
            raise StillframeError(_UNKNOWN)
        scales = codes.scales.bfloat16().float()
        return {"codes": values, "scales": torch.stack([scales.T, (scales * (8 - codes.zeros)).T], 2).bfloat16()}

    def kernel(self, x: Tensor) -> Tensor:
        product = torch.ops.aten._weight_int4pack_mm_for_cpu
        y: Tensor = product(x.bfloat16().contiguous(), self.codes, self.scheme.group, self.scales)
        return y.to(x.dtype)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return self.kernel(x) if ops.rows(x) <= MOST_ROWS else super().multiply(x, ops)

    def expand(self, rows: slice) -> Tensor:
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
