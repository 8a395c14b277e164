"""Records a package's programs: the vision stage's, and then its workload's.

The runtime's core fills their input buffers by the names given here.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import cast

from torch import Tensor

from compile.config.buckets import FEW_ROWS, MIN_PREFIX, Buckets
from compile.graph.blocks import Block, Recorder, spec_of
from compile.graph.operators import KeyedTree, KeyFrame, SamplerState, Step, Tree
from compile.models.families import Family, VisionFamily
from compile.models.layers import VisionBlock
from compile.models.text import Mask, Tokens
from runtime.device.operators import SCALE_BYTES
from runtime.package import columns as at
from runtime.package.manifest import KEY_FRAMES, Program, Spec

TREE_ROWS = 64
# How many log-probabilities one pass returns: enough for every spelling of the most choices that a question may have.
PICKS = 2048
# Beside a key frame, a typical request computes a third of the tokens.
KEYED_TYPICAL = Fraction(1, 3)


def record_programs(
    model: Family, buckets: Buckets, fixed_text: bool = False
) -> tuple[list[Program], dict[str, Block]]:
    recorder = Recorder(model)
    programs = _record_vision(recorder, model, buckets) if isinstance(model, VisionFamily) else []
    if buckets.generates:
        return programs + _record_generation(recorder, model, buckets), recorder.blocks
    return programs + _record_scoring(recorder, model, buckets, fixed_text), recorder.blocks


def _record_vision(recorder: Recorder, model: VisionFamily, buckets: Buckets) -> list[Program]:
    """`vision` is for a tile of one of `shapes.images` and `paired_vision` for two, `padded_vision` for any other size,
    and `keyed_vision` for cameras.
    """
    read, group, largest = recorder.input, model.merge**2, max(*buckets.vision, *buckets.padded_vision, 0)

    def grid() -> dict[str, Tensor]:
        tables = model.grid(read("places", "int32", largest, group, 2), read("corner", "int32", 2))
        return {f"grid.{n}": table for n, table in enumerate(tables)}

    tables = recorder.record("grid", largest, grid)

    def vision(kind: str, size: int) -> Program:
        def run() -> dict[str, Tensor]:
            pixels = read("pixels", "uint8", size, group, *model.patch_embed.pixels)
            patches = read("patches", "int32", 1) if kind == "padded_vision" else None
            specs = {name: tables.values[name] for call in tables.calls for name in call.outputs}
            first_rows = [read(name, spec.dtype, size, *spec.shape[1:]) for name, spec in specs.items()]
            return named(model.encode_image(pixels, patches, first_rows, [None] * len(model.blocks)))

        return recorder.record(kind, size, run, f"at_{size}" if kind == "vision" else "")

    def paired(size: int) -> Program:
        def run() -> dict[str, Tensor]:
            pixels, patches = (
                read("pixels", "uint8", size, group, *model.patch_embed.pixels),
                read("patches", "int32", 2),
            )
            own = model.partial_grid(read("places", "int32", size, group, 2), read("corner", "int32", 2))
            return named(model.encode_image(pixels, patches, own, [None] * len(model.blocks)))

        return recorder.record("paired_vision", size, run, f"paired_{size}")

    def keyed(size: int) -> Program:
        def run() -> dict[str, Tensor]:
            pixels = read("pixels", "uint8", size, group, *model.patch_embed.pixels)
            patches = read("patches", "int32", 1) if buckets.padded_vision else None
            own = model.partial_grid(read("places", "int32", size, group, 2), read("corner", "int32", 2))
            layer = cast(VisionBlock, model.blocks[0])
            dtype, width = spec_of(layer.norm1.weight).dtype, layer.norm1.weight.shape[0]
            stored = Spec(dtype, (1 + buckets.cameras * buckets.features, group, layer.heads, width // layer.heads))
            frames = _key_frames(recorder, "vision", len(model.blocks), stored, largest, size)
            return named(model.encode_image(pixels, patches, own, frames))

        return recorder.record("keyed_vision", size, run, "keyed", KEYED_TYPICAL)

    def named(features: Sequence[Tensor]) -> dict[str, Tensor]:
        return {f"features.{n}": rows for n, rows in enumerate(features)}

    return [
        *([tables] if tables.calls else []),
        *(vision("vision", size) for size in buckets.vision),
        *(vision("padded_vision", size) for size in buckets.padded_vision),
        *(paired(size) for size in buckets.paired_vision),
        *(keyed(size) for size in buckets.keyed_vision),
    ]


def _key_frames(recorder: Recorder, stage: str, layers: int, stored: Spec, sequence: int, size: int) -> list[KeyFrame]:
    read = recorder.input
    sources, targets = read("sources", "int32", sequence), read("targets", "int32", size)

    def store(layer: int, part: str) -> Tensor:
        return read(f"{KEY_FRAMES}{stage}.{layer}.{part}", stored.dtype, *stored.shape)

    return [KeyFrame(store(n, "keys"), store(n, "values"), sources, targets) for n in range(layers)]


def _record_scoring(recorder: Recorder, model: Family, buckets: Buckets, fixed_text: bool) -> list[Program]:
    """With `fixed_text`, each declared bucket gets a text layer of its own size. `embed` has another last block."""
    read, text = recorder.input, model.text
    dtype, layer = spec_of(text.norm.weight).dtype, text.layers[0]

    def tokens(size: int) -> Tokens:
        return Tokens(
            read("ids", "int32", size), read("positions", "int32", size, 3), read("feature_rows", "int32", size)
        )

    def features() -> list[Tensor]:
        shape = (buckets.features, text.width)
        return [read(f"features.{n}", dtype, *shape) for n in range(model.feature_sets)]

    def masks(kind: str, size: int) -> list[Mask]:
        if kind == "causal":
            return [None] * len(text.layers)
        if kind == "keyed_tree":
            stored = Spec(dtype, (1 + buckets.cameras * buckets.key_tokens, layer.kv_heads, layer.head_dim))
            frames = _key_frames(recorder, "text", len(text.layers), stored, buckets.tree[-1], size)
            indices, end = read("indices", "int32", size), read("end", "int32", buckets.tree[-1])
            return [KeyedTree(frame, indices, end) for frame in frames]
        end, length = read("end", "int32", size), read("prefix_length", "int32", 1)
        shape = (max(buckets.prefix, default=MIN_PREFIX), layer.kv_heads, layer.head_dim)
        return [
            Tree(end, read(f"prefix.{n}.keys", dtype, *shape), read(f"prefix.{n}.values", dtype, *shape), length)
            for n in range(len(text.layers))
        ]

    def score(kind: str, size: int) -> Program:
        def run() -> dict[str, Tensor]:
            trees = masks(kind, size)
            rows = read("rows", "int32", 1 if kind == "causal" else buckets.embeddings or TREE_ROWS)
            x, cos, sin = text(tokens(size), features(), trees)
            if buckets.embeddings:
                return {"embeddings": text.pool(x, cos, sin, rows, trees[-1])}
            logprobs, picked = text.finish(x, cos, sin, rows, read("picks", "int32", PICKS), trees[-1])
            return {"logprobs": logprobs, "picked": picked}

        if kind == "keyed_tree":
            return recorder.record(kind, size, run, "keyed", KEYED_TYPICAL)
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
        *(score("keyed_tree", size) for size in buckets.keyed_tree),
        *(prefix(size) for size in buckets.prefix),
    ]


def _record_generation(recorder: Recorder, model: Family, buckets: Buckets) -> list[Program]:
    """`prefill` takes any mix of prompt chunks and running replies. `decode` takes one text token a sequence."""
    read, text, slots = recorder.input, model.text, buckets.decode[-1]
    dtype, layer, vocabulary, width = spec_of(text.norm.weight).dtype, text.layers[0], text.vocabulary, text.width

    def program(kind: str, size: int, rows: int) -> Program:
        def run() -> dict[str, Tensor]:
            step = Step(
                read("tokens", "int32", size, at.TOKEN_COLUMNS),
                read("sequences", "int32", rows, at.PAGES + buckets.context // at.PAGE),
            )
            features = [read(f"features.{n}", dtype, buckets.features, width) for n in range(model.feature_sets)]
            held, entry = ("uint8", layer.head_dim + SCALE_BYTES) if buckets.fp8_cache else (dtype, layer.head_dim)
            caches = [
                read(f"cache.{n}", held, buckets.cache, 2, layer.kv_heads, entry) for n in range(len(text.layers))
            ]
            state = SamplerState(
                read("picks", "int32", rows, at.MAX_PICKS),
                read("allowed", "int32", rows, -(-vocabulary // 32)),
                read("history", "float32", slots, 2, vocabulary),
                read("latest", "int32", slots),
            )
            return {"drawn": text.generate(step, features, caches, state, kind == "decode")}

        # Each range of batch sizes or lengths gets its own blocks, as different kernels are fastest there.
        variant = "one" if rows == 1 else "few" if rows <= FEW_ROWS else "some" if rows <= buckets.some_rows else "many"
        steps = next((f"up_to_{most}" for most in buckets.prefill_bounds if size <= most), "")
        return recorder.record(kind, size, run, variant, named_variants={"text_prefill": steps})

    return [
        *(program("prefill", size, slots) for size in buckets.prefill),
        *(program("decode", size, size) for size in buckets.decode),
    ]
