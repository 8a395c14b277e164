"""A program as a graph of its kernels. Layers share a kernel, so they fold into one node."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from runtime.package.manifest import Program, Spec, is_temporary


@dataclass
class Node:
    kernel: str
    calls: int = 0
    weights: dict[str, Spec] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    """These two are shared buffers."""
    sources: dict[str, list[Spec]] = field(default_factory=dict)
    """The kernels whose values it takes, and the values of its first call."""

    @property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.weights.values())


def fold(program: Program, weights: Mapping[str, Spec]) -> list[Node]:
    """In the order of their first calls."""
    nodes: dict[str, Node] = {}
    makers: dict[str, str] = {}
    for call in program.calls:
        node = nodes.setdefault(call.kernel, Node(call.kernel))
        node.calls += 1
        node.weights |= {name: weights[name] for name in call.inputs if name in weights}
        node.reads |= {name for name in call.inputs if name not in weights and name not in makers}
        node.writes |= {name for name in call.outputs if not is_temporary(name)}
        for maker in {makers[name] for name in call.inputs if name in makers}:
            node.sources.setdefault(maker, [program.values[name] for name in call.inputs if makers.get(name) == maker])
        makers |= dict.fromkeys(call.outputs, call.kernel)
    return list(nodes.values())


def family(name: str) -> str:
    """`cache.7` and its like, as `cache.N`."""
    return ".".join("N" if part.isdigit() else part for part in name.split("."))


def names(buffers: set[str]) -> str:
    counts = Counter(map(family, buffers))
    return ", ".join(sorted({family(name) if counts[family(name)] > 1 else name for name in buffers}))


def shape(spec: Spec) -> str:
    return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"
