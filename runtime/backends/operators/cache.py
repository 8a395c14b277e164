"""The two layouts of a layer's cache, which the GPU's kernels share.

A plain one is [places, 2, KV heads, D]. One in FP8 is uint8 [places, 2, KV heads, D + 4], where a place's bytes are
all its E4M3 codes and then a float32 scale for each head's key and value.
"""

import torch
from torch import Tensor

SCALE_BYTES = 4
# A head's largest value becomes a code between this and its double. A scale is a power of two, which rounds nothing.
PEAK_CODE = 128.0
SMALLEST_PEAK = 2.0**-60
EXPONENT = 0x7F800000


def encode(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys and values [T, 2, KV heads, D], as a cache of this type holds them."""
    if dtype != torch.uint8:
        return entries
    peaks = entries.abs().amax(-1, keepdim=True).float().clamp(min=SMALLEST_PEAK)
    scales = (peaks.view(torch.int32) & EXPONENT).view(torch.float32) / PEAK_CODE
    codes = (entries / scales).to(torch.float8_e4m3fn)
    joined = torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in (codes, scales)], 1)
    return joined.view(*entries.shape[:-1], entries.shape[-1] + SCALE_BYTES)


def decode(places: Tensor, dtype: torch.dtype) -> Tensor:
    if places.dtype != torch.uint8:
        return places
    heads, size = places.shape[:-1], 2 * places.shape[2] * (places.shape[3] - SCALE_BYTES)
    codes, scales = places.flatten(1).tensor_split([size], 1)
    values = codes.view(torch.float8_e4m3fn).float().view(*heads, -1)
    return (values * scales.contiguous().view(torch.float32).view(*heads, 1)).to(dtype)
