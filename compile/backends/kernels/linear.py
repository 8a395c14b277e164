"""A linear layer for a few rows, where reading the weight is all the work. Each launch costs as much as reading
several megabytes, so the norm before it, and the gate or the residual after it, are part of the same kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

MAX_ROWS = 16


@triton.jit
def _weights(weight, outputs, inputs, N: tl.constexpr, K: tl.constexpr, EVEN: tl.constexpr):  # type: ignore[no-untyped-def]
    at = weight + outputs * K + inputs
    if EVEN:
        return tl.load(at, eviction_policy="evict_first")
    else:  # noqa: RET505  Triton compiles what follows a return.
        return tl.load(at, (outputs < N) & (inputs < K), 0.0, eviction_policy="evict_first")


@triton.jit
def _finish(y, up, squares, residual, out, at, real, EPS: tl.constexpr, K: tl.constexpr, NORM: tl.constexpr,  # type: ignore[no-untyped-def]
            GATED: tl.constexpr):  # fmt: skip
    if NORM:
        scale = tl.rsqrt(squares / K + EPS)
        y, up = y * scale, up * scale
    if GATED:
        y = y * tl.sigmoid(y) * up
    tl.store(out + at, (y + residual).to(out.dtype.element_ty), real)


@triton.jit
def one_row(  # type: ignore[no-untyped-def]
    x, weight, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    before = tl.load(residual + outputs, outputs < N).to(tl.float32) if ADD else 0.0
    y, up = tl.zeros((OUTPUTS, INPUTS), tl.float32), tl.zeros((OUTPUTS, INPUTS), tl.float32)
    squares = tl.zeros((1, INPUTS), tl.float32)
    for first in tl.static_range(0, K, INPUTS):
        inputs = first + tl.arange(0, INPUTS)[None, :]
        values = tl.load(x + inputs, inputs < K, 0.0).to(tl.float32)
        if NORM:
            squares += values * values
            values *= tl.load(norm + inputs, inputs < K, 0.0).to(tl.float32)
        y += _weights(weight, outputs[:, None], inputs, N, K, EVEN).to(tl.float32) * values
        if GATED:
            up += _weights(weight + N * K, outputs[:, None], inputs, N, K, EVEN).to(tl.float32) * values
    _finish(tl.sum(y, 1), tl.sum(up, 1), tl.sum(squares), before, out, outputs, outputs < N, EPS, K, NORM, GATED)


@triton.jit
def few_rows(  # type: ignore[no-untyped-def]
    x, weight, norm, residual, out, rows,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LANES: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    """Each of LANES warps takes its own part of the inputs, as a tile this small has no other work to share."""
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    tokens = tl.arange(0, 16)
    at, real = tokens[None, :] * N + outputs[:, None], (tokens[None, :] < rows) & (outputs[:, None] < N)
    before = tl.load(residual + at, real).to(tl.float32) if ADD else 0.0
    if LANES == 1:
        along, down = tl.arange(0, INPUTS)[None, :], tl.arange(0, INPUTS)[:, None]
        lines, across = outputs[:, None], tokens[None, :]
        y, squares = tl.zeros((OUTPUTS, 16), tl.float32), tl.zeros((16, 16), tl.float32)
    else:
        lanes = tl.arange(0, LANES)[:, None, None] * INPUTS
        along, down = lanes + tl.arange(0, INPUTS)[None, None, :], lanes + tl.arange(0, INPUTS)[None, :, None]
        lines, across = outputs[None, :, None], tokens[None, None, :]
        y, squares = tl.zeros((LANES, OUTPUTS, 16), tl.float32), tl.zeros((LANES, 16, 16), tl.float32)
    up = y
    for first in tl.range(0, K, LANES * INPUTS):
        values = tl.load(x + across * K + first + down, (across < rows) & (first + down < K), 0.0)
        gate = _weights(weight, lines, first + along, N, K, EVEN)
        if NORM:
            # The gain goes on the weights: on x, which is not yet normalised, it could overflow.
            gain = tl.load(norm + first + along, first + along < K, 0.0)
            gate *= gain
            turned = tl.trans(values) if LANES == 1 else tl.trans(values, 0, 2, 1)
            squares = tl.dot(turned, values, squares, input_precision="ieee")
        y = tl.dot(gate, values, y, input_precision="ieee")
        if GATED:
            second = _weights(weight + N * K, lines, first + along, N, K, EVEN)
            up = tl.dot(second * gain if NORM else second, values, up, input_precision="ieee")
    if LANES > 1:
        y, up, squares = tl.sum(y, 0), tl.sum(up, 0), tl.sum(squares, 0)
    diagonal = tl.sum(tl.where(tokens[:, None] == tokens[None, :], squares, 0.0), 0)
    _finish(y, up, diagonal[None, :], before, out, at, real, EPS, K, NORM, GATED)


def launch(
    function: Any, x: Tensor, weight: Tensor, norm: Tensor | None, eps: float, gated: bool, residual: Tensor | None,
    tiling: list[int],
) -> Tensor:  # fmt: skip
    """`tiling` is the outputs and inputs in a tile, the lanes, the warps and the pipeline's stages."""
    outputs, inputs, lanes, warps, stages = tiling
    rows, n, k = x.shape[0], weight.shape[0] // (1 + gated), weight.shape[1]
    out = torch.empty((rows, n), dtype=x.dtype, device=x.device)
    function[((n + outputs - 1) // outputs,)](
        x, weight, x if norm is None else norm, x if residual is None else residual, out, rows,
        N=n, K=k, EPS=eps, NORM=norm is not None, GATED=gated, ADD=residual is not None,
        OUTPUTS=outputs, INPUTS=inputs, LANES=lanes, EVEN=n % outputs == 0 and k % (lanes * inputs) == 0,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton_op("stillframe::linear", mutates_args=())
def linear(
    x: Tensor, weight: Tensor, norm: Tensor | None, eps: float, gated: bool, residual: Tensor | None, single: bool,
    tiling: list[int],
) -> Tensor:  # fmt: skip
    return launch(
        wrap_triton(one_row) if single else wrap_triton(few_rows), x, weight, norm, eps, gated, residual, tiling
    )
