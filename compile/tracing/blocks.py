"""A block: a model's method as a pure function of its inputs and weights. It is what a backend compiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from compile.models.operators import Operators, Tree
from runtime.package.manifest import Spec


@dataclass(frozen=True)
class Attention:
    """The attention inside a block."""

    causal: bool
    masked: bool
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    prefix: int = 0

    @property
    def scores(self) -> int:
        return self.heads * self.tokens * (self.prefix + self.tokens)


@dataclass
class Block:
    name: str
    owner: nn.Module
    method: Callable[..., Any]
    arguments: pytree.TreeSpec
    absent: list[bool]
    """Which of the flattened arguments are None."""
    weights: list[str]
    """The owner's parameters that it reads. They follow the arguments among its inputs."""
    main: bool
    uses: list[tuple[Spec, ...]] = field(default_factory=list)
    """Its inputs in each program that calls it, smallest first."""

    def varying(self) -> list[list[int]]:
        """For each input, the axes that have the block's one symbolic length."""
        first, last = self.uses[0], self.uses[-1]
        return [
            [axis for axis, sizes in enumerate(zip(small.shape, large.shape, strict=True)) if sizes[0] != sizes[1]]
            for small, large in zip(first, last, strict=True)
        ]

    @property
    def rows(self) -> int:
        """The most that its first input has."""
        return self.uses[-1][0].shape[0]

    def typical(self) -> tuple[Spec, ...]:
        """The shapes to tune for: most requests hold a whole frame."""
        return self.uses[len(self.uses) * 2 // 3]

    def definition(self) -> str:
        """All that its kernel follows from, beside the code. A module's tensors are only its inputs."""
        usual = vars(nn.Module())
        modules = [
            (
                path,
                type(module),
                {k: v for k, v in vars(module).items() if k not in usual and not isinstance(v, Tensor)},
            )
            for path, module in self.owner.named_modules()
        ]
        return repr((self.method.__qualname__, modules, self.absent, self.weights, self.uses))

    def function(self, ops: Operators) -> nn.Module:
        """A module with no parameters of its own, from a flat list of inputs to a tuple of outputs."""
        return _Function(self, ops)

    def export(self, device: str, ops: Operators | None = None) -> torch.export.ExportedProgram:
        """From a flat list of inputs, with the weights last, to a tuple of outputs. One length may be symbolic."""
        ops, varying = ops or Operators(self.rows), self.varying()
        ranges = {
            (small.shape[axis], large.shape[axis])
            for small, large, axes in zip(self.uses[0], self.uses[-1], varying, strict=True)
            for axis in axes
        }
        shapes = None
        if ranges:
            ((low, high),) = ranges
            length = torch.export.Dim("length", min=low, max=high)
            shapes = (tuple(dict.fromkeys(axes, length) for axes in varying),)
        inputs = tuple(empty(spec, device) for spec in self.typical())
        with torch.no_grad():
            return torch.export.export(self.function(ops), inputs, dynamic_shapes=shapes, strict=False)

    def attention(self, specs: Sequence[Spec]) -> Attention | None:
        """Its attention at these shapes, if it has any."""
        probe = _Probe()
        self.function(probe)(*(empty(spec, "meta") for spec in specs))
        return probe.found


def empty(spec: Spec, device: str) -> Tensor:
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


class _Function(nn.Module):
    def __init__(self, block: Block, ops: Operators) -> None:
        super().__init__()
        self.block, self.ops = block, ops

    def forward(self, *input: Tensor) -> tuple[Tensor, ...]:
        """TensorRT's plans take their inputs' names, `input_0` and so on, from this signature."""
        block, tensors = self.block, iter(input)
        arguments = pytree.tree_unflatten([None if none else next(tensors) for none in block.absent], block.arguments)
        bound = _bind(block.owner, dict(zip(block.weights, tensors, strict=True)), self.ops)
        return tuple(pytree.tree_leaves(block.method(bound, *arguments)))


def _bind(module: nn.Module, weights: dict[str, Tensor], ops: Operators, path: str = "") -> Any:
    """A shallow copy of a module's tree that holds these weights and operators. The model itself stays as it is."""
    copy = object.__new__(type(module))
    children = {name: _bind(child, weights, ops, f"{path}{name}.") for name, child in module.named_children()}
    own = {name: weights.get(path + name, value) for name, value in module._parameters.items()}
    vars(copy).update(vars(module), _modules=children, _parameters=own, ops=ops)
    return copy


class _Probe(Operators):
    found: Attention | None = None

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        self.found = Attention(False, length is not None, q.shape[0], q.shape[1], k.shape[1], q.shape[2])
        return q

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        prefix = 0 if tree is None else tree.prefix_keys.shape[0]
        self.found = Attention(True, tree is not None, q.shape[0], q.shape[1], k.shape[1], q.shape[2], prefix)
        return q
