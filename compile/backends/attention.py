"""The kernels that can compute attention on a GPU, among which `tuning` chooses."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compile.backends.kernels import paged
from compile.backends.kernels.flash import flash
from compile.config.hardware import multiprocessors
from compile.graph.blocks import Attention
from compile.graph.operators import Rotary, Step, batched, unbatched

AttentionKernel = Callable[..., Tensor]
"""Takes `flash`'s arguments but for the tiling. Only a masked one takes `indices`."""

# Attention's query rows, keys, warps, stages and most registers. A limit on those fits another program on a
# multiprocessor, whose softmax then overlaps this one's products. The last suits FP32, and any GPU.
TILINGS = [
    (64, 128, 4, 2, 168),
    (64, 64, 4, 3, 128),
    (128, 64, 8, 3, 128),
    (128, 64, 4, 3, 0),
    (64, 64, 4, 2, 168),
    (64, 64, 4, 3, 0),
    (64, 32, 4, 2, 0),
]


# Private API, torch 2.8 to 2.14: these two name their kernel, where the public function would choose its own.
def _cudnn(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    op = torch.ops.aten._scaled_dot_product_cudnn_attention
    return unbatched(op(batched(q), batched(k), batched(v), None, False, 0.0, causal)[0])


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    return unbatched(torch.ops.aten._scaled_dot_product_flash_attention(*map(batched, (q, k, v)), 0.0, causal)[0])


def candidates(shape: Attention, dtype: torch.dtype, fixed: bool, libraries: bool) -> dict[str, AttentionKernel]:
    tilings = TILINGS[-1:] if dtype == torch.float32 else TILINGS
    found: dict[str, AttentionKernel] = {
        f"Triton {list(tiling)}": functools.partial(flash, tiling=list(tiling)) for tiling in tilings
    }
    if libraries and not shape.masked and dtype != torch.float32:
        found["FlashAttention"] = _flash_attention
        if fixed:  # cuDNN compiles a plan for every length, each time a package loads.
            found["cuDNN"] = _cudnn
    return found


class Paged(NamedTuple):
    """A call of paged attention."""

    qkv: Tensor
    rotary: Rotary
    cache: Tensor
    step: Step
    decode: bool
    fp8: bool = False
    """Whether the result is rounded to FP8."""

    def key(self) -> object:
        return "decode" if self.decode else "prefill"

    def title(self) -> str:
        return "paged attention"


PagedKernel = Callable[[Paged], tuple[Tensor, Tensor]]


def paged_candidates(call: Paged) -> dict[str, PagedKernel]:
    width, batch = 2 * call.rotary.cos.shape[1], len(call.step.sequences)
    tilings = paged.tilings(call.qkv, call.cache, width, batch, call.decode, multiprocessors())
    return {str(tiling): functools.partial(_paged, tiling) for tiling in tilings}


def _paged(tiling: list[int], p: Paged) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = paged.paged(p.qkv, *p.rotary, p.cache, *p.step, p.decode, tiling, p.fp8)
    return result
