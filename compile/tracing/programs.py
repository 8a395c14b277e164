"""A package's programs: the vision stage's, and then its workload's."""

from torch import Tensor

from compile.models.family import Family, VisionFamily
from compile.tracing.blocks import Block
from compile.tracing.buckets import Buckets
from compile.tracing.generation import record_generation
from compile.tracing.recorder import Recorder
from compile.tracing.scoring import record_scoring
from runtime.package.manifest import Program


def record_programs(model: Family, buckets: Buckets, fixed_text: bool) -> tuple[list[Program], dict[str, Block]]:
    recorder = Recorder(model)
    programs = _record_vision(recorder, model, buckets) if isinstance(model, VisionFamily) else []
    if buckets.context:
        return programs + record_generation(recorder, model, buckets), recorder.blocks
    return programs + record_scoring(recorder, model, buckets, fixed_text), recorder.blocks


def _record_vision(recorder: Recorder, model: VisionFamily, buckets: Buckets) -> list[Program]:
    """`runtime.execution.vision` fills their inputs by these names."""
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
            return {f"features.{n}": rows for n, rows in enumerate(model.see(pixels, patches, first_rows))}

        return recorder.record(kind, size, run, f"at_{size}" if kind == "vision" else "")

    return [
        *([tables] if tables.calls else []),
        *(vision("vision", size) for size in buckets.vision),
        *(vision("padded_vision", size) for size in buckets.padded_vision),
    ]
