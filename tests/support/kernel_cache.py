"""Exports each eager kernel once in a run, for all builds and both workers. Exporting is most of a tiny build."""

import hashlib
import os
import shutil

from torch import Tensor, nn


def cached(lower, folder):
    """`lower`, which now keeps its files in `folder`."""

    def lower_once(block, device, path):
        kept = folder / hashlib.sha256(repr((_definition(block), device)).encode()).hexdigest()
        if not kept.exists():
            lower(block, device, draft := folder / str(os.getpid()))
            draft.replace(kept)
        shutil.copyfile(kept, path)
        return ""

    return lower_once


def _definition(block):
    """All that a kernel follows from. A module's tensors are only its inputs."""
    usual = vars(nn.Module())
    modules = [
        (path, type(module), {k: v for k, v in vars(module).items() if k not in usual and not isinstance(v, Tensor)})
        for path, module in block.owner.named_modules()
    ]
    return block.method.__qualname__, modules, block.absent, block.weights, block.uses[0], block.uses[-1]
