"""Inductor's operators for generation on a GPU. A step of a few tokens is six launches a layer."""

import torch
import triton
from torch import Tensor

from compile.backends.kernels.linear import MAX_ROWS, linear
from compile.backends.kernels.paged import paged
from compile.backends.kernels.sampler import sample
from compile.models.operators import Draw, Norm, Operators, Step, Turn


class GenerationOperators(Operators):
    """For a block of at most so many rows, on a GPU of so many multiprocessors."""

    def __init__(self, rows: int, multiprocessors: int) -> None:
        self._rows, self._multiprocessors = rows, multiprocessors

    def project(
        self, x: Tensor, weight: Tensor, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if self._rows > MAX_ROWS:
            return super().project(x, weight, norm, gated, residual)
        gain, eps = norm or (None, 0.0)
        tiling = linear_tiling(self._rows, weight, gated, self._multiprocessors)
        out: Tensor = linear(x, weight, gain, eps, gated, residual, self._rows == 1, tiling)
        return out

    def attend_paged(self, qkv: Tensor, turn: Turn, cache: Tensor, step: Step, decode: bool) -> Tensor:
        wide = qkv.dtype == torch.float32
        if decode:  # Enough parts to give every multiprocessor some.
            parts = triton.next_power_of_2(self._multiprocessors // (cache.shape[2] * self._rows) + 1)
            parts, tiling = min(max(parts, 4), 32), [16, 32 if wide else 64, 4, 2]
        else:
            parts, tiling = 0, [32, 32, 4, 2] if wide else [64, 64, 4, 3]
        out: Tensor = paged(qkv, *turn, cache, *step, parts, tiling)
        return out

    def draw(self, logits: Tensor, sequences: Tensor, draw: Draw) -> Tensor:
        drawn: Tensor = sample(logits, sequences, *draw)
        return drawn


def linear_tiling(rows: int, weight: Tensor, gated: bool, multiprocessors: int) -> list[int]:
    inputs = max(16, min(weight.shape[1] & -weight.shape[1], 1024))
    if rows == 1:
        return [4, inputs, 1, 4, 1]
    return [16, min(inputs, 512 // weight.element_size()), 1, 4, 3]
