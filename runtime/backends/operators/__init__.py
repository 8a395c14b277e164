"""Two operators that PyTorch lacks. They read lengths on the host, and so cannot be captured in a CUDA graph.

`eager` runs them, and `inductor` on a CPU. They also define what the GPU's kernels must compute.
"""

import functools

import torch

from runtime.backends.operators.attention import attend_paged
from runtime.backends.operators.sampler import draw
from runtime.generation.columns import DRAWN_COLUMNS


@functools.cache
def register() -> torch.library.Library:
    """Defines them under `torch.ops.stillframe`. Not by `custom_op`, whose first call imports the compiler."""
    library = torch.library.Library("stillframe", "FRAGMENT")
    library.define("attend_paged(Tensor q, Tensor k, Tensor v, Tensor(a!) cache, Tensor tokens, Tensor rows) -> Tensor")
    library.impl("attend_paged", attend_paged, "CompositeExplicitAutograd")
    library.impl("attend_paged", lambda q, *_: q.new_empty(q.shape), "Meta")
    library.define(
        "draw(Tensor x, Tensor rows, Tensor picks, Tensor allowed, Tensor(a!) history, Tensor(b!) latest) -> Tensor"
    )
    library.impl("draw", draw, "CompositeExplicitAutograd")
    library.impl("draw", lambda x, *_: x.new_empty((x.shape[0], DRAWN_COLUMNS), dtype=torch.float32), "Meta")
    return library
