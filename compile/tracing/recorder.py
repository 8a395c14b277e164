"""Records the list of block calls that a model's `forward` makes."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from compile.tracing.blocks import Block, empty, spec_of
from runtime.package.manifest import Call, Program, Spec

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


class _Watch(TorchFunctionMode):
    """Notes the tensors that a block reads, and refuses any operator outside one."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # Reading a shape or a type computes nothing.
            if self.read is None:
                raise RuntimeError(f"`forward` calls {func.__name__} between blocks, where no program would run it.")
            self.read.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class Recorder:
    """Runs programs on tensors that have only shapes. Calls that differ only in their length share a block."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks: dict[str, Block] = {}
        self._paths = {id(module): f"{path}." if path else "" for path, module in model.named_modules()}
        self._by_key: dict[Any, Block] = {}
        self._traced: dict[Any, tuple[list[str], list[Spec], pytree.TreeSpec]] = {}
        self._watch = _Watch()
        self._calls: list[tuple[str, list[str], list[str]]] = []
        self._values: dict[int, tuple[str, Tensor]] = {}
        self._variant = ""

    def input(self, name: str, dtype: str, *shape: int) -> Tensor:
        """One of the shared buffers, for the next program to read."""
        self._watch.read = set()
        tensor = empty(Spec(dtype, shape), "meta")
        self._watch.read = None
        self._values[id(tensor)] = name, tensor
        return tensor

    def record(self, kind: str, size: int, run: Callable[[], Mapping[str, Tensor]], variant: str = "") -> Program:
        """`run` returns the shared buffers that it fills. The programs of a `variant` get main blocks of their own."""
        self._variant = variant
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
        parameters = dict(module.named_parameters())
        kind = (method, tuple(absent), tuple(map(spec_of, parameters.values())))
        specs = tuple(map(spec_of, tensors))
        if (kind, specs) not in self._traced:
            self._traced[kind, specs] = self._trace(module, method, arguments)
        weights, results, result_structure = self._traced[kind, specs]

        variant = self._variant if main else ""
        if (kind, variant) not in self._by_key:
            name += f"_{variant}" if variant else ""
            twins = sum(other == name or other.startswith(f"{name}-") for other in self.blocks)
            name += f"-{twins + 1}" if twins else ""
            self._by_key[kind, variant] = self.blocks[name] = Block(
                name, module, method, structure, absent, weights, main
            )
        found = self._by_key[kind, variant]
        use = (*specs, *(spec_of(parameters[weight]) for weight in weights))
        found.uses = sorted({*found.uses, use}, key=lambda inputs: sum(spec.nbytes for spec in inputs))

        inputs = [self._values[id(t)][0] for t in tensors] + [self._paths[id(module)] + weight for weight in weights]
        outputs = [self.input(f"%{len(self._values)}", spec.dtype, *spec.shape) for spec in results]
        self._calls.append((found.name, inputs, [self._values[id(tensor)][0] for tensor in outputs]))
        return pytree.tree_unflatten(outputs, result_structure)

    def _trace(
        self, module: nn.Module, method: Callable[..., Any], arguments: Any
    ) -> tuple[list[str], list[Spec], pytree.TreeSpec]:
        token = _recorder.set(None)  # A block that calls another's method takes it in.
        read = self._watch.read = set()
        try:
            results, structure = pytree.tree_flatten(method(module, *arguments))
        finally:
            self._watch.read = None
            _recorder.reset(token)
        weights = [name for name, parameter in module.named_parameters() if id(parameter) in read]
        return weights, [spec_of(result) for result in results], structure
