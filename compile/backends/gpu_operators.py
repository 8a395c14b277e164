"""Inductor's operators on a GPU: GELU inside the matrix product, the sampler, and the fastest attention kernel."""

import functools
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from compile.backends.gpu_linears import LinearOperators
from compile.backends.kernels.flash import flash
from compile.backends.kernels.paged import paged
from compile.backends.kernels.sampler import sample
from compile.models.operators import Draw, Operators, Step, Tree, Turn, batched, unbatched
from compile.timing import seconds_per_call
from compile.tracing.blocks import Attention, Block

Kernel = Callable[[Tensor, Tensor, Tensor, list[Tensor], bool], Tensor]

# Rows, keys, warps and stages. The small ones are for GPUs with little shared memory, and for FP32.
TILINGS = [(128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 2)]

# Another library costs the server memory and start-up time, so its kernel must be this much faster.
LIBRARY_MARGIN = 1.1


class GpuOperators(LinearOperators):
    def __init__(self, block: Block, kernel: Kernel) -> None:
        super().__init__(block)
        self.kernel = kernel

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # On a GPU this is cuBLASLt's epilogue, which is the tanh form.
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        return self.kernel(q, k, v, [] if length is None else [length], False)

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        mask = [] if tree is None else [tree.prefix_length, tree.end, tree.prefix_keys, tree.prefix_values]
        return self.kernel(q, k, v, mask, True)

    def attend_paged(self, qkv: Tensor, turn: Turn, cache: Tensor, step: Step, decode: bool) -> Tensor:
        wide = qkv.dtype == torch.float32
        if decode:  # Enough parts to give every multiprocessor a few.
            parts = 1 << (4 * self.multiprocessors // (cache.shape[2] * self.rows(qkv)) | 2).bit_length() - 1
            parts, tiling = min(parts, 16), [16, 32, 4, 2] if wide else [16, 64, 4, 3]
        else:
            parts, tiling = 0, [32, 32, 4, 2] if wide else [64, 64, 4, 3]
        out: Tensor = paged(qkv, *turn, cache, *step, parts, tiling)
        return out

    def draw(self, logits: Tensor, sequences: Tensor, draw: Draw) -> Tensor:
        drawn: Tensor = sample(logits, sequences, *draw)
        return drawn


def _cudnn(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    op = torch.ops.aten._scaled_dot_product_cudnn_attention
    return unbatched(op(batched(q), batched(k), batched(v), None, False, 0.0, causal)[0])


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    return unbatched(torch.ops.aten._scaled_dot_product_flash_attention(*map(batched, (q, k, v)), 0.0, causal)[0])


def candidates(shape: Attention, dtype: torch.dtype, fixed: bool) -> dict[str, Kernel]:
    tilings = TILINGS[-1:] if dtype == torch.float32 else TILINGS
    found: dict[str, Kernel] = {
        "Triton {}×{}, {} warps".format(*tiling): functools.partial(flash, tiling=list(tiling)) for tiling in tilings
    }
    if not shape.masked and dtype != torch.float32:
        found["FlashAttention"] = _flash_attention
        if fixed:  # cuDNN compiles a plan for every length, each time a package loads.
            found["cuDNN"] = _cudnn
    return found


def tuned_operators(block: Block) -> tuple[Operators, str]:
    """The operators for a block, and which attention kernel won."""
    shape = block.attention(block.typical())
    if shape is None:
        ops = GpuOperators(block, _flash_attention)
        return ops, ops.remark
    dtype = getattr(torch, block.typical()[0].dtype)
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = torch.randn(shape.tokens, sum(heads), shape.head_dim, dtype=dtype, device="cuda").split(heads, 1)
    everything = torch.full((shape.tokens,), shape.tokens, dtype=torch.int32, device="cuda")
    prefix = torch.randn(shape.prefix, *k.shape[1:], dtype=dtype, device="cuda")
    mask = [everything[:1] * 0 + shape.prefix // 2, everything, prefix, prefix] if shape.causal else [everything[:1]]

    kernels, times = candidates(shape, dtype, len(block.uses) == 1), {}
    for name, kernel in kernels.items():
        with suppress(Exception):  # Each library refuses some GPUs and head sizes, with an error of its own.
            times[name] = seconds_per_call(
                functools.partial(kernel, q, k, v, mask * shape.masked, shape.causal), "cuda"
            )
    if not times:
        raise RuntimeError(f"no attention kernel runs on this GPU for {shape}")
    ranked = sorted(times, key=lambda name: times[name] * (1 if name.startswith("Triton") else LIBRARY_MARGIN))
    remark = "attention: " + "; ".join(f"{name} {times[name] * 1e6:.0f} µs" for name in ranked)
    return GpuOperators(block, kernels[ranked[0]]), remark
