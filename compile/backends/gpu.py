"""The operators of the `inductor` and `triton` backends on a GPU. Their kernels are autotuned for each block."""

import torch
from torch import Tensor

from compile.backends import attention, tuning
from compile.backends.kernels import overlap, paged, rowwise
from compile.backends.kernels.flash import flash
from compile.backends.kernels.sampler import sample
from compile.backends.linear_layers import LinearOperators
from compile.config.hardware import multiprocessors
from compile.graph.blocks import Block, empty
from compile.graph.operators import KeyFrame, Operators, Rotary, SamplerState, Step, Tree


class _PagedProbe(Operators):
    found: tuple[Tensor, Rotary, Tensor, Step, bool] | None = None

    def attend_paged(self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool) -> Tensor:
        self.found = qkv, rotary, cache, step, decode
        return super().attend_paged(qkv, rotary, cache, step, decode)


class GpuOperators(LinearOperators):
    """With `libraries`, it may call cuBLAS, cuDNN and FlashAttention, which need torch."""

    _attend: attention.AttentionKernel

    def __init__(self, block: Block, libraries: bool) -> None:
        overlap.TIMED.set(not libraries)  # Only launch lists, which call no library, have programmatic dependencies.
        super().__init__(block, libraries)
        if shape := block.attention(block.typical()):
            dtype = getattr(torch, block.typical()[0].dtype)
            kernels = attention.candidates(shape, dtype, len(block.uses) == 1, libraries)
            self._attend, remark = tuning.fastest_attention(kernels, shape, dtype)
            self.remarks.append(remark)
        block.function(probe := _PagedProbe())(*(empty(spec, "meta") for spec in block.typical()))
        if probe.found:
            qkv, rotary, cache, step, decode = probe.found
            tilings = paged.tilings(qkv, cache, 2 * rotary.cos.shape[1], len(step.sequences), decode, multiprocessors())
            self._paged = tuning.fastest_paged(tilings, qkv, rotary, cache, step)
            self.remarks.append(f"paged attention: {self._paged}")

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

    def attend_paged(self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool) -> Tensor:
        out: Tensor = paged.paged(qkv, *rotary, cache, *step, *self._paged)
        return out

    def sample(self, logits: Tensor, sequences: Tensor, state: SamplerState) -> Tensor:
        sampled: Tensor = sample(logits, sequences, *state)
        return sampled


def _mask(tree: Tree | None) -> list[Tensor]:
    return [] if tree is None else [tree.prefix_length, tree.end, tree.prefix_keys, tree.prefix_values]
