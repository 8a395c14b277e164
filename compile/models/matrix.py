"""A text model's weight matrix. The models know only this interface, and `compile.formats` has the packed kinds."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from compile.models.operators import Operators


class Matrix(nn.Module, ABC):
    """[outputs, inputs]. It may join several of the checkpoint's matrices, which are its `parts`."""

    def __init__(self, inputs: int, *parts: int) -> None:
        super().__init__()
        self.inputs, self.parts, self.outputs = inputs, parts, sum(parts)

    @abstractmethod
    def multiply(self, x: Tensor, ops: "Operators") -> Tensor:
        """x [T, inputs] → [T, outputs]"""

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """As an embedding."""
        raise NotImplementedError(f"{type(self).__name__} cannot serve as an embedding.")

    def last(self, count: int) -> "Matrix":
        """At least its last so many rows."""
        return self


class Dense(Matrix):
    def __init__(self, inputs: int, *parts: int, weight: Tensor | None = None) -> None:
        super().__init__(inputs, *parts)
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs)) if weight is None else weight

    def multiply(self, x: Tensor, ops: "Operators") -> Tensor:
        return functional.linear(x, self.weight)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return functional.embedding(ids, self.weight)

    def last(self, count: int) -> Matrix:
        return Dense(self.inputs, count, weight=self.weight[self.outputs - count :])
