"""The schema of `manifest.json`. docs/package.md describes it."""

import math
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

FORMAT = 2
ITEM_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
VISION_PROGRAMS = ("grid", "vision", "padded_vision", "paired_vision", "keyed_vision")
KEY_FRAMES = "key_frames."
"""How the names of the buffers that hold key frames begin."""
COLLECTIVES = ALL_REDUCE, ALL_GATHER, BROADCAST = "all_reduce", "all_gather", "broadcast"
"""The calls that join tensor-parallel ranks. The runtime provides them, so they are not among a package's kernels."""


class Spec(Struct, frozen=True, array_like=True):
    """The type of a contiguous tensor."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Call(Struct, frozen=True, array_like=True):
    """One kernel, applied to named values and weights."""

    kernel: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Program(Struct, frozen=True):
    """The calls of one pass at one size. It becomes one CUDA graph."""

    kind: str
    size: int
    calls: tuple[Call, ...]
    values: dict[str, Spec]
    """Everything but weights. `%7` lives within one run. Any other name is the start of a buffer that all share."""

    def first_calls(self) -> "Program":
        """Each kernel's first call at each shape, for a warm-up. Only a collective has several shapes."""
        first: dict[tuple[object, ...], Call] = {}
        same: dict[str, str] = {}
        for call in self.calls:
            if (key := (call.kernel, *(self.values[name] for name in call.outputs))) in first:
                same.update(zip(call.outputs, first[key].outputs, strict=True))
            else:
                first[key] = Call(call.kernel, tuple(same.get(n, n) for n in call.inputs), call.outputs)
        return Program(self.kind, self.size, tuple(first.values()), self.values)

    def last_uses(self) -> list[list[str]]:
        """For each call, the temporary values that nothing reads after it."""
        last = {name: n for n, call in enumerate(self.calls) for name in (*call.outputs, *call.inputs)}
        dying: list[list[str]] = [[] for _ in self.calls]
        for name, n in last.items():
            if is_temporary(name):
                dying[n].append(name)
        return dying


def is_temporary(name: str) -> bool:
    """Whether a value lives only within one run of a program."""
    return name.startswith("%")


class Kernel(Struct, frozen=True):
    """A compiled block."""

    backend: str
    file: str


class File(Struct, frozen=True):
    size: int
    xxh3: str


class Model(Struct, frozen=True):
    name: str
    random_weights: bool
    processor: dict[str, Any] = field(name="layout")
    """The family and settings of its `runtime.media.processor.Processor`."""
    end_tokens: tuple[int, ...]
    template_tokens: dict[str, str]
    """What the chat template may read as `bos_token`, `eos_token` and so on."""
    sampling: dict[str, float] = {}
    """The checkpoint's own defaults for generation, by their names in a request."""
    vocabulary: int = 0
    """The rows of its embedding, which may be fewer than its tokenizer has. Format 1 does not say."""

    @property
    def title(self) -> str:
        return f"{self.name} (random weights)" if self.random_weights else self.name


class Limits(Struct, frozen=True):
    text_tokens: int
    shortest_prefix: int
    """Caching a shorter prefix than this saves less than attending to it under a mask costs."""
    context: int = 0
    """The most tokens of a prompt and its reply together. 0 in a package that does not generate."""
    batch: int = 0
    """The most conversations that run at once, or inputs that are embedded in a step."""
    cameras: int = 0
    """How many key frames it has room for."""


class Placement(Struct, frozen=True):
    """Where a stage runs, and in what type."""

    device: str
    ordinal: int
    """Which GPU."""
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.device}:{self.ordinal}" if self.ordinal else self.device


class VisionStage(Struct, frozen=True):
    """A vision stage on a device of its own."""

    placement: Placement = field(name="site")
    bindings: dict[str, dict[str, str]]


class Manifest(Struct, frozen=True):
    format: int
    workload: str
    device: str
    dtype: str
    command: str
    """The command line that built the package, and so rebuilds it."""
    model: Model
    limits: Limits
    bindings: dict[str, dict[str, str]]
    """For each backend in use, the library versions and hardware that its kernels are bound to."""
    kernels: dict[str, Kernel]
    programs: tuple[Program, ...]
    weights: tuple[str, ...]
    """The safetensors files."""
    files: dict[str, File]
    quantized: tuple[str, ...] = field(default=(), name="packed")
    """The schemes of the text model's quantized weights, such as `GPTQ Int4`."""
    activations: str = ""
    """The type below `dtype` that their kernels round activations to, if any."""
    cache: str = ""
    """The type below `dtype` that the KV cache holds, if any."""
    ordinal: int = 0
    vision: VisionStage | None = None
    """If set, `device`, `ordinal`, `dtype` and `bindings` describe the language stage alone."""
    rank_weights: tuple[tuple[str, ...], ...] = ()
    """Under tensor parallelism, the safetensors files of ranks 1 and up. `weights` are then rank 0's."""

    @property
    def ranks(self) -> int:
        return 1 + len(self.rank_weights)

    @property
    def generates(self) -> bool:
        """Whether it has a KV cache and a sampler. Otherwise it scores, in one pass."""
        return self.workload not in ("score", "embed")

    @property
    def embeds(self) -> bool:
        """Whether its one pass ends in a hidden state, and not in log-probabilities."""
        return self.workload == "embed"

    @property
    def slots(self) -> int:
        """How many requests can run at once."""
        return self.limits.batch or 1

    @property
    def devices(self) -> set[str]:
        return {self.device, self.vision.placement.device} if self.vision else {self.device}

    def part(self, programs: Iterable[Program]) -> "Manifest":
        """For one device, which runs these programs: only the kernels that they call, and no vision stage apart."""
        programs = tuple(programs)
        called = {call.kernel for program in programs for call in program.calls}
        kernels = {name: kernel for name, kernel in self.kernels.items() if name in called}
        return replace(self, programs=programs, kernels=kernels, vision=None)
