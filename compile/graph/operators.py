"""The operators that a backend may replace with its own, and the weight matrices that they take.

These definitions say what each must compute. Norms and rotations work in FP32, where no square can overflow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime.device.operators import register

# Where a kernel must round the LM head's logits to BF16, this many of a row's largest are computed again in FP32.
REFINED = 256


class Matrix(nn.Module, ABC):
    """A linear layer's weight, [outputs, inputs]. It may fuse several of the checkpoint's, which are its `parts`.

    Models know only this interface. `compile.weights.matrices` has the quantized kinds.
    """

    def __init__(self, inputs: int, *parts: int) -> None:
        super().__init__()
        self.inputs, self.parts, self.outputs = inputs, parts, sum(parts)

    @abstractmethod
    def multiply(self, x: Tensor, ops: "Operators") -> Tensor:
        """x [T, inputs] → [T, outputs]"""

    def multiply_fp32(self, x: Tensor, ops: "Operators") -> Tensor:
        """`multiply`, with the sums left in FP32."""
        return ops.multiply(x.float(), self)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Looks up rows, as an embedding."""
        raise NotImplementedError(f"{type(self).__name__} cannot serve as an embedding.")

    def last(self, count: int) -> "Matrix":
        """A matrix that ends with this one's last `count` rows, and may have more."""
        return self


class Dense(Matrix):
    def __init__(self, inputs: int, *parts: int, weight: Tensor | None = None) -> None:
        super().__init__(inputs, *parts)
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs)) if weight is None else weight

    def multiply(self, x: Tensor, ops: "Operators") -> Tensor:
        return functional.linear(x, self.weight)

    def multiply_fp32(self, x: Tensor, ops: "Operators") -> Tensor:
        return ops.multiply(x, self) if x.dtype == torch.float32 else ops.linear_fp32(x, self.weight)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return functional.embedding(ids, self.weight)

    def last(self, count: int) -> Matrix:
        return Dense(self.inputs, count, weight=self.weight[self.outputs - count :])


class Tree(NamedTuple):
    """A tree attention mask. Token i attends to a cached prefix, and to token j when j ≤ i < end[j]."""

    end: Tensor  # [T]
    prefix_keys: Tensor  # [P, KV heads, D]
    prefix_values: Tensor
    prefix_length: Tensor  # [1]


class KeyFrame(NamedTuple):
    """One layer's keys and values of every camera's key frame, and where this pass's T tokens meet them."""

    keys: Tensor  # [rows, heads, D], or [rows, patches, heads, D]. Row 0 belongs to no camera.
    values: Tensor
    sources: Tensor  # [S]: for each token of the whole sequence, its row in this pass, or minus its stored row
    targets: Tensor  # [T]: the row that stores each of this pass's tokens, or 0


class KeyedTree(NamedTuple):
    """A tree attention mask over a sequence of S tokens, of which a key frame holds all but this pass's T."""

    frame: KeyFrame
    indices: Tensor  # [T]: each token's index in the sequence
    end: Tensor  # [S], as in `Tree`


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    """RoPE for queries and keys, after an RMSNorm on each head (QK-norm) if the model has one."""

    norm: Tensor | None  # [heads + KV heads, D]
    eps: float
    cos: Tensor  # [T, D / 2]
    sin: Tensor

    def __call__(self, heads: Tensor, first: int = 0) -> Tensor:
        """[T, heads, D]. Casting before the concatenation saves an FP32 buffer."""
        x = heads.float() if self.norm is None else rms_norm(heads, self.norm[first:], self.eps)
        half, dtype = self.cos.shape[-1], heads.dtype
        low, high, cos, sin = x[..., :half], x[..., half:], self.cos[:, None], self.sin[:, None]
        return torch.cat([(low * cos - high * sin).to(dtype), (high * cos + low * sin).to(dtype)], -1)


class Step(NamedTuple):
    """One step of continuous batching. `runtime.package.columns` describes these tensors and `SamplerState`'s."""

    tokens: Tensor  # [T, columns]
    sequences: Tensor  # [R, columns]


