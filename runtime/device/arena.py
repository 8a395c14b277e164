"""Memory planning: where a program's temporary values lie in one arena, and how much memory programs need."""

from collections import defaultdict
from collections.abc import Sequence

from runtime.device.interface import aligned
from runtime.package.manifest import KEY_FRAMES, Program, is_temporary
from runtime.platform import memory

# The activations inside a block, as a multiple of those between blocks: its MLP is several times as wide.
_INNER_ACTIVATIONS = 4


def plan_arena(program: Program) -> tuple[dict[str, int], int]:
    """Each temporary value's offset, and the arena's size. Allocation is first fit."""
    offsets: dict[str, int] = {}
    live: dict[str, tuple[int, int]] = {}
    peak = 0
    for call, dying in zip(program.calls, program.last_uses(), strict=True):
        for name in filter(is_temporary, call.outputs):
            size, offset = aligned(program.values[name].nbytes), 0
            for start, end in sorted(live.values()):
                if start - offset >= size:
                    break
                offset = end
            offsets[name], live[name] = offset, (offset, offset + size)
            peak = max(peak, offset + size)
        for name in dying:
            del live[name]
    return offsets, peak


def working_bytes(programs: Sequence[Program]) -> int:
    """An estimate of the device memory that programs need beside the weights."""
    shared: dict[str, int] = defaultdict(int)
    for program in programs:
        for name, spec in program.values.items():
            shared[name] = 0 if is_temporary(name) else max(shared[name], spec.nbytes)
    return sum(shared.values()) + (1 + _INNER_ACTIVATIONS) * max(plan_arena(program)[1] for program in programs)


def key_frame_bytes(programs: Sequence[Program]) -> int:
    """The memory of all cameras' key frames, without the one row that they share."""
    stores = {name: spec for p in programs for name, spec in p.values.items() if name.startswith(KEY_FRAMES)}
    return sum(spec.nbytes - spec.nbytes // spec.shape[0] for spec in stores.values())


def kv_cache_bytes(programs: Sequence[Program]) -> int:
    layers = {name: spec for program in programs for name, spec in program.values.items() if name.startswith("cache.")}
    return sum(spec.nbytes for spec in layers.values())


def cache_remedy(programs: Sequence[Program]) -> str:
    """Advice to end an out-of-memory message with, as a cache can outweigh the model. Empty if there is none."""
    if size := key_frame_bytes(programs):
        return f" Key frames take {memory.gigabytes(size)} of that, and shrink with a smaller shapes.cameras."
    if not (layer := next((p.values["cache.0"] for p in programs if "cache.0" in p.values), None)):
        return ""
    held = memory.gigabytes(kv_cache_bytes(programs))
    halved = "" if layer.dtype == "uint8" else " or cache_dtype=fp8"
    return f" The KV cache takes {held} of that, and shrinks with a smaller shapes.cache_tokens{halved}."
