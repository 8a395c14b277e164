"""Integer codes in a package. docs/package.md gives the layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from compile.formats.packed import Codes, Packed, stored
from compile.formats.scheme import Scheme

# A scale's word is a float32 whose lowest bits, which a 16-bit scale leaves empty, hold the zero point.
ZERO_MASK = 511
# At four bits, a run of so many bytes holds as many inputs in its low halves, and the next as many in its high ones.
RUN = 8


class Integers(Packed):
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

    def unpacks(self, dtype: torch.dtype) -> bool:
        """Whether a GPU can unpack it in registers. Tensor cores take 16 inputs of each of a group's four planes."""
        return dtype == torch.float16 and self.scheme.group % 64 == 0

    def expand(self, rows: slice) -> Tensor:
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