class SamplerState(NamedTuple):
    picks: Tensor  # [R, picks]
    allowed: Tensor  # [R, V / 32]
    history: Tensor  # [slots, 2, V]
    latest: Tensor  # [slots]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computes in FP32, and returns FP32."""
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight.float()


def swiglu(y: Tensor) -> Tensor:
    """y is the gate's outputs, and then the up projection's."""
    half = y.shape[1] // 2
    return functional.silu(y[:, :half]) * y[:, half:]


def refine_largest(y: Tensor, x: Tensor, rows: Callable[[Tensor], Tensor]) -> Tensor:
    """Computes the largest of each row's rounded sums y again in FP32. `rows` looks up rows of the matrix."""
    largest = y.topk(min(REFINED, y.shape[1])).indices
    weights = rows(largest.flatten()).view(*largest.shape, x.shape[1])
    return y.scatter(1, largest, (weights.float() * x.float()[:, None]).sum(2))


def count(rows: Tensor) -> Tensor:
    """0, 1, 2… for each row."""
    return torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)


class Operators:
    """Queries are [T, heads, D], and keys and values [T, KV heads, D]. Attention returns the shape of its queries."""

    def __init__(self, max_rows: int = 0) -> None:
        self._max_rows = max_rows

    def rows(self, x: Tensor) -> int:
        """The number of rows to choose a kernel for. Where the length is symbolic, that is the block's maximum."""
        return x.shape[0] if isinstance(x.shape[0], int) else self._max_rows

    def select(self, condition: Tensor, x: Tensor, other: Tensor | int) -> Tensor:
        return torch.where(condition, x, other)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, weight, bias)

    def linear_residual(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return residual + self.linear(x, weight, bias)

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """A text model's linear layer, with the norm before it and the SiLU gate or the residual after it."""
        y = self.multiply(x if norm is None else rms_norm(x, *norm).to(x.dtype), matrix)
        y = swiglu(y) if gated else y
        return y if residual is None else residual + y

    def feed_forward(self, x: Tensor, norm: Norm, gate_up: Matrix, down: Matrix, residual: Tensor | None) -> Tensor:
        """The gated MLP, with its norm."""
        return self.project(self.project(x, gate_up, norm, gated=True), down, residual=residual)

    def logits(self, x: Tensor, head: Matrix, norm: Norm) -> Tensor:
        """`project` for the LM head, in FP32. BF16 would round a logit of 20 to an eighth: 3 points of an answer."""
        return self.multiply_fp32(rms_norm(x, *norm).to(x.dtype), head)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply(x, self)

    def multiply_fp32(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply_fp32(x, self)

    def linear_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        """The FP32 product of two 16-bit operands. It must hold no FP32 copy of the weight."""
        register()
        y: Tensor = torch.ops.stillframe.linear_fp32(x, weight)
        return y

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        return functional.gelu(x, approximate=approximate)

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A linear layer and then tanh GELU."""
        return self.gelu(self.linear(x, weight, bias), "tanh")

    def split_heads(self, qkv: Tensor, rotary: Rotary, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """[T, (heads + 2 KV heads) × D] → q [T, heads, D] and k [T, KV heads, D], which are rotated, and v"""
        qkv = qkv.unflatten(1, (-1, 2 * rotary.cos.shape[1]))
        heads = qkv.shape[1] - 2 * kv_heads
        qk = self.rotate(qkv, heads + kv_heads, rotary)
        return qk[:, :heads], qk[:, heads:], qkv[:, heads + kv_heads :]

    def rotate(self, qkv: Tensor, heads: int, rotary: Rotary) -> Tensor:
        """The first so many heads, after RoPE."""
        return rotary(qkv[:, :heads])

    def splice(self, frame: KeyFrame, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores those of a pass's keys and values that have a target, and returns the whole sequence's."""
        rows = (-1, *[1] * (frame.keys.ndim - 1))

        def whole(stored: Tensor, own: Tensor) -> Tensor:
            fresh = own.reshape(-1, *stored.shape[1:])
            # Reading only what the write returns lets Inductor write in place.
            stored = stored.index_copy_(0, frame.targets.long(), torch.where(frame.targets.view(rows) > 0, fresh, 0))
            computed = fresh.index_select(0, frame.sources.clamp(min=0))
            reused = stored.index_select(0, (-frame.sources).clamp(min=0))
            return torch.where(frame.sources.view(rows) >= 0, computed, reused).flatten(0, -3)

        return whole(frame.keys, k), whole(frame.values, v)

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        """Bidirectional attention to the first `length` tokens, or to all of them."""
        return self.attend(q, k, v, None if length is None else (count(k) < length)[None], causal=False)

    def attend_each(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Bidirectional attention within each of several pictures. Every tensor has those as a further, first axis."""
        return torch.stack([self.attend_all(q[n], k[n], v[n], None) for n in range(q.shape[0])])

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        """Causal attention. With a tree, each token attends only to its ancestors."""
        if tree is None:
            return self.attend(q, k, v, None, causal=True)
        return self.attend(q, *self.seen_by(count(q), k, v, tree), causal=False)

    def attend_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, tree: Tree | None) -> Tensor:
        """`attend_text` for the queries of a few rows, whose scores are too few to need a fused kernel."""
        _, heads, width = q.shape
        k, v, visible = self.seen_by(rows.repeat(heads // k.shape[1]), k, v, tree)
        grouped = (q.float() * width**-0.5).transpose(0, 1).reshape(k.shape[1], -1, width)  # [KV heads, group × R, D]
        weights = torch.where(visible, torch.bmm(grouped, k.float().permute(1, 2, 0)), -1e30).softmax(-1)
        return torch.bmm(weights, v.float().transpose(0, 1)).reshape(heads, -1, width).transpose(0, 1).to(q.dtype)

    def attend_at(self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, end: Tensor) -> Tensor:
        """Tree attention for some of the keys' tokens, which lie at these indices."""
        return self.attend(q, k, v, (count(k) <= indices[:, None]) & (indices[:, None] < end), causal=False)

    def attend_paged(self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool) -> Tensor:
        """Writes the step's keys and values to the paged KV cache, and attends to it. Returns [T, heads × D].

        With `decode`, each sequence has exactly one token.
        """
        register()
        q, k, v = self.split_heads(qkv, rotary, cache.shape[2])
        attended: Tensor = torch.ops.stillframe.attend_paged(q, k, v, cache, *step)
        return attended.flatten(1)

    def project_paged(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool, matrix: Matrix,
        residual: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """`attend_paged`, and the output projection."""
        return self.project(self.attend_paged(qkv, rotary, cache, step, decode), matrix, residual=residual)

    def sample(self, logits: Tensor, sequences: Tensor, state: SamplerState) -> Tensor:
        register()
        sampled: Tensor = torch.ops.stillframe.draw(logits, sequences, *state)
        return sampled

    def seen_by(self, rows: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> tuple[Tensor, Tensor, Tensor]:
        """All keys and values, and a mask [R, P + T] of those that each of these rows attends to."""
        earlier = count(k) <= rows[:, None]
        if tree is None:
            return k, v, earlier
        kept = count(tree.prefix_keys) < tree.prefix_length
        # Rows past the prefix are stale, and a mask alone would let a NaN among them through.
        k = torch.cat([self.select(kept[:, None, None], tree.prefix_keys, 0), k])
        v = torch.cat([self.select(kept[:, None, None], tree.prefix_values, 0), v])
        return k, v, torch.cat([kept.expand(rows.shape[0], -1), earlier & (rows[:, None] < tree.end)], 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool) -> Tensor:
        # On a GPU, the fused kernels that take a mask or FP32 want one key head for each query head.
        if q.is_cuda and (visible is not None or q.dtype == torch.float32):
            k, v = repeat_heads(k, q), repeat_heads(v, q)
        mask = None if visible is None else visible[None, None]
        attended = functional.scaled_dot_product_attention(
            batched(q), batched(k), batched(v), mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
        return unbatched(attended)


def repeat_heads(keys: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // keys.shape[1]
    return keys if group == 1 else keys[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)


def batched(x: Tensor) -> Tensor:
    """[T, heads, D], or a batch of those, as the [batch, heads, T, D] that attention kernels take."""
    return (x[None] if x.ndim == 3 else x).transpose(1, 2)


def unbatched(x: Tensor) -> Tensor:
    return x.transpose(1, 2).squeeze(0)
