"""The operators of the `inductor` and `triton` backends on a GPU. Their kernels are autotuned for each block."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from compile.backends.kernels import linear, matmul, quantized, rowwise
from compile.backends.kernels.flash import flash
from compile.backends.kernels.paged import paged
from compile.backends.kernels.sampler import sample
from compile.config.buckets import FEW_ROWS, SOME_ROWS
from compile.config.hardware import multiprocessors, seconds_per_call
from compile.graph.blocks import Attention, Block, empty
from compile.graph.operators import (
    Dense,
    KeyFrame,
    Matrix,
    Norm,
    Operators,
    Rotary,
    SamplerState,
    Step,
    Tree,
    batched,
    unbatched,
)
from compile.weights.matrices import FP8_BLOCK, Fp8Matrix, IntMatrix, QuantizedMatrix, Reordered

# The most weights to dequantize at once. Every decoder matrix is smaller, and an LM head goes in slices.
_MAX_DEQUANTIZED = 128 << 20


Kernel = Callable[..., Tensor]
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

# Another library costs the server memory and start-up time, so its kernel must be this much faster.
LIBRARY_MARGIN = 1.1


class Layer(NamedTuple):
    """The autotuning key of a linear layer: all that its kernel's speed depends on."""

    rows: int
    dtype: torch.dtype
    kind: str
    group: int
    stored: tuple[int, ...]
    inputs: int
    normed: bool
    gated: bool
    added: bool
    fp32: bool
    """Whether its result is FP32, whatever its input's type."""

    def tilings(self) -> list[list[int]]:
        if self.rows > FEW_ROWS:
            return matmul.tilings(self.rows, self.kind, self.group, self.dtype)
        return linear.tilings(self.rows, self.inputs, self.kind, self.group, self.dtype)


class _FusedLinear(Operators):
    """Sends each linear layer that the fused small-batch kernel supports to `fused`, and a 16-bit LM head too."""

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if self.rows(x) > FEW_ROWS or not isinstance(matrix, (Dense, QuantizedMatrix, Reordered)):
            return super().project(x, matrix, norm, gated, residual)
        return self._fuse(x, matrix, norm, gated, residual)

    def logits(self, x: Tensor, head: Matrix, norm: Norm) -> Tensor:
        if x.dtype == torch.float32:
            return self.project(x, head, norm)
        if self.rows(x) > FEW_ROWS or not isinstance(head, (Dense, QuantizedMatrix, Reordered)):
            return super().logits(x, head, norm)
        return self._fuse(x, head, norm, fp32=True)

    def multiply_fp32(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, (Dense, QuantizedMatrix)):
            return super().multiply_fp32(x, matrix)
        return self._fuse(x, matrix, fp32=True)

    def _fuse(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        fp32: bool = False,
    ) -> Tensor:
        if isinstance(matrix, Reordered):  # Permuting the inputs does not change their RMS.
            norm = norm and Norm(norm.weight.index_select(0, matrix.order), norm.eps)
            return self._fuse(x.index_select(1, matrix.order), matrix.inner, norm, gated, residual, fp32)
        assert isinstance(matrix, (Dense, QuantizedMatrix))
        weight, _, kind, group = weights = stored_as(matrix)
        flags = (norm is not None, gated, residual is not None, fp32)
        layer = Layer(self.rows(x), x.dtype, kind, group, tuple(weight.shape), matrix.inputs, *flags)
        return self.fused(layer, x.contiguous(), *weights, *(norm or (None, 0.0)), gated, residual)

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError


class _LayerCollector(_FusedLinear):
    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.layers: set[Layer] = set()

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        self.layers.add(layer)
        return x.new_empty(
            x.shape[0], layer.stored[0] // (1 + layer.gated), dtype=torch.float32 if layer.fp32 else None
        )


