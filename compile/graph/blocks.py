"""Blocks, and the recorder that finds them.

A block is a model's method as a pure function of its inputs and weights, and is what a backend compiles. Running a
model's `forward` under a `Recorder` gives a program: the list of its calls to blocks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree  # Private API: torch 2.8 to 2.14.

from compile.graph.operators import Operators, Tree
from runtime.package.manifest import Call, Program, Spec

# Where among a block's sizes to tune it. Most requests hold a whole frame.
TYPICAL = Fraction(2, 3)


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
    sequence: int = 0
    """The tokens that have keys, where a key frame makes those more than have queries."""
    pictures: int = 1
    """Each has so many tokens, and attends to its own."""

    @property
    def scores(self) -> int:
        return self.heads * self.tokens * (self.prefix + (self.sequence or self.tokens))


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
    """Its inputs' shapes in each program that calls it, smallest first."""
    typical_at: Fraction = TYPICAL
    """How far through `uses` a typical request lies."""

    def varying(self) -> list[list[int]]:
        """For each input, the axes that have the block's one symbolic length."""
        first, last = self.uses[0], self.uses[-1]
        return [
            [axis for axis, sizes in enumerate(zip(small.shape, large.shape, strict=True)) if sizes[0] != sizes[1]]
            for small, large in zip(first, last, strict=True)
        ]

    @property
    def rows(self) -> int:
        """The most rows that its first input has."""
        return self.uses[-1][0].shape[0]

    def typical(self) -> tuple[Spec, ...]:
        """The shapes to tune for."""
        return self.uses[int(len(self.uses) * self.typical_at)]

    def definition(self) -> str:
        """All that determines its kernel, apart from code. Tensors are left out, as they are only inputs."""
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

    def modules(self) -> set[str]:
        """The Python modules that hold its code, with those that they import."""
        return {__name__, *(type(module).__module__ for module in self.owner.modules())}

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
    # Private API, torch 2.8 to 2.14: `_modules` and `_parameters`.
    copy = object.__new__(type(module))
    children = {name: _bind(child, weights, ops, f"{path}{name}.") for name, child in module.named_children()}
    own = {name: weights.get(path + name, value) for name, value in module._parameters.items()}
    vars(copy).update(vars(module), _modules=children, _parameters=own, ops=ops)
    return copy


