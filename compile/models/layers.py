"""The layers that families are built from. Vision's take patches grouped by their token: [N, group, width]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compile.graph.blocks import block
from compile.graph.operators import KeyFrame, Norm, Operators, Rotary


class OperatorModule(nn.Module):
    """A module that calls operators which a backend may replace."""

    ops = Operators()


class Constant(nn.Module):
    """Constants that follow from the config, and stay in FP32 whatever the model's type."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.constant = values
        self.values = nn.Parameter(torch.empty(values.shape, dtype=torch.float32))

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "Constant":
        """Private API, torch 2.8 to 2.14: `Module.to` converts through this method."""
        return self


class Linear(OperatorModule):
    """A linear layer with a bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(outputs, inputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self.ops.linear(x, self.weight, self.bias)
        return self.ops.linear_residual(x, self.weight, self.bias, residual)


class LayerNorm(OperatorModule):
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
        """Returns its parameters, for the next linear layer to fuse."""
        return Norm(self.weight, self.eps)


class RotaryEmbedding(Constant):
    """The tables of multi-axis RoPE. Each frequency rotates with one axis of a position."""

    def __init__(self, rope_frequencies: Tensor, axes: list[int], axis_count: int) -> None:
        table = torch.zeros(axis_count, len(axes), device="cpu")
        table[axes, range(len(axes))] = rope_frequencies
        super().__init__(table)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[..., axes] → cos and sin [..., D / 2]"""
        angles = (positions.float()[..., None] * self.values).sum(-2)
        return angles.cos(), angles.sin()


def rope_frequencies(width: int, theta: float) -> Tensor:
    scale: Tensor = theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    return scale.reciprocal()


class PatchEmbedding(nn.Module):
    """The checkpoint's convolution as the matrix product that it is. cuDNN's Conv3d can be 20 times slower."""

    def __init__(self, patch: int, width: int, mean: Sequence[float], std: Sequence[float], frames: int = 1) -> None:
        super().__init__()
        self.pixels = (patch * patch * 3,) if frames == 1 else (frames, patch * patch * 3)
        """The shape of one patch."""
        shift, scale = (torch.tensor(values, device="cpu").repeat(patch * patch) * 255 for values in (mean, std))
        self.shift, self.scale = Constant(shift), Constant(scale)
        self.proj = Linear(frames * patch * patch * 3, width)

    def normalize(self, pixels: Tensor) -> Tensor:
        """The same normalization on the host, for the reference model."""
        return (pixels.float() - self.shift.constant) / self.scale.constant

    def forward(self, pixels: Tensor) -> Tensor:
        normal = (pixels.float() - self.shift.values) / self.scale.values
        x: Tensor = self.proj(normal.flatten(2).to(self.proj.bias.dtype))
        return x


class VisionBlock(OperatorModule):
    def __init__(self, width: int, heads: int, mlp: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.proj = LayerNorm(width, eps), Linear(width, 3 * width), Linear(width, width)
        self.norm2, self.fc1, self.fc2 = LayerNorm(width, eps), Linear(width, mlp), Linear(mlp, width)

    @block("vision_block", main=True)
    def forward(
        self, grouped: Tensor, patches: Tensor | None, rotary: tuple[Tensor, Tensor] | None, frame: KeyFrame | None
    ) -> Tensor:
        """`patches` counts the real ones of one padded tile, or of each of several that have one size and no padding.

        A key frame holds the tokens that x lacks.
        """
        x, heads = grouped.flatten(0, 1), self.heads
        qkv = self.qkv(self.norm1(x))
        if rotary is None:
            qkv = qkv.unflatten(1, (3 * heads, -1))
            q, k, v = qkv[:, :heads], qkv[:, heads : 2 * heads], qkv[:, 2 * heads :]
        else:
            q, k, v = self.ops.split_heads(qkv, Rotary(None, 0.0, *(table.flatten(0, 1) for table in rotary)), heads)
        if frame is not None:
            k, v = self.ops.splice(frame, k, v)
        if patches is not None and patches.shape[0] > 1:
            attended = self.ops.attend_each(*(x.unflatten(0, (patches.shape[0], -1)) for x in (q, k, v))).flatten(0, 1)
        else:
            attended = self.ops.attend_all(q, k, v, patches)
        x = self.proj(attended.flatten(1), residual=x)
        out: Tensor = self.fc2(self.ops.gelu_linear(self.norm2(x), self.fc1.weight, self.fc1.bias), residual=x)
        return out.view_as(grouped)
