"""The programs of the workloads that generate. `runtime.generation.batch` fills their inputs by these names."""

from torch import Tensor

from compile.formats.integers import Integers
from compile.models.family import Family
from compile.models.operators import Draw, Step
from compile.tracing.blocks import spec_of
from compile.tracing.buckets import FEW_ROWS, Buckets
from compile.tracing.recorder import Recorder
from runtime.backends.operators.cache import SCALE_BYTES
from runtime.generation import columns as at
from runtime.package.manifest import Program


def record_generation(recorder: Recorder, model: Family, buckets: Buckets) -> list[Program]:
    """`prefill` takes any mix of prompts and replies, and `decode` one token of text for each sequence."""
    read, text, slots = recorder.input, model.text, buckets.decode[-1]
    dtype, layer, vocabulary, width = spec_of(text.norm.weight).dtype, text.layers[0], text.vocabulary, text.width
    unpacks = any(isinstance(part, Integers) and part.unpacks(text.norm.weight.dtype) for part in text.modules())
    some = buckets.some_rows if unpacks else 0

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
            draw = Draw(
                read("picks", "int32", rows, at.MAX_PICKS),
                read("allowed", "int32", rows, -(-vocabulary // 32)),
                read("history", "float32", slots, 2, vocabulary),
                read("latest", "int32", slots),
            )
            return {"drawn": text.generate(step, features, caches, draw, kind == "decode", size <= some)}

        # One row, a few, some and many each want kernels of their own.
        variant = "one" if rows == 1 else "few" if rows <= FEW_ROWS else "some" if rows <= some else "many"
        return recorder.record(kind, size, run, variant)

    return [
        *(program("prefill", size, slots) for size in buckets.prefill),
        *(program("decode", size, size) for size in buckets.decode),
    ]
