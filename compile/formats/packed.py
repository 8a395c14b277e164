"""What the formats have in common: the codes that they read, and the matrices that hold those in a package."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from compile.formats.scheme import Scheme
from compile.models.matrix import Matrix
from compile.models.operators import Operators

# The most weights that are expanded at a time.
SLICE = 32 << 20
# A part's rows begin at a multiple of this, which suits every layout's blocks.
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


class Packed(Matrix):
    """Stays packed. A backend with no kernel for it expands a slice at a time, and lets that go again."""

    codes: Tensor
    scales: Tensor

    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, *parts)
        self.scheme = scheme

    @abstractmethod
    def encode(self, codes: Codes) -> dict[str, Tensor]:
        """Its parameters, by name."""

    @abstractmethod
    def expand(self, rows: slice) -> Tensor:
        """These rows in FP32. They begin at a multiple of `ROW_BLOCK`."""

    def slices(self) -> list[slice]:
        step = max(1, SLICE // self.inputs // ROW_BLOCK) * ROW_BLOCK
        return [slice(first, min(first + step, self.outputs)) for first in range(0, self.outputs, step)]

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return torch.cat([functional.linear(x, self.expand(rows).to(x.dtype)) for rows in self.slices()], 1)


class Reordered(Matrix):
    """A matrix whose inputs are stored in another order."""

    def __init__(self, inner: Matrix) -> None:
        super().__init__(inner.inputs, *inner.parts)
        self.inner, self.order = inner, stored(inner.inputs, dtype=torch.int32)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return ops.project(x.index_select(1, self.order), self.inner)


class Stacked(Matrix):
    """Parts that are packed in different ways, and so take a product each."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        super().__init__(parts[0].inputs, *(part.outputs for part in parts))
        self.part = nn.ModuleList(parts)

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return torch.cat([ops.project(x, part) for part in self.part if isinstance(part, Matrix)], 1)
