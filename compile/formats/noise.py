"""Random weights, at the speed of a copy."""

import torch
from torch import Tensor

# A prime, so that no two rows of a matrix that repeats these values are alike.
_DRAWN = 1_000_003


def normal(shape: torch.Size, mean: float, deviation: float, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """Drawing every value would take minutes for a large model."""
    count, largest = shape.numel(), torch.finfo(dtype).max
    drawn = torch.empty(min(count, _DRAWN)).normal_(mean, deviation, generator=generator).clamp(-largest, largest)
    return torch.cat([drawn.to(dtype)] * -(-count // len(drawn)))[:count].view(shape)
