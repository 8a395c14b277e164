"""The memory-bound steps between a layer's products, with a program for each token.

Inductor's own kernels for them read their inputs twice, and take two to four times as long on a small GPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton


@triton.jit
def norm_kernel(x, weight, out, K: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, inputs = tl.program_id(0) * K, tl.arange(0, WIDTH)
    values = tl.load(x + row + inputs, inputs < K, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / K + EPS) * tl.load(weight + inputs, inputs < K, 0.0).to(tl.float32)
    tl.store(out + row + inputs, values.to(out.dtype.element_ty), inputs < K)


def launch_rms_norm(function: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    function[(x.shape[0],)](x, weight, out, K=x.shape[1], WIDTH=width, EPS=eps, num_warps=4)
    return out


@triton_op("stillframe::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return launch_rms_norm(wrap_triton(norm_kernel), x, weight, eps)


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    qkv, norm, cos, sin, out,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    token, heads, dims = tl.program_id(0), tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, valid = heads * (2 * HALF) + dims, (heads < HEADS) & (dims < HALF)
    first = tl.load(qkv + token * STRIDE + at, valid, 0.0).to(tl.float32)
    second = tl.load(qkv + token * STRIDE + at + HALF, valid, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + EPS)
        first *= scale * tl.load(norm + at, valid, 0.0).to(tl.float32)
        second *= scale * tl.load(norm + at + HALF, valid, 0.0).to(tl.float32)
    cosine, sine = tl.load(cos + token * HALF + dims, dims < HALF), tl.load(sin + token * HALF + dims, dims < HALF)
    row = out + token * (HEADS * 2 * HALF)
    tl.store(row + at, (first * cosine - second * sine).to(out.dtype.element_ty), valid)
    tl.store(row + at + HALF, (second * cosine + first * sine).to(out.dtype.element_ty), valid)


def launch_rotate(
    function: Any, qkv: Tensor, heads: int, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor
) -> Tensor:
    """The first `heads` of qkv [T, more heads, D], after their norm and RoPE."""
    tokens, total, width = qkv.shape
    out = torch.empty((tokens, heads, width), dtype=qkv.dtype, device=qkv.device)
    function[(tokens,)](
        qkv, qkv if norm is None else norm, cos, sin, out, STRIDE=total * width, HEADS=heads, HALF=width // 2,
        ROWS=triton.next_power_of_2(heads), WIDTH=triton.next_power_of_2(width // 2), NORM=norm is not None, EPS=eps,
        num_warps=4,
    )  # fmt: skip
    return out


@triton_op("stillframe::rotate", mutates_args=())
def rotate(qkv: Tensor, heads: int, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return launch_rotate(wrap_triton(rotary_kernel), qkv, heads, norm, eps, cos, sin)


@triton.jit
def splice_kernel(  # type: ignore[no-untyped-def]
    k, v, keys, values, sources, targets, whole_k, whole_v,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A row is a text token, or one of the GROUP patches of an image token."""
    row, along = tl.program_id(0), tl.arange(0, WIDTH)
    source, patch, valid = tl.load(sources + row // GROUP), row % GROUP, along < SIZE
    if source >= 0:
        key = tl.load(k + (source * GROUP + patch) * K_STRIDE + along, valid)
        value = tl.load(v + (source * GROUP + patch) * V_STRIDE + along, valid)
        target = tl.load(targets + source)
        tl.store(keys + (target * GROUP + patch) * SIZE + along, key, valid & (target > 0))
        tl.store(values + (target * GROUP + patch) * SIZE + along, value, valid & (target > 0))
    else:
        key = tl.load(keys + (patch - source * GROUP) * SIZE + along, valid)
        value = tl.load(values + (patch - source * GROUP) * SIZE + along, valid)
    tl.store(whole_k + row * SIZE + along, key, valid)
    tl.store(whole_v + row * SIZE + along, value, valid)


def launch_splice(
    function: Any, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, sources: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    group, size = keys.shape[1] if keys.ndim == 4 else 1, k.shape[1] * k.shape[2]
    rows = sources.shape[0] * group
    whole_k, whole_v = (torch.empty((rows, *k.shape[1:]), dtype=k.dtype, device=k.device) for _ in range(2))
    function[(rows,)](
        k, v, keys, values, sources, targets, whole_k, whole_v, K_STRIDE=k.stride(0), V_STRIDE=v.stride(0),
        GROUP=group, SIZE=size, WIDTH=triton.next_power_of_2(size), num_warps=2,
    )  # fmt: skip
    return whole_k, whole_v


@triton_op("stillframe::splice", mutates_args=("keys", "values"))
def splice(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, sources: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    return launch_splice(wrap_triton(splice_kernel), k, v, keys, values, sources, targets)
