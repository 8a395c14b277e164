"""The steps between blocks that join tensor-parallel ranks. `runtime.device.collectives` runs them.

A block that holds one is cut there, into the blocks that it calls.
"""

from torch import Tensor

from compile.graph.blocks import between_blocks, spec_of
from runtime.package.manifest import ALL_GATHER, ALL_REDUCE, BROADCAST, Spec


def all_reduce(part: Tensor, residual: Tensor | None = None) -> Tensor:
    """The sum of every rank's part, plus the residual. It overwrites the part."""
    return between_blocks(ALL_REDUCE, [part] if residual is None else [part, residual], spec_of(part))


def all_gather(part: Tensor, columns: int) -> Tensor:
    """The first columns of all ranks' parts [R, share], side by side. Only rank 0 runs what follows in a program."""
    return between_blocks(ALL_GATHER, [part], Spec(spec_of(part).dtype, (part.shape[0], columns)))


def broadcast(x: Tensor) -> Tensor:
    """Rank 0's value, which overwrites the others'."""
    return between_blocks(BROADCAST, [x], spec_of(x))
