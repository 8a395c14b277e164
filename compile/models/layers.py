"""What vision and text models share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compile.models.operators import Norm, Operators


class Part(nn.Module):
    """A module that calls operators which a backend may replace."""

    ops = Operators()


class Table(nn.Module):
    """Constants that follow from the config, and stay in FP32 whatever the model's type."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.constant = values
        self.values = nn.Parameter(torch.empty(values.shape, dtype=torch.float32))

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "Table":
        return self


class Affine(Part):
    """A linear layer with a bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(outputs, inputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class LayerNorm(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self) -> Norm:
        """For the linear layer that follows to apply."""
        return Norm(self.weight, self.eps)


class Rotary(Table):
    """Each frequency turns with one axis of a position."""

    def __init__(self, frequencies: Tensor, axes: list[int], axis_count: int) -> None:
        table = torch.zeros(axis_count, len(axes), device="cpu")
        table[axes, range(len(axes))] = frequencies
        super().__init__(table)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[..., axes] → cos and sin [..., D / 2]"""
        angles = (positions.float()[..., None] * self.values).sum(-2)
        return angles.cos(), angles.sin()


def frequencies(width: int, theta: float) -> Tensor:
    scale: Tensor = theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    return scale.reciprocal()
