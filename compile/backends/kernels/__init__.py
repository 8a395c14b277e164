"""Triton kernels for the `triton` and `inductor` backends on a GPU. Each that needs Hopper has a peer for SM 8.0."""

from typing import Any

import triton


def eager_options(function: Any, **options: int) -> dict[str, int]:
    """Those of Triton's launch options that are set, or none under Inductor, which refuses them.

    There `inductor_patches.register_limits` supplies `maxnreg`, and `recording` the equal of `launch_pdl`.
    """
    return {name: value for name, value in options.items() if value and isinstance(function, triton.JITFunction)}
