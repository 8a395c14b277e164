"""A Llama-style decoder over a flat list of T tokens. Qwen3 adds QK-norm.

On one device, a layer is one block. Split over ranks, it is cut at its all-reduces into the blocks that it calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from compile.graph.blocks import block
from compile.graph.collectives import all_gather, all_reduce, broadcast
from compile.graph.operators import Dense, KeyedTree, Matrix, Rotary, SamplerState, Step, Tree, rms_norm
from compile.models.layers import Constant, OperatorModule, RMSNorm, RotaryEmbedding, rope_frequencies
from runtime.errors import StillframeError
from runtime.package import columns as at

Mask = Tree | KeyedTree | None
"""None is causal."""


class Tokens(NamedTuple):
    ids: Tensor  # [T]
    positions: Tensor  # [T, 3]
    feature_rows: Tensor  # [T]: the row of the visual features, or −1 for text


class Splittable(OperatorModule):
    """`compile.weights.tensor_parallel` may make it one rank's share. Its results are then parts of a sum."""

    ranks = 1

    def fused(self, residual: Tensor) -> Tensor | None:
        """The residual for a block to add. A rank's block adds none, or the sum would hold one for each rank."""
        return residual if self.ranks == 1 else None

    def reduce(self, y: Tensor, residual: Tensor | None = None) -> Tensor:
        """The whole of a block's result, with the residual that `fused` withheld."""
        return y if self.ranks == 1 else all_reduce(y, residual)


