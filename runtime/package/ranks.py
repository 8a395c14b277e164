"""What each rank of a tensor-parallel package loads and runs."""

import os

from msgspec.structs import replace

from runtime.package.manifest import ALL_GATHER, VISION_PROGRAMS, Manifest, Program

SHARE_VARIABLE = "STILLFRAME_RANKS_SHARE_GPU"


def share_gpu() -> bool:
    """Whether all ranks are to run on one GPU, which only serves to test a split."""
    return os.environ.get(SHARE_VARIABLE) == "1"


def rank_ordinal(first: int, rank: int) -> int:
    """Which GPU a rank has, if rank 0 has `first`."""
    return first if share_gpu() else first + rank


def rank_programs(programs: tuple[Program, ...], rank: int) -> tuple[Program, ...]:
    """Only rank 0 runs the vision tower, and what follows the gathering of the logits.

    So the others' feature buffers stay zero, and pictures reach them in an all-reduce.
    """
    if not rank:
        return programs
    return tuple(_until_gathered(program) for program in programs if program.kind not in VISION_PROGRAMS)


def rank_manifest(manifest: Manifest, rank: int) -> Manifest:
    if not rank:
        return manifest
    own = manifest.part(rank_programs(manifest.programs, rank))
    return replace(
        own,
        bindings={kernel.backend: manifest.bindings[kernel.backend] for kernel in own.kernels.values()},
        weights=manifest.rank_weights[rank - 1],
        ordinal=rank_ordinal(manifest.ordinal, rank) if manifest.device == "cuda" else 0,
    )


def _until_gathered(program: Program) -> Program:
    end = next((n + 1 for n, call in enumerate(program.calls) if call.kernel == ALL_GATHER), None)
    used = {name for call in program.calls[:end] for name in (*call.inputs, *call.outputs)}
    return replace(program, calls=program.calls[:end], values={k: v for k, v in program.values.items() if k in used})
