"""Programmatic dependent launch, which needs SM 9.0: a kernel starts, and reads its weights, while the last one runs.

Each program of such a kernel calls `begin` and `wait`, or ends with nothing to do. Before `wait` it writes nothing, and
reads only weights, the step's table and the KV cache of earlier steps. In an ordinary launch the calls do nothing.
"""

import contextvars

import torch
import triton
import triton.language as tl
from torch import Tensor

CAPABILITY = (9, 0)
KERNELS = ("one_token", "one_row", "eight_rows", "few_rows", "decode_attention", "merge_splits")
TIMED = contextvars.ContextVar("overlap", default=False)
"""Whether kernels that are launched outside Inductor overlap, so that autotuning sees them as they will run."""


@triton.jit
def begin(HOPPER: tl.constexpr):  # type: ignore[no-untyped-def]
    """Lets the next kernel start."""
    if HOPPER:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait(HOPPER: tl.constexpr):  # type: ignore[no-untyped-def]
    """Until every earlier kernel has ended."""
    if HOPPER:
        tl.extra.cuda.gdc_wait()


def has_hopper(x: Tensor) -> bool:
    """Whether its GPU has these instructions, and those that convert FP8. Later ones keep both."""
    return x.is_cuda and torch.cuda.get_device_capability() >= CAPABILITY