class TextLayer(Splittable):
    def __init__(self, config: dict[str, Any], qk_norm: bool) -> None:
        super().__init__()
        width, mlp, self.eps = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim = config.get("head_dim") or width // self.heads
        self.norm1, self.norm2 = RMSNorm(width, self.eps), RMSNorm(width, self.eps)
        self.qkv: Matrix = Dense(width, *(n * self.head_dim for n in (self.heads, self.kv_heads, self.kv_heads)))
        # A row for each query head and key head, so that one kernel norms and rotates them all.
        self.qk_norm = nn.Parameter(torch.empty(self.heads + self.kv_heads, self.head_dim)) if qk_norm else None
        self.proj: Matrix = Dense(self.heads * self.head_dim, width)
        self.gate_up: Matrix = Dense(width, mlp, mlp)
        self.down: Matrix = Dense(mlp, width)

    @block("text_layer", main=True)
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Mask) -> Tensor:
        return self.after_attention(x, self.attention(x, cos, sin, tree))

    @block("text_prefill")
    def prefill(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, step: Step) -> Tensor:
        return self.after_attention(x, self.paged_attention(x, cos, sin, cache, step))

    @block("text_decode", main=True)
    def decode(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, step: Step) -> Tensor:
        return self.after_attention(x, self.decode_attention(x, cos, sin, cache, step))

    @block("text_keys")
    def keys(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values alone."""
        size = 2 * self.kv_heads * self.head_dim
        kv = self.ops.project(x, self.qkv.last(size), self.norm1())[:, -size:]
        kv, rotary = kv.unflatten(1, (-1, self.head_dim)), Rotary(self.qk_norm, self.eps, cos, sin)
        return rotary(kv[:, : self.kv_heads], self.heads), kv[:, self.kv_heads :].contiguous()

    def project_qkv(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x [T, H] → q [T, heads, D], k and v [T, KV heads, D]"""
        qkv = self.ops.project(x, self.qkv, self.norm1())
        return self.ops.split_heads(qkv, Rotary(self.qk_norm, self.eps, cos, sin), self.kv_heads)

    def output(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.ops.project(attended, self.proj, residual=self.fused(x))

    def after_attention(self, x: Tensor, projected: Tensor) -> Tensor:
        x = self.reduce(projected, x)
        return self.reduce(self.mlp(x), x)

    def at_rows(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, tree: Mask) -> Tensor:
        """This layer's output at a few rows. Only keys and values are computed for every token."""
        return self.after_attention(*self.rows_attention(x, cos, sin, rows, tree))

    @block("text_mlp")
    def mlp(self, x: Tensor) -> Tensor:
        return self.ops.feed_forward(x, self.norm2(), self.gate_up, self.down, self.fused(x))

    @block("text_attention")
    def attention(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Mask) -> Tensor:
        q, k, v = self.project_qkv(x, cos, sin)
        if isinstance(tree, KeyedTree):
            k, v = self.ops.splice(tree.frame, k, v)
            return self.output(x, self.ops.attend_at(q, k, v, tree.indices, tree.end).flatten(1))
        return self.output(x, self.ops.attend_text(q, k, v, tree).flatten(1))

    @block("text_attention")
    def paged_attention(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, step: Step, decode: bool = False
    ) -> Tensor:
        qkv, rotary = self.ops.project(x, self.qkv, self.norm1()), Rotary(self.qk_norm, self.eps, cos, sin)
        return self.ops.project_paged(qkv, rotary, cache, step, decode, self.proj, self.fused(x))

    @block("text_attention")
    def decode_attention(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, step: Step) -> Tensor:
        return self.paged_attention(x, cos, sin, cache, step, True)

    @block("text_attention")
    def rows_attention(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, tree: Mask) -> tuple[Tensor, Tensor]:
        """Returns x at those rows too."""
        k, v = self.keys(x, cos, sin)
        x, cos, sin = (tensor.index_select(0, rows) for tensor in (x, cos, sin))
        q = self.project_qkv(x, cos, sin)[0]
        if isinstance(tree, KeyedTree):
            indices = tree.indices.index_select(0, rows)
            k, v = self.ops.splice(tree.frame, k, v)
            return x, self.output(x, self.ops.attend_at(q, k, v, indices, tree.end).flatten(1))
        return x, self.output(x, self.ops.attend_rows(q, k, v, rows, tree).flatten(1))


class TextModel(Splittable):
    first_id: Constant
    """Where a rank's share of the vocabulary begins."""

    def __init__(self, config: dict[str, Any], tied: bool, qk_norm: bool) -> None:
        super().__init__()
        scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope: dict[str, Any] = {"rope_theta": config.get("rope_theta"), **scaling}
        required = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_type": "default"}
        require(config | rope, required | {"use_sliding_window": False})
        self.layer = nn.ModuleList(TextLayer(config, qk_norm) for _ in range(config["num_hidden_layers"]))
        self.width, self.vocabulary = config["hidden_size"], config["vocab_size"]
        self.embedding: Matrix = Dense(self.width, self.vocabulary)
        self.head: Matrix | None = None if tied else Dense(self.width, self.vocabulary)
        self.norm = RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        # Interleaved M-RoPE: frequencies alternate among time, row and column until each one's section is used up.
        width, shares = self.layers[0].head_dim, rope.get("mrope_section", (0, 0, 0))
        axes = [n % 3 if n < 3 * shares[n % 3] else 0 for n in range(width // 2)]
        self.rotary = RotaryEmbedding(rope_frequencies(width, rope["rope_theta"]), axes, 3)

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    @property
    def layers(self) -> list[TextLayer]:
        return cast(list[TextLayer], list(self.layer))

    def forward(
        self, tokens: Tokens, features: Sequence[Tensor], trees: Sequence[Mask]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All layers but the last, which `finish` or `pool` runs. Returns x, cos and sin.

        Features after the first are DeepStack's: they are added after the first layers, one each.
        """
        x, cos, sin = self.embed(tokens, *features[:1])
        x = self.reduce(x)
        for n, layer in enumerate(self.layers[:-1]):
            x = layer(x, cos, sin, trees[n])
            if n + 1 < len(features):
                x = self.reduce(self.inject(self.fused(x), tokens.feature_rows, features[n + 1]), x)
        return x, cos, sin

    def prefix(self, tokens: Tokens, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Every layer's keys and values for a text prefix, for the prefix cache."""
        x, cos, sin = self.embed(tokens, *features[:1])
        x = self.reduce(x)
        kept = [self.layers[0].keys(x, cos, sin)]
        for layer, following in zip(self.layers, self.layers[1:], strict=False):
            x = layer(x, cos, sin, None)
            kept.append(following.keys(x, cos, sin))
        return kept

    def generate(
        self,
        step: Step,
        features: Sequence[Tensor],
        caches: Sequence[Tensor],
        state: SamplerState,
        decode: bool,
    ) -> Tensor:
        """Adds a step's tokens to the KV cache, and samples each sequence's next. `decode`: one text token each."""
        latest = state.latest if self.ranks == 1 else broadcast(state.latest)  # Only rank 0 samples.
        x, cos, sin = self.embed_step(step.tokens, latest, *features[:1])
        x = self.reduce(x)
        for n, layer in enumerate(self.layers):
            run = layer.decode if decode else layer.prefill
            x = run(x, cos, sin, caches[n], step)
            if n + 1 < len(features) and not decode:
                x = self.reduce(self.inject_step(self.fused(x), step.tokens, features[n + 1]), x)
        return self.sample(self.all_logits(x if decode else self.last_tokens(x, step.sequences)), step.sequences, state)

    @block("text_enter")
    def embed_step(
        self, tokens: Tensor, latest: Tensor, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ids = tokens[:, at.ID]
        ids = torch.where(ids < 0, latest.index_select(0, (-1 - ids).clamp(min=0)), ids)
        return self.embed(Tokens(ids, tokens[:, at.POSITION : at.FEATURE], tokens[:, at.FEATURE]), features)

    @block("text_inject")
    def inject_step(self, x: Tensor | None, tokens: Tensor, features: Tensor) -> Tensor:
        return self.inject(x, tokens[:, at.FEATURE], features)

    @block("text_ends")
    def last_tokens(self, x: Tensor, sequences: Tensor) -> Tensor:
        return x.index_select(0, (sequences[:, at.START] + sequences[:, at.COUNT] - 1).clamp(min=0))

    def all_logits(self, x: Tensor) -> Tensor:
        own = self.logits(x)
        return own if self.ranks == 1 else all_gather(own, self.vocabulary)

    @block("text_head", main=True)
    def logits(self, x: Tensor) -> Tensor:
        return self.ops.logits(x, self.embedding if self.head is None else self.head, self.norm())

    @block("text_sample")
    def sample(self, logits: Tensor, sequences: Tensor, state: SamplerState) -> Tensor:
        return self.ops.sample(logits, sequences, state)

    @block("text_embed")
    def embed(self, tokens: Tokens, features: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        text = self._look_up(tokens.ids)
        cos, sin = self.rotary(tokens.positions)
        return text if features is None else self._gather_features(features, tokens.feature_rows, text), cos, sin

    @block("text_inject")
    def inject(self, x: Tensor | None, feature_rows: Tensor, features: Tensor) -> Tensor:
        visual = self._gather_features(features, feature_rows, 0)
        return visual if x is None else x + visual

    @block("text_finish")
    def finish(
        self, x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, picks: Tensor, tree: Mask
    ) -> tuple[Tensor, Tensor]:
        """The last layer and the LM head, at `rows` [R] alone.

        Returns all of the first row's log-probabilities, and those at `picks`, which index the flattened [R, V].
        """
        return self.logprobs(self.all_logits(self.layers[-1].at_rows(x, cos, sin, rows, tree)), picks)

    @block("text_logprobs")
    def logprobs(self, logits: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
        peak = logits.amax(1, keepdim=True)
        # In two steps, or Inductor gives a whole row to one program.
        runs = (logits - peak).exp().unflatten(1, (-1, math.gcd(logits.shape[1], 128))).sum(2)
        total = runs.sum(1).log() + peak[:, 0]
        picked = logits.flatten().index_select(0, picks) - total.index_select(0, picks // logits.shape[1])
        return logits[0] - total[:1], picked

    @block("text_pool")
    def pool(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, tree: Mask) -> Tensor:
        """The last hidden state at `rows`: FP32 [R, H], each scaled to an RMS of 1."""
        return self.normalize(self.layers[-1].at_rows(x, cos, sin, rows, tree))

    @block("text_norm")
    def normalize(self, x: Tensor) -> Tensor:
        hidden = rms_norm(x, *self.norm())
        return hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + 1e-12)

    def _look_up(self, ids: Tensor) -> Tensor:
        """A rank gives zeros for the ids outside its share."""
        if self.ranks == 1:
            return self.embedding.rows(ids, self.dtype)
        own = ids - self.first_id.values.int()
        held = own.clamp(0, self.embedding.outputs - 1)
        return self.ops.select((own == held)[:, None], self.embedding.rows(held, self.dtype), 0)

    def _gather_features(self, features: Tensor, feature_rows: Tensor, text: Tensor | int) -> Tensor:
        """Selects, and never multiplies by zero: the features may be an earlier request's, and hold NaN."""
        visual = feature_rows >= 0
        return self.ops.select(visual[:, None], features.index_select(0, torch.where(visual, feature_rows, 0)), text)

    def sources(self, path: str, root: str) -> list[str]:
        """The checkpoint's names for the parts of one of this model's matrices or norms, without their `.weight`."""
        if not path.startswith("layer."):
            return [{"embedding": f"{root}.embed_tokens", "head": "lm_head"}.get(path, f"{root}.{path}")]
        _, n, part = path.split(".")
        return [f"{root}.layers.{n}.{source}" for source in _SOURCES[part]]

    def weight(self, name: str, root: str, read: Callable[[str], Tensor]) -> Tensor:
        """The checkpoint's values for one of this model's parameters."""
        tensors = [read(f"{stem}.weight") for stem in self.sources(name.removesuffix(".weight"), root)]
        if name.endswith("qk_norm"):
            tensors = [tensors[0].expand(self.layers[0].heads, -1), tensors[1].expand(self.layers[0].kv_heads, -1)]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


_SOURCES = {
    "norm1": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "qk_norm": ["self_attn.q_norm", "self_attn.k_norm"],
    "proj": ["self_attn.o_proj"],
    "norm2": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def require(config: dict[str, Any], expected: dict[str, Any]) -> None:
    """Refuses a variant of the architecture that these modules would compute wrongly."""
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise StillframeError(
                f"The checkpoint has {key}={config[key]!r}, and only {value!r} is supported. "
                "Choose another model.source."
            )
