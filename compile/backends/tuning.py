"""Chooses among a GPU's kernels by timing them on random values. Zeros would draw less power, and run faster."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # Private API: torch 2.8 to 2.14.

from compile.backends.kernels import paged
from compile.backends.products import Product
from compile.config.buckets import SOME_ROWS
from compile.config.hardware import seconds_per_call
from compile.graph.blocks import Attention
from compile.graph.operators import Rotary, Step
from runtime.package import columns as at

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Another library costs the server memory and start-up time, so its attention must be this much faster.
LIBRARY_MARGIN = 1.1
_MAX_COPIES = 48
_TYPICAL_CONTEXT = 1024


def fastest_product(kernels: dict[str, Kernel], lengths: Sequence[Product]) -> tuple[Kernel, str]:
    """The kernel with the least time, summed over one product's lengths, which are meta tensors, and a remark.

    The weight rotates among copies, as in a real model no layer finds its own in L2.
    """
    if len(kernels) == 1:
        ((name, only),) = kernels.items()
        return only, name
    matrix = lengths[0].matrix
    copies = min(_MAX_COPIES, 2 * torch.cuda.get_device_properties("cuda").L2_cache_size // matrix.weight.nbytes + 1)
    matrices = itertools.cycle([tree_map_only(Tensor, _random, matrix) for _ in range(copies)])
    products = [tree_map_only(Tensor, _random, product._replace(matrix=next(matrices))) for product in lengths]

    def seconds(kernel: Kernel, product: Product) -> float:
        # Many rows take long enough to hide a launch, and to make L2 matter little.
        calls = max(copies, 4) if len(product.x) <= SOME_ROWS else 0
        return seconds_per_call(lambda: kernel(product._replace(matrix=next(matrices))), "cuda", 0.02, calls)

    times, failures = _times(kernels, lambda kernel: sum(seconds(kernel, product) for product in products))
    name = min(times, key=times.__getitem__)
    return kernels[name], name + failures


def fastest_attention(kernels: dict[str, Kernel], shape: Attention, dtype: torch.dtype) -> tuple[Kernel, str]:
    """With a remark on how each did."""
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    length = max(shape.sequence, shape.tokens)
    qkv = torch.randn(shape.pictures, length, sum(heads), shape.head_dim, dtype=dtype, device="cuda")
    q, k, v = qkv.squeeze(0).split(heads, -2)
    q, everything = q[..., : shape.tokens, :, :], torch.full((length,), length, dtype=torch.int32, device="cuda")
    prefix = torch.randn(shape.prefix, *k.shape[-2:], dtype=dtype, device="cuda")
    mask = [everything[:1] * 0 + shape.prefix // 2, everything, prefix, prefix] if shape.causal else [everything[:1]]
    indexed = {}
    if shape.causal and shape.sequence:
        mask, indexed = [everything], {"indices": torch.linspace(0, length - 1, shape.tokens, device="cuda").int()}

    arguments = (q, k, v, mask * shape.masked, shape.causal)
    times, failures = _times(
        kernels, lambda kernel: seconds_per_call(functools.partial(kernel, *arguments, **indexed), "cuda")
    )
    ranked = sorted(times, key=lambda name: times[name] * (1 if name.startswith("Triton") else LIBRARY_MARGIN))
    remark = "attention: " + "; ".join(f"{name} {times[name] * 1e6:.0f} µs" for name in ranked)
    return kernels[ranked[0]], remark + failures


def fastest_paged(
    tilings: list[paged.Tilings], qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step
) -> paged.Tilings:
    """For the shapes of these meta tensors."""
    if len(tilings) == 1:
        return tilings[0]
    arguments = (*tree_map_only(Tensor, _random, (qkv, *rotary, cache)), *_busy_step(step, len(cache)))
    kernels = {str(pair): functools.partial(paged.paged, *arguments, *pair) for pair in tilings}
    times, _ = _times(kernels, lambda kernel: seconds_per_call(kernel, "cuda", 0.03))
    return min(tilings[::-1], key=lambda pair: times.get(str(pair), math.inf))


def _busy_step(like: Step, slots: int) -> Step:
    """Half of the batch is decoding, and two prompts share the other tokens."""
    size, (batch, width) = len(like.tokens), like.sequences.shape
    singles = min((batch - 1) // 2, size // 2)
    counts = torch.tensor([*[1] * singles, *map(len, torch.arange(size - singles).chunk(min(2, batch)))])
    sequences = torch.zeros(batch, width, dtype=torch.int32)
    sequences[:, at.START], own = size, sequences[: len(counts)]
    own[:, at.START], own[:, at.COUNT] = counts.cumsum(0) - counts, counts
    own[:, at.LENGTH] = counts.where(counts > 1, _TYPICAL_CONTEXT).clamp(max=(width - at.PAGES) * at.PAGE)
    own[:, at.PAGES :].random_(slots // at.PAGE)
    tokens = torch.full(like.tokens.shape, -1, dtype=torch.int32)  # No token has a slot, so the cache stays as it is.
    return Step(tokens.cuda(), sequences.cuda())


def _times(kernels: dict[str, Kernel], seconds: Callable[[Kernel], float]) -> tuple[dict[str, float], str]:
    """The times of those that run, and a remark on any others."""
    times, errors = {}, []
    for name, kernel in kernels.items():
        try:
            times[name] = seconds(kernel)
        except Exception as error:  # Too much shared memory, or a tile, GPU or size that Triton or a library refuses.
            errors.append(f"{name}: {error!r:.200}")
    if not times:
        raise RuntimeError(f"no kernel runs on this GPU. The last was {errors[-1]}")
    return times, f" ({len(errors)} of {len(kernels)} failed, first {errors[0]})" if errors else ""


def _random(like: Tensor) -> Tensor:
    if not like.is_meta:
        return like
    tensor = torch.empty_like(like, device="cuda")
    if like.element_size() == 1:  # No such byte is a NaN in FP8.
        return tensor.view(torch.uint8).random_(120).view(like.dtype)
    if like.is_floating_point():
        return tensor.normal_(std=0.05)
    return tensor.view(torch.float32).normal_(std=0.001).view(like.dtype)  # An integer group's scale and zero point.
