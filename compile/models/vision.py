"""The parts of a vision transformer. Patches come grouped by the token that they merge into: [N, group, width]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from compile.models.layers import Affine, LayerNorm, Part, Table
from compile.models.operators import rotate
from compile.tracing.recorder import block


class PatchEmbedding(nn.Module):
    """The checkpoint's convolution as the matrix product that it is. cuDNN's Conv3d can be 20 times slower."""

    def __init__(self, patch: int, width: int, mean: Sequence[float], std: Sequence[float], frames: int = 1) -> None:
        super().__init__()
        self.pixels = (patch * patch * 3,) if frames == 1 else (frames, patch * patch * 3)
        """The shape of one patch."""
        shift, scale = (torch.tensor(values, device="cpu").repeat(patch * patch) * 255 for values in (mean, std))
        self.shift, self.scale = Table(shift), Table(scale)
        self.proj = Affine(frames * patch * patch * 3, width)

    def normalise(self, pixels: Tensor) -> Tensor:
        """The same on the host, for a reference model."""
        return (pixels.float() - self.shift.constant) / self.scale.constant

    def forward(self, pixels: Tensor) -> Tensor:
        normal = (pixels.float() - self.shift.values) / self.scale.values
        x: Tensor = self.proj(normal.flatten(2).to(self.proj.bias.dtype))
        return x


class VisionBlock(Part):
    def __init__(self, width: int, heads: int, mlp: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.proj = LayerNorm(width, eps), Affine(width, 3 * width), Affine(width, width)
        self.norm2, self.fc1, self.fc2 = LayerNorm(width, eps), Affine(width, mlp), Affine(mlp, width)

    @block("vision_block", main=True)
    def forward(self, grouped: Tensor, patches: Tensor | None, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """`patches` [1] counts the real ones where the rest are padding."""
        x, heads = grouped.flatten(0, 1), self.heads
        qkv = self.qkv(self.norm1(x)).unflatten(1, (3 * heads, -1))
        qk = qkv[:, : 2 * heads]
        if rotary is not None:
            qk = rotate(qk.float(), rotary[0].flatten(0, 1), rotary[1].flatten(0, 1), x.dtype)
        attended = self.ops.attend_all(qk[:, :heads], qk[:, heads:], qkv[:, 2 * heads :], patches)
        x = x + self.proj(attended.flatten(1))
        out: Tensor = x + self.fc2(self.ops.gelu_linear(self.norm2(x), self.fc1.weight, self.fc1.bias))
        return out.view_as(grouped)
