"""What a build decides before it starts compiling. All of it passes between processes, so it holds no tensor."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field

from compile.config.buckets import Buckets
from compile.config.settings import Settings
from runtime.package.manifest import Model, Placement, Program

# In a package's folder, beside the files that the runtime names.
KERNELS, WEIGHTS, CONFIG, BLUEPRINT = "kernels", "weights", "config.yaml", "blueprint.json"


def rank_prefix(rank: int) -> str:
    """How the names of a rank's weight files begin."""
    return f"rank{rank}-" if rank else ""


class Scheme(Struct, frozen=True):
    """How one of a checkpoint's matrices is quantized."""

    source: str
    """The checkpoint's format, or a variant of it such as `gptq_v2`. `rounding` is the `quantize` key's own."""
    bits: int
    group: int
    """The group size: how many adjacent inputs share a scale."""
    order: str = ""
    """Set if the inputs are permuted to make each group contiguous (`desc_act`). Equal orders have equal names."""
    activations: str = ""
    """The dtype that its kernel rounds activations to, where that may be narrower than the package's."""
    declared_group: int = 0
    """The config's own group size, if it has one. `group` divides it."""
    by_row: bool = False
    """Whether FP8 has a scale for each output, and not for each block. `group` then only bounds a kernel's tile."""

    @property
    def method(self) -> str:
        """Its `quant_method`, and so the module of `compile.weights.formats` that reads it."""
        return "gptq" if self.source.startswith("gptq") else self.source.partition(":")[0]

    @property
    def title(self) -> str:
        if self.source == "fp8":
            return "FP8"
        name = self.method if "-" in self.method else self.method.upper()
        return f"Int{self.bits}" if self.source == "rounding" else f"{name} Int{self.bits}"


Quantization = dict[str, tuple[Scheme | None, ...]]
"""For each quantized matrix of the text model, a scheme for each of its parts, or None for an unquantized part."""


class Stage(Struct, frozen=True):
    blocks: tuple[str, ...]
    main: str
    """The block to time on each backend, as it dominates a typical request. If empty, none is timed."""
    backends: tuple[str, ...]
    """The backends to try, in order of preference."""
    skipped: dict[str, str]
    """The others that `auto` would have tried, and why each cannot be used."""
    definition: str = ""
    """A hash of its blocks' definitions."""
    modules: tuple[str, ...] = ()
    """The Python modules that hold its blocks' code."""
    layers: int = 1
    """How many times a request calls `main`."""
    any_backend: bool = False
    """Whether it loses nothing without torch, as where decoding a few tokens at a time takes most of the time."""


class Choice(Struct, frozen=True):
    """A stage's backend, and the kernels that it made."""

    backend: str
    files: dict[str, str]
    remarks: dict[str, str]
    """This and `files` are keyed by block."""
    binding: dict[str, str]
    reasons: list[str]
    """Why the stage has this backend and no other."""


class Blueprint(Struct, frozen=True):
    """All that is needed to record a package's blocks again. A package keeps it, so that it can be inspected."""

    config: dict[str, Any]
    processor_config: dict[str, Any] = field(name="processor")
    dtype: str
    vision_dtype: str
    quantization: Quantization = field(name="packing")
    buckets: Buckets
    fixed_text: bool = False
    """Whether each declared bucket has a text layer of its own, as in release 0.1.0's builds with TensorRT."""
    ranks: int = 1


class Lineage(Struct, frozen=True):
    """The folders of an adapter and of its base model."""

    adapter: Path
    base: Path
    tied: bool
    """Whether the base's config ties the LM head to the embedding."""


class Plan(Struct, frozen=True):
    settings: Settings
    checkpoint: Path
    package: Path
    """The folder being built."""
    config: dict[str, Any]
    processor_config: dict[str, Any]
    model: Model
    placements: dict[str, Placement]
    """By stage."""
    hardware: str
    buckets: Buckets
    programs: tuple[Program, ...]
    stages: dict[str, Stage]
    download: int
    """The approximate size of the checkpoint's weights, in bytes."""
    jobs: int
    quantization: Quantization = {}
    lineage: Lineage | None = None

    @property
    def device(self) -> str:
        """This and `dtype` are the language stage's."""
        return self.placements["language"].device

    @property
    def dtype(self) -> str:
        return self.placements["language"].dtype

    @property
    def blueprint(self) -> Blueprint:
        model = (self.config, self.processor_config, self.dtype, self.placements["vision"].dtype, self.quantization)
        return Blueprint(*model, self.buckets, ranks=self.ranks)

    @property
    def ranks(self) -> int:
        return self.settings.tensor_parallel

    def weight_files(self, rank: int) -> list[str]:
        """Those of a rank that have been written, by their names within the package."""
        found = (self.package / WEIGHTS).glob(f"{rank_prefix(rank)}[0-9]*")
        return sorted(f"{WEIGHTS}/{path.name}" for path in found)

    def wider_dtype(self, stage: str) -> str | None:
        """The next dtype to try when the stage's range or precision falls short."""
        return {"float16": "bfloat16", "bfloat16": "float32"}.get(self.placements[stage].dtype)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for schemes in self.quantization.values() for scheme in schemes if scheme}

    @property
    def activations(self) -> str:
        """The dtype, narrower than the package's, that some kernels round activations to, if any."""
        return max({scheme.activations for scheme in self.schemes} - {self.dtype}, default="")

    @property
    def cache(self) -> str:
        """The KV cache's dtype, if it is quantized."""
        return "float8_e4m3fn" if self.settings.cache_dtype == "fp8" else ""

    @property
    def narrowest(self) -> str:
        return (
            self.cache or self.activations or min(placement.dtype for placement in self.placements.values())
        )  # float32 sorts last.

    def stage_of(self, block: str) -> str:
        return next(name for name, stage in self.stages.items() if block in stage.blocks)

    def placement_of(self, block: str) -> Placement:
        return self.placements[self.stage_of(block)]
