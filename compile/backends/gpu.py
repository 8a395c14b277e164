"""The operators of the `inductor` and `triton` backends on a GPU. Their kernels are autotuned for each block."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile.backends import attention, products, tuning
from compile.backends.attention import Paged
from compile.backends.kernels import fp8, overlap, rowwise
from compile.backends.kernels.flash import flash
from compile.backends.kernels.sampler import sample
from compile.backends.linear_layers import LinearOperators
from compile.backends.products import Product
from compile.graph.blocks import Block, empty
from compile.graph.operators import KeyFrame, Matrix, Rotary, SamplerState, Step, Tree
from compile.weights.matrices import FP8_BLOCK
from runtime.package.manifest import Spec

# One length alone may happen to suit a tile.
_TYPICAL_LENGTHS, _SPREAD_LENGTHS = 2, 4


class _TunedOperators(LinearOperators):
    """Hands `compute` each call whose kernel is autotuned: a `Product`, or paged attention."""

    def project_paged(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool, matrix: Matrix,
        residual: Tensor | None,
    ) -> Tensor:  # fmt: skip
        rounds = self.uses_fp8(qkv, matrix) and 2 * rotary.cos.shape[1] == FP8_BLOCK
        attended, scales = self.compute(Paged(qkv, rotary, cache, step, decode, rounds))
        if rounds:
            return self.project_fp8(attended, scales, matrix, qkv.dtype, residual)
        return self.project(attended, matrix, residual=residual)


class _Collector(_TunedOperators):
    """Lists a block's autotuned calls in order, by running it on meta tensors of these shapes."""

    def __init__(self, block: Block, specs: Sequence[Spec], libraries: bool) -> None:
        super().__init__(block.rows, libraries)
        self.found: dict[object, Any] = {}
        block.function(self)(*(empty(spec, "meta") for spec in specs))

    def compute(self, call: Product | Paged) -> Any:
        if isinstance(call, Paged):
            self.found[call.key()] = call
            y = self.attend_paged(call.qkv, call.rotary, call.cache, call.step, call.decode)
            return fp8.quantize(y, None, 0.0, False) if call.fp8 else (y, None)
        # A last layer takes one matrix twice: for every token's keys, and for a few rows' queries.
        self.found[call.key()] = max(self.found.get(call.key(), call), call, key=lambda product: len(product.x))
        y = call.x.new_empty((call.x.shape[0], len(call.matrix.weight) // (1 + call.gated)), dtype=call.dtype)
        return fp8.quantize(y, None, 0.0, False) if call.gated and call.x_scales is not None else y


class GpuOperators(_TunedOperators):
    """With `libraries`, it may call cuBLAS, cuDNN and FlashAttention, which need torch."""

    _attend: attention.AttentionKernel

    def __init__(self, block: Block, libraries: bool) -> None:
        super().__init__(block.rows, libraries)
        # Only launch lists, which call no library, have programmatic dependencies.
        overlaps = not libraries and torch.cuda.get_device_capability() >= overlap.CAPABILITY
        with overlap.overlapping(overlaps):
            rankings = _rank_kernels(block, libraries)
            if overlaps and block.rows == 1:
                rankings = dict(zip(rankings, tuning.rank_in_chain(list(rankings.values())), strict=True))
        self._kernels = {key: ranking.kernel for key, ranking in rankings.items()}
        self.remarks = [ranking.remark for ranking in rankings.values()]
        if shape := block.attention(block.typical()):
            dtype = getattr(torch, block.typical()[0].dtype)
            kernels = attention.candidates(shape, dtype, len(block.uses) == 1, libraries)
            self._attend, remark = tuning.fastest_attention(kernels, shape, dtype)
            self.remarks.append(remark)

    def compute(self, call: Product | Paged) -> Any:
        return self._kernels[call.key()](call)

    def rotate(self, qkv: Tensor, heads: int, rotary: Rotary) -> Tensor:
        norm, eps, cos, sin = rotary
        rotated: Tensor = rowwise.rotate(qkv.contiguous(), heads, norm, eps, cos.contiguous(), sin.contiguous())
        return rotated

    def splice(self, frame: KeyFrame, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        whole: tuple[Tensor, Tensor] = rowwise.splice(k, v, *frame)
        return whole

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        return self._attend(q, k, v, [] if length is None else [length], False)

    def attend_each(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._attend(q, k, v, [], False)

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        return self._attend(q, k, v, _mask(tree), True)

    def attend_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, tree: Tree | None) -> Tensor:
        if self.libraries:
            return super().attend_rows(q, k, v, rows, tree)
        attended: Tensor = flash(q, k, v, _mask(tree), True, list(attention.TILINGS[-1]), rows)
        return attended

    def attend_at(self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, end: Tensor) -> Tensor:
        return self._attend(q, k, v, [end], True, indices=indices)

    def sample(self, logits: Tensor, sequences: Tensor, state: SamplerState) -> Tensor:
        sampled: Tensor = sample(logits, sequences, *state)
        return sampled


def _mask(tree: Tree | None) -> list[Tensor]:
    return [] if tree is None else [tree.prefix_length, tree.end, tree.prefix_keys, tree.prefix_values]


def _rank_kernels(block: Block, libraries: bool) -> dict[object, tuning.Ranking]:
    timed = [_Collector(block, specs, libraries).found for specs in _timed_uses(block)]
    aligned, rankings = all(specs[0].shape[0] % 4 == 0 for specs in block.uses), {}
    # The longest shapes decide which calls there are, as the block's symbolic length does.
    for key, longest in _Collector(block, block.uses[-1], libraries).found.items():
        calls = [found[key] for found in timed if key in found] or [longest]
        if isinstance(longest, Paged):
            rankings[key] = tuning.rank(attention.paged_candidates(calls[0]), calls)
        else:
            rankings[key] = tuning.rank(products.candidates(calls[0], libraries, aligned), calls)
    return rankings


def _timed_uses(block: Block) -> list[tuple[Spec, ...]]:
    """A main block is tuned for its typical request, and any other, such as a prefill's, over its range."""
    if block.main:
        return block.uses[block.uses.index(block.typical()) :][:_TYPICAL_LENGTHS]
    return block.uses[:: -math.ceil(len(block.uses) / _SPREAD_LENGTHS)]
