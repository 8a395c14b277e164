"""The programs of the `score` workload. `runtime.scoring.scorer` fills their inputs by these names."""

from torch import Tensor

from compile.models.family import Family
from compile.models.operators import Tree
from compile.models.text import Tokens
from compile.tracing.blocks import spec_of
from compile.tracing.buckets import Buckets
from compile.tracing.recorder import Recorder
from runtime.package.manifest import Program

TREE_ROWS = 64
# The log-probabilities that one pass returns: every spelling of the most choices that a question may have.
PICKS = 2048


def record_scoring(recorder: Recorder, model: Family, buckets: Buckets, fixed_text: bool) -> list[Program]:
    """With `fixed_text`, each declared bucket gets a text layer of its own size."""
    read, text = recorder.input, model.text
    dtype, layer = spec_of(text.norm.weight).dtype, text.layers[0]

    def tokens(size: int) -> Tokens:
        return Tokens(
            read("ids", "int32", size), read("positions", "int32", size, 3), read("feature_rows", "int32", size)
        )

    def features() -> list[Tensor]:
        shape = (buckets.features, text.width)
        return [read(f"features.{n}", dtype, *shape) for n in range(model.feature_sets)]

    def trees(size: int) -> list[Tree]:
        end, length = read("end", "int32", size), read("prefix_length", "int32", 1)
        shape = (buckets.prefix[-1], layer.kv_heads, layer.head_dim)
        return [
            Tree(end, read(f"prefix.{n}.keys", dtype, *shape), read(f"prefix.{n}.values", dtype, *shape), length)
            for n in range(len(text.layers))
        ]

    def score(kind: str, size: int) -> Program:
        def run() -> dict[str, Tensor]:
            logprobs, picked = text(
                tokens(size),
                features(),
                trees(size) if kind == "tree" else [None] * len(text.layers),
                read("rows", "int32", TREE_ROWS if kind == "tree" else 1),
                read("picks", "int32", PICKS),
            )
            return {"logprobs": logprobs, "picked": picked}

        fixed = fixed_text and kind == "causal" and size in buckets.declared
        return recorder.record(kind, size, run, f"at_{size}" if fixed else "")

    def prefix(size: int) -> Program:
        def run() -> dict[str, Tensor]:
            kept = enumerate(text.prefix(tokens(size), features()))
            return {f"prefix.{n}.{name}": x for n, (k, v) in kept for name, x in (("keys", k), ("values", v))}

        return recorder.record("prefix", size, run)

    return [
        *(score("causal", size) for size in buckets.causal),
        *(score("tree", size) for size in buckets.tree),
        *(prefix(size) for size in buckets.prefix),
    ]
