"""Programmatic dependent launch, which needs SM 9.0: a kernel starts, and reads its weights, while the last one runs.

Each program of such a kernel calls `begin` and `wait`, or ends with nothing to do. Before `wait` it writes nothing, and
reads only weights, the step's table and the KV cache of earlier steps. In an ordinary launch the calls do nothing.
"""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile.backends.kernels import eager_options

CAPABILITY = (9, 0)
KERNELS = ("one_token", "one_row", "eight_rows", "few_rows", "decode_pages", "decode_tiles", "merge_splits")
_overlapping = contextvars.ContextVar("overlapping", default=False)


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


@contextmanager
def overlapping(wanted: bool) -> Iterator[None]:
    """Has kernels overlap outside Inductor too, so that autotuning times them as they will run."""
    token = _overlapping.set(wanted)
    try:
        yield
    finally:
        _overlapping.reset(token)


def options(kernel: Any, x: Tensor) -> dict[str, int]:
    """Triton's launch options for one of KERNELS."""
    return eager_options(kernel, launch_pdl=has_hopper(x) and _overlapping.get())
