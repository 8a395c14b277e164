"""The half that a server imports."""

from collections.abc import Callable
from pathlib import Path

import torch

NEEDS_TORCH = True


def binding(device: str) -> dict[str, str]:
    return {"torch": str(torch.__version__)}


def load(path: Path, device: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    module = torch.export.load(path).module()
    return lambda inputs: list(module(*inputs))