class LinearOperators(_FusedLinear):
    """Up to `FEW_ROWS` rows take one fused kernel. More take cuBLAS, on weights that are dequantized first.

    Two kinds stay quantized: FP8 on a GPU with FP8 tensor cores, and integers up to `SOME_ROWS` rows.
    The LM head never takes cuBLAS, as Inductor cannot ask it for an FP32 result in every supported torch.
    """

    LIBRARIES = True
    """Whether it may call cuBLAS, cuDNN and FlashAttention."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.rows)
        self.multiprocessors = multiprocessors()
        block.function(collector := _LayerCollector(block.rows))(*(empty(spec, "meta") for spec in block.uses[-1]))
        self._tilings = {layer: _fastest_tiling(layer) for layer in collector.layers}
        self.remark = "; ".join(f"{layer.kind} {layer.stored}: {tiling}" for layer, tiling in self._tilings.items())
        uses_fp8_activations = any(
            isinstance(part, Fp8Matrix) and part.uses_fp8_activations(block.rows) for part in block.owner.modules()
        )
        self._cublas = (
            self.LIBRARIES
            and uses_fp8_activations
            and all(use[0].shape[0] % 4 == 0 for use in block.uses)
            and _has_block_scaled_cublas()
        )

    def fused(self, layer: Layer, x: Tensor, *arguments: Any) -> Tensor:
        tiling = self._tilings[layer]
        out: Tensor = (
            matmul.matmul(x, *arguments[:4], None, "none", None, tiling, layer.fp32)
            if layer.rows > FEW_ROWS
            else linear.linear(x, *arguments, tiling, layer.fp32)
        )
        return out

    def multiply_fp32(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, IntMatrix) and self.rows(x) <= SOME_ROWS and matrix.has_int_kernel(x.dtype):
            codes, scales, kind, group = stored_as(matrix)
            assert scales is not None
            sums = quantized.split_k_sums
            return quantized.int_matmul(sums, x, codes, scales, kind, group, self.multiprocessors, fp32=True)
        return super().multiply_fp32(x, matrix)

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if gated or not self._uses_fp8(x, matrix):
            return super().project(x, matrix, norm, gated, residual)
        y = self._fp8_matmul(x, matrix, norm)
        return y if residual is None else residual + y

    def feed_forward(self, x: Tensor, norm: Norm, gate_up: Matrix, down: Matrix) -> Tensor:
        if not (self._uses_fp8(x, gate_up) and self._uses_fp8(x, down)):
            return super().feed_forward(x, norm, gate_up, down)
        return x + self._fp8_matmul(self.project(x, gate_up, norm), down, gated=True)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._uses_fp8(x, matrix):
            return self._fp8_matmul(x, matrix)
        if isinstance(matrix, QuantizedMatrix):
            codes, scales, kind, group = stored_as(matrix)
            assert scales is not None
            if isinstance(matrix, IntMatrix) and self.rows(x) <= SOME_ROWS and matrix.has_int_kernel(x.dtype):
                return quantized.int_matmul(quantized.split_k_sums, x, codes, scales, kind, group, self.multiprocessors)
            band = matrix.outputs // scales.shape[0]  # The outputs that share a row of scales.
            parts = [
                functional.linear(
                    x,
                    quantized.dequantize(
                        codes[rows], scales[rows.start // band : rows.stop // band], kind, group, x.dtype
                    ),
                )
                for rows in (
                    matrix.slices() if matrix.outputs * matrix.inputs > _MAX_DEQUANTIZED else [slice(0, matrix.outputs)]
                )
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return super().multiply(x, matrix)

    def _uses_fp8(self, x: Tensor, matrix: Matrix) -> bool:
        return isinstance(matrix, Fp8Matrix) and matrix.uses_fp8_activations(self.rows(x))

    def _fp8_matmul(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False) -> Tensor:
        """Unlike in `project`, the gate applies to x, before the product, as the norm does."""
        assert isinstance(matrix, Fp8Matrix)
        codes, scales = quantized.quantize_fp8(x.contiguous(), *(norm or (None, 0.0)), gated)
        aligned = not matrix.scheme.by_row and matrix.inputs % (4 * FP8_BLOCK) == 0
        kernel: Callable[..., Tensor] = (
            quantized.fp8_matmul_cublas if self._cublas and aligned else quantized.fp8_matmul
        )
        return kernel(codes, scales, matrix.codes.view(codes.dtype), matrix.scales, x.dtype)


def stored_as(matrix: Dense | QuantizedMatrix) -> tuple[Tensor, Tensor | None, str, int]:
    if isinstance(matrix, Dense):
        return matrix.weight, None, "plain", 1
    kind = "fp8" if isinstance(matrix, Fp8Matrix) else f"int{matrix.scheme.bits}"
    return matrix.codes, matrix.scales, kind + "_rows" * matrix.scheme.by_row, matrix.scheme.group


def _has_block_scaled_cublas() -> bool:
    x, scales = torch.zeros(512, 512, device="cuda").to(torch.float8_e4m3fn), torch.ones(4, 512, device="cuda")
    with suppress(RuntimeError, NotImplementedError, ValueError):
        quantized.fp8_matmul_cublas(x, scales, x, scales[:, :4].contiguous(), torch.float16)
        return True
    return False


def _fastest_tiling(layer: Layer) -> list[int]:
    """Times each tiling on rotating copies of the weight, as in a real model no layer finds its own in L2."""
    candidates = layer.tilings()
    if len(candidates) == 1:
        return candidates[0]
    # The values do not affect the time, so the memory is left uninitialized.
    weights = [torch.empty(layer.stored, dtype=layer.dtype if layer.kind == "plain" else torch.uint8, device="cuda")]
    copies = min(48, 2 * torch.cuda.get_device_properties("cuda").L2_cache_size // weights[0].nbytes + 1)
    weights += [torch.empty_like(weights[0]) for _ in range(copies - 1)]
    words = torch.float32 if layer.kind.startswith("fp8") else torch.int32
    scales = torch.zeros(layer.stored[0], layer.inputs // max(layer.group, 32), dtype=words, device="cuda")
    x, residual = (torch.ones(layer.rows, n, dtype=layer.dtype, device="cuda") for n in (layer.inputs, layer.stored[0]))
    rest = (x[0] if layer.normed else None, 1e-6, layer.gated, residual if layer.added else None)
    rotating = itertools.cycle(weights)

    def run(tiling: list[int]) -> None:
        operands = (x, next(rotating), scales, layer.kind, layer.group)
        if layer.rows > FEW_ROWS:
            matmul.launch(matmul.kernel, *operands, None, "none", None, tiling, layer.fp32)
        else:
            linear.launch(lambda kernel: kernel, *operands, *rest, tiling, layer.fp32)

    def timed(tilings: list[list[int]]) -> Iterator[tuple[float, list[int]]]:
        for tiling in tilings:
            with suppress(Exception):  # Too much shared memory, or a tile that an older Triton refuses.
                yield seconds_per_call(functools.partial(run, tiling), "cuda", 0.05, max(copies, 4)), tiling

    ranked = sorted(timed(candidates))
    ranked += timed(linear.with_prefetch([tiling for _, tiling in ranked[:3]]))
    return min(ranked, default=(0.0, candidates[-1]))[1]


class GpuOperators(LinearOperators):
    """The `inductor` backend's."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        if shape := block.attention(block.typical()):
            dtype = getattr(torch, block.typical()[0].dtype)
            kernels = candidates(shape, dtype, len(block.uses) == 1, self.LIBRARIES)
            self.kernel, self.remark = _fastest_attention(kernels, shape, dtype)

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # Private API, torch 2.8 to 2.14. On a GPU it is cuBLASLt's GELU epilogue, which is the tanh form.
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)

    def rotate(self, qkv: Tensor, heads: int, rotary: Rotary) -> Tensor:
        norm, eps, cos, sin = rotary
        rotated: Tensor = rowwise.rotate(qkv.contiguous(), heads, norm, eps, cos.contiguous(), sin.contiguous())
        return rotated

    def splice(self, frame: KeyFrame, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        whole: tuple[Tensor, Tensor] = rowwise.splice(k, v, *frame)
        return whole

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        return self.kernel(q, k, v, [] if length is None else [length], False)

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        mask = [] if tree is None else [tree.prefix_length, tree.end, tree.prefix_keys, tree.prefix_values]
        return self.kernel(q, k, v, mask, True)

    def attend_at(self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, end: Tensor) -> Tensor:
        return self.kernel(q, k, v, [end], True, indices=indices)

    def attend_paged(self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool) -> Tensor:
        wide = qkv.dtype == torch.float32
        if decode:  # Split the keys enough to give every multiprocessor a few thread blocks.
            splits = 1 << (4 * self.multiprocessors // (cache.shape[2] * self.rows(qkv)) | 2).bit_length() - 1
            splits, tiling = min(splits, 16), [16, 32, 4, 2] if wide else [16, 64, 4, 3]
        else:
            splits, tiling = 0, [32, 32, 4, 2] if wide else [64, 64, 4, 3]
        out: Tensor = paged(qkv, *rotary, cache, *step, splits, tiling)
        return out

    def sample(self, logits: Tensor, sequences: Tensor, state: SamplerState) -> Tensor:
        sampled: Tensor = sample(logits, sequences, *state)
        return sampled


# Private API, torch 2.8 to 2.14: these two name their kernel, where the public function would choose its own.
def _cudnn(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    op = torch.ops.aten._scaled_dot_product_cudnn_attention
    return unbatched(op(batched(q), batched(k), batched(v), None, False, 0.0, causal)[0])


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], causal: bool) -> Tensor:
    return unbatched(torch.ops.aten._scaled_dot_product_flash_attention(*map(batched, (q, k, v)), 0.0, causal)[0])


def candidates(shape: Attention, dtype: torch.dtype, fixed: bool, libraries: bool) -> dict[str, Kernel]:
    tilings = TILINGS[-1:] if dtype == torch.float32 else TILINGS
    found: dict[str, Kernel] = {
        f"Triton {list(tiling)}": functools.partial(flash, tiling=list(tiling)) for tiling in tilings
    }
    if libraries and not shape.masked and dtype != torch.float32:
        found["FlashAttention"] = _flash_attention
        if fixed:  # cuDNN compiles a plan for every length, each time a package loads.
            found["cuDNN"] = _cudnn
    return found


def _fastest_attention(kernels: dict[str, Kernel], shape: Attention, dtype: torch.dtype) -> tuple[Kernel, str]:
    """With a remark on how each did."""
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    length = max(shape.sequence, shape.tokens)
    q, k, v = torch.randn(length, sum(heads), shape.head_dim, dtype=dtype, device="cuda").split(heads, 1)
    q, everything = q[: shape.tokens], torch.full((length,), length, dtype=torch.int32, device="cuda")
    prefix = torch.randn(shape.prefix, *k.shape[1:], dtype=dtype, device="cuda")
    mask = [everything[:1] * 0 + shape.prefix // 2, everything, prefix, prefix] if shape.causal else [everything[:1]]
    indexed = {}
    if shape.causal and shape.sequence:
        mask, indexed = [everything], {"indices": torch.linspace(0, length - 1, shape.tokens, device="cuda").int()}

    times = {}
    for name, kernel in kernels.items():
        with suppress(Exception):  # Each library refuses some GPUs and head sizes, with an error of its own.
            times[name] = seconds_per_call(
                functools.partial(kernel, q, k, v, mask * shape.masked, shape.causal, **indexed), "cuda"
            )
    if not times:
        raise RuntimeError(f"no attention kernel runs on this GPU for {shape}")
    ranked = sorted(times, key=lambda name: times[name] * (1 if name.startswith("Triton") else LIBRARY_MARGIN))
    remark = "attention: " + "; ".join(f"{name} {times[name] * 1e6:.0f} µs" for name in ranked)
    return kernels[ranked[0]], remark