class _Probe(Operators):
    found: Attention | None = None

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None) -> Tensor:
        sequence = 0 if k.shape[0] == q.shape[0] else k.shape[0]
        self.found = Attention(False, length is not None, q.shape[0], q.shape[1], k.shape[1], q.shape[2], 0, sequence)
        return q

    def attend_each(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.found = Attention(False, False, q.shape[1], q.shape[2], k.shape[2], q.shape[3], pictures=q.shape[0])
        return q

    def attend_at(self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, end: Tensor) -> Tensor:
        self.found = Attention(True, True, q.shape[0], q.shape[1], k.shape[1], q.shape[2], 0, k.shape[0])
        return q

    def attend_text(self, q: Tensor, k: Tensor, v: Tensor, tree: Tree | None) -> Tensor:
        prefix = 0 if tree is None else tree.prefix_keys.shape[0]
        self.found = Attention(True, tree is not None, q.shape[0], q.shape[1], k.shape[1], q.shape[2], prefix)
        return q


Method = TypeVar("Method", bound=Callable[..., Any])
_recorder: "ContextVar[Recorder | None]" = ContextVar("recorder", default=None)


def block(name: str, main: bool = False) -> Callable[[Method], Method]:
    """Marks a module's method as a unit of compilation. A `main` block takes much of its stage's time."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(module: nn.Module, *arguments: Any) -> Any:
            recorder = _recorder.get()
            return recorder.call(name, main, module, method, arguments) if recorder else method(module, *arguments)

        return cast(Method, call)

    return decorate


class _CutError(Exception):
    """The block that is being traced holds a step which no kernel can."""


def between_blocks(name: str, inputs: Sequence[Tensor], result: Spec) -> Tensor:
    """Records a step that the runtime provides. A block that holds one is cut, and the blocks in it take its place."""
    if not (recorder := _recorder.get()):
        raise _CutError(f"{name} runs only in a package.")
    return recorder.append(name, inputs, [], [result])[0]


class _Watch(TorchFunctionMode):
    """Records the tensors that a block reads, and refuses any operator outside a block."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # Reading a shape or a type computes nothing.
            if self.read is None:
                raise RuntimeError(f"`forward` calls {func.__name__} between blocks, where no program would run it.")
            self.read.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class _Trace(NamedTuple):
    weights: list[str]
    results: list[Spec]
    structure: pytree.TreeSpec


def _at_another_length(traced: Mapping[tuple[Spec, ...], _Trace], inputs: tuple[Spec, ...]) -> _Trace | None:
    """A block's trace, if these inputs differ from its last two only in its one length. Meta operators are slow."""
    if len(traced) < 2:
        return None
    (first, one), (second, other) = list(traced.items())[-2:]
    if len({tuple((spec.dtype, len(spec.shape)) for spec in specs) for specs in (first, second, inputs)}) > 1:
        return None
    axes = zip(*([size for spec in specs for size in spec.shape] for specs in (first, second, inputs)), strict=True)
    if len(lengths := {sizes for sizes in axes if len(set(sizes)) > 1}) != 1:
        return None
    ((*known, length),) = lengths
    pairs = [list(zip(a.shape, b.shape, strict=True)) for a, b in zip(one.results, other.results, strict=True)]
    if any(a != b and [a, b] != known for shape in pairs for a, b in shape):
        return None
    shapes = (tuple(a if a == b else length for a, b in shape) for shape in pairs)
    return other._replace(results=[Spec(old.dtype, shape) for old, shape in zip(one.results, shapes, strict=True)])


class Recorder:
    """Runs programs on meta tensors. Calls that differ only in their length share a block."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks: dict[str, Block] = {}
        self._paths = {id(module): f"{path}." if path else "" for path, module in model.named_modules()}
        self._parameters: dict[int, dict[str, Spec]] = {}
        self._by_key: dict[Any, Block] = {}
        self._traced: dict[Any, dict[tuple[Spec, ...], _Trace]] = defaultdict(dict)
        self._cut: set[Any] = set()
        self._outer: tuple[str, bool, Any] | None = None
        """The name, `main` and kind of the cut block that is running."""
        self._watch = _Watch()
        self._calls: list[tuple[str, list[str], list[str]]] = []
        self._values: dict[int, tuple[str, Tensor]] = {}
        self._variant, self._typical_at = "", TYPICAL
        self._named_variants: Mapping[str, str] = {}

    def input(self, name: str, dtype: str, *shape: int) -> Tensor:
        """One of the shared buffers, for the next program to read."""
        self._watch.read = set()
        tensor = empty(Spec(dtype, shape), "meta")
        self._watch.read = None
        self._values[id(tensor)] = name, tensor
        return tensor

    def record(
        self,
        kind: str,
        size: int,
        run: Callable[[], Mapping[str, Tensor]],
        variant: str = "",
        typical_at: Fraction = TYPICAL,
        named_variants: Mapping[str, str] = {},
    ) -> Program:
        """`run` returns the shared buffers that it fills.

        The programs of a `variant` get main blocks of their own, which are tuned at `typical_at`. Any other block has a
        variant only if `named_variants` gives it one.
        """
        self._variant, self._typical_at, self._named_variants = variant, typical_at, named_variants
        token = _recorder.set(self)
        try:
            with self._watch:
                outputs = run()
        finally:
            _recorder.reset(token)
        renamed = {self._values[id(tensor)][0]: name for name, tensor in outputs.items()}
        calls = tuple(
            Call(kernel, *(tuple(renamed.get(name, name) for name in names) for names in (inputs, results)))
            for kernel, inputs, results in self._calls
        )
        values = {renamed.get(name, name): spec_of(tensor) for name, tensor in self._values.values()}
        used = {name for call in calls for name in (*call.inputs, *call.outputs)}
        self._calls, self._values = [], {}
        return Program(kind, size, calls, {name: spec for name, spec in values.items() if name in used})

    def call(self, name: str, main: bool, module: nn.Module, method: Callable[..., Any], arguments: Any) -> Any:
        leaves, structure = pytree.tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if leaf is not None]
        absent = [leaf is None for leaf in leaves]
        if id(module) not in self._parameters:
            self._parameters[id(module)] = {name: spec_of(x) for name, x in module.named_parameters()}
        parameters = self._parameters[id(module)]
        kind = (method, tuple(absent), tuple(parameters.values()), self._outer)
        specs = tuple(map(spec_of, tensors))
        if kind not in self._cut and specs not in (traced := self._traced[kind]):
            try:
                traced[specs] = _at_another_length(traced, specs) or self._trace(module, method, arguments)
            except _CutError:
                self._cut.add(kind)
        if kind in self._cut:
            return self._run_cut((name, main, kind), module, method, arguments)
        if self._outer:  # `text_mlp` in `text_decode` is `text_decode_mlp`, and is tuned apart from any other.
            name, main = f"{self._outer[0]}_{name.partition('_')[2]}", self._outer[1]
        weights, results, result_structure = self._traced[kind][specs]

        variant = self._variant if main else self._named_variants.get(self._outer[0] if self._outer else name, "")
        if (kind, variant) not in self._by_key:
            name += f"_{variant}" if variant else ""
            namesakes = sum(other == name or other.startswith(f"{name}-") for other in self.blocks)
            name += f"-{namesakes + 1}" if namesakes else ""
            self._by_key[kind, variant] = self.blocks[name] = Block(
                name, module, method, structure, absent, weights, main, typical_at=self._typical_at if main else TYPICAL
            )
        found = self._by_key[kind, variant]
        use = (*specs, *(parameters[weight] for weight in weights))
        found.uses = sorted({*found.uses, use}, key=lambda inputs: sum(spec.nbytes for spec in inputs))

        paths = [self._paths[id(module)] + weight for weight in weights]
        return pytree.tree_unflatten(self.append(found.name, tensors, paths, results), result_structure)

    def append(self, kernel: str, tensors: Sequence[Tensor], weights: list[str], results: list[Spec]) -> list[Tensor]:
        """Adds a call to the program, and returns its outputs."""
        inputs = [self._values[id(t)][0] for t in tensors] + weights
        outputs = [self.input(f"%{len(self._values)}", spec.dtype, *spec.shape) for spec in results]
        self._calls.append((kernel, inputs, [self._values[id(tensor)][0] for tensor in outputs]))
        return outputs

    def _run_cut(
        self, cut: tuple[str, bool, Any], module: nn.Module, method: Callable[..., Any], arguments: Any
    ) -> Any:
        outer, self._outer = self._outer, self._outer or cut
        try:
            return method(module, *arguments)
        finally:
            self._outer = outer

    def _trace(self, module: nn.Module, method: Callable[..., Any], arguments: Any) -> _Trace:
        token = _recorder.set(None)  # A block that calls another block inlines it.
        read = self._watch.read = set()
        try:
            results, structure = pytree.tree_flatten(method(module, *arguments))
        finally:
            self._watch.read = None
            _recorder.reset(token)
        weights = [name for name, parameter in module.named_parameters() if id(parameter) in read]
        return _Trace(weights, [spec_of(result) for result in results], structure)
