"""Attention over the paged KV cache, from the raw output of the QKV projection.

Its kernels also apply QK-norm and RoPE, and write the cache. Their work follows the tokens present, not the bucket.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from compile.backends.kernels import eager_options, overlap
from compile.backends.kernels.paged_decode import decode_pages, decode_tiles, merge_splits
from compile.backends.kernels.paged_prefill import prefill_attention, write_kv_cache
from compile.config.buckets import FEW_ROWS
from runtime.package.columns import PAGE


def launch(
    wrap: Callable[[Any], Any], qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor,
    tokens: Tensor, sequences: Tensor, decode: bool, tiling: list[int], fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and with `fp8` its scales, as `fp8.quantize` gives them.

    To `decode`, `tiling` is the splits, a tile's keys, the warps and the stages. A tile of one page goes to
    `paged_mma`. Otherwise it is a tile's rows and keys, the warps, the stages, a thread's most registers or 0, and a
    single token's splits: one for each warp, or 0.
    """
    size, batch, heads, width = qkv.shape[0], sequences.shape[0], cache.shape[2], 2 * cos.shape[1]
    group, padded = qkv.shape[1] // (heads * width) - 2, max(16, triton.next_power_of_2(width))
    shape = {"HEADS": heads, "GROUP": group, "D": width, "WIDTH": padded, "NORM": norm is not None, "EPS": eps}
    table = {"STRIDE": sequences.shape[1], "SCALE": math.log2(math.e) / math.sqrt(width)}
    inputs, hopper = (qkv, qkv if norm is None else norm, cos, sin, cache), overlap.has_hopper(qkv)
    queries, members = heads * group, triton.next_power_of_2(group)

    def empty(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device=qkv.device)

    out, scales = empty(size, queries * width, dtype=torch.float8_e4m3fn if fp8 else qkv.dtype), empty(queries, size)
    if decode:
        splits, keys, warps, stages = tiling
        partial = empty(batch, queries, splits, padded + 4)
        kernel = wrap(decode_pages) if keys == PAGE else wrap(decode_tiles)
        tile = {"ROWS": members} if keys == PAGE else {"ROWS": max(16, members), "KEYS": keys}
        kernel[heads, splits, batch](
            *inputs, tokens, sequences, partial, **shape, **table, **tile, SPLITS=splits, HOPPER=hopper,
            num_warps=warps, num_stages=stages, **overlap.options(kernel, qkv),
        )  # fmt: skip
        kernel, dims = wrap(merge_splits), padded if fp8 else min(padded, max(16, 1024 // splits))
        kernel[queries, padded // dims, batch](
            partial, out, scales, size, QUERIES=queries, D=width, WIDTH=padded, SPLITS=splits, DIMS=dims,
            HOPPER=hopper, num_warps=1, **overlap.options(kernel, qkv),
        )  # fmt: skip
        return out, scales

    rows, keys, warps, stages, registers, splits = tiling
    rotated, partial = torch.empty_like(qkv), empty(batch, queries, splits or 1, padded + 4)
    wrap(write_kv_cache)[(size,)](
        *inputs, tokens, rotated, **shape, KV_ROWS=triton.next_power_of_2(heads),
        ROWS=triton.next_power_of_2(queries), num_warps=4,
    )  # fmt: skip
    kernel = wrap(prefill_attention)
    kernel[heads, size // (rows // group) + batch](
        *inputs, rotated, sequences, partial, out, scales, size, **shape, **table, BATCH=batch,
        ROWS=rows, KEYS=keys, SPLITS=splits, MEMBERS=members, HOPPER=hopper, REGISTERS=registers,
        num_warps=warps, num_stages=stages, **eager_options(kernel, maxnreg=registers),
    )  # fmt: skip
    return out, scales


@triton_op("stillframe::paged", mutates_args=("cache",))
def paged(
    qkv: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor, cache: Tensor, tokens: Tensor,
    sequences: Tensor, decode: bool, tiling: list[int], fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return launch(wrap_triton, qkv, norm, eps, cos, sin, cache, tokens, sequences, decode, tiling, fp8)


def tilings(qkv: Tensor, cache: Tensor, width: int, batch: int, decode: bool, multiprocessors: int) -> list[list[int]]:
    """The candidates for autotuning. The last one runs on every supported GPU and version of Triton."""

    def splits(programs: int, most: int) -> int:
        """Enough to give every multiprocessor so many programs."""
        return min(most, 1 << (programs * multiprocessors // (cache.shape[2] * batch) | 2).bit_length() - 1)

    if decode and _suits_mma(qkv, cache, width):
        return [[max(splits(12, 32), 4), PAGE, 1, 1]]
    if qkv.dtype == torch.float32:
        return [[splits(4, 16), 32, 4, 2] if decode else [32, 32, 4, 2, 0, 0]]
    if decode:
        return [[splits(4, 16), 64, 4, 3]]
    # In a large batch, fewer registers let more programs read the cache at once. `paged_mma`'s loads wait in L1, which
    # is what shared memory leaves, so its tiles are small.
    large = [[64, 32, 4, 2, 168, 4]] if _suits_mma(qkv, cache, width) else []
    return [*([*large, [64, 32, 4, 3, 128, 0]] if batch > FEW_ROWS else ()), [64, 64, 4, 3, 0, 0]]


def _suits_mma(qkv: Tensor, cache: Tensor, width: int) -> bool:
    """A lane of `paged_mma` reads 16 aligned bytes at a time, and a slot of FP8 has two scales for each head."""
    heads = cache.shape[2]
    aligned = width == 128 and heads % 2 == 0 if cache.dtype == torch.uint8 else width in (64, 128)
    return qkv.dtype == torch.float16 and qkv.shape[1] // (heads * width) - 2 <= 8 and aligned
