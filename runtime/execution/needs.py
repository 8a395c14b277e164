"""Estimates the device memory that programs need, so that a build or a load that cannot fit is refused first."""

from collections import defaultdict
from collections.abc import Sequence

from runtime import memory
from runtime.execution.arena import plan_arena
from runtime.package.manifest import Program, is_temporary

# The values inside a block, as a multiple of those between blocks: its MLP is several times as wide.
INNER_VALUES = 4


def working_bytes(programs: Sequence[Program]) -> int:
    """An estimate of the device memory that programs need beside the weights."""
    shared: dict[str, int] = defaultdict(int)
    for program in programs:
        for name, spec in program.values.items():
            shared[name] = 0 if is_temporary(name) else max(shared[name], spec.nbytes)
    return sum(shared.values()) + (1 + INNER_VALUES) * max(plan_arena(program)[1] for program in programs)


def cache_remedy(programs: Sequence[Program]) -> str:
    """A sentence for a message about memory, as the cache can outweigh the model. Empty if there is no cache."""
    layers = {name: spec for program in programs for name, spec in program.values.items() if name.startswith("cache.")}
    if not layers:
        return ""
    size = memory.gigabytes(sum(spec.nbytes for spec in layers.values()))
    halved = "" if layers["cache.0"].dtype == "uint8" else " or cache_dtype=fp8"
    return f" The KV cache takes {size} of that, and shrinks with a smaller shapes.cache_tokens{halved}."
