"""What a build has settled before it starts. It passes between processes, so it holds no tensor."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from compile.formats.scheme import Packing, Scheme
from compile.settings import Settings
from compile.tracing.buckets import Buckets
from runtime.package.manifest import Model, Program, Site


class Stage(Struct, frozen=True):
    blocks: tuple[str, ...]
    main: str
    """The block that takes most of its time in a usual request. Empty if the first backend wins untimed."""
    backends: tuple[str, ...]
    """Those to try, best first."""
    skipped: dict[str, str]
    """The others that `auto` would have tried, and why each cannot be used."""
    definition: str = ""
    """A hash of all that its kernels follow from."""


class Choice(Struct, frozen=True):
    """A stage's backend, and the kernels that it made."""

    backend: str
    files: dict[str, str]
    remarks: dict[str, str]
    """These two go by block."""
    binding: dict[str, str]
    reasons: list[str]
    """Why the stage has this backend and no other."""


class Blueprint(Struct, frozen=True):
    """All that a package's blocks are recorded from. A package keeps it, so that it can be inspected."""

    config: dict[str, Any]
    processor: dict[str, Any]
    dtype: str
    vision_dtype: str
    packing: Packing
    buckets: Buckets
    fixed_text: bool


class Plan(Struct, frozen=True):
    settings: Settings
    checkpoint: Path
    package: Path
    """The folder being built."""
    config: dict[str, Any]
    processor: dict[str, Any]
    model: Model
    sites: dict[str, Site]
    """By stage."""
    hardware: str
    buckets: Buckets
    programs: tuple[Program, ...]
    stages: dict[str, Stage]
    download: int
    """About the bytes of the checkpoint's weights."""
    jobs: int
    packing: Packing = {}

    @property
    def device(self) -> str:
        """This and `dtype` are the language stage's."""
        return self.sites["language"].device

    @property
    def dtype(self) -> str:
        return self.sites["language"].dtype

    @property
    def blueprint(self) -> Blueprint:
        fixed, vision = fixes_text(self.stages["language"].backends), self.sites["vision"].dtype
        return Blueprint(self.config, self.processor, self.dtype, vision, self.packing, self.buckets, fixed)

    def wider_dtype(self, stage: str) -> str | None:
        """The next type to try when the stage's range or precision falls short."""
        return {"float16": "bfloat16", "bfloat16": "float32"}.get(self.sites[stage].dtype)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for schemes in self.packing.values() for scheme in schemes if scheme}

    @property
    def activations(self) -> str:
        """The type below the package's own that some kernels round their inputs to, if any."""
        return max({scheme.activations for scheme in self.schemes} - {self.dtype}, default="")

    @property
    def cache(self) -> str:
        """The type that keys and values are rounded to, if any."""
        return "float8_e4m3fn" if self.settings.cache_dtype == "fp8" else ""

    @property
    def narrowest(self) -> str:
        return self.cache or self.activations or min(site.dtype for site in self.sites.values())  # float32 sorts last.

    def stage_of(self, block: str) -> str:
        return next(name for name, stage in self.stages.items() if block in stage.blocks)

    def site_of(self, block: str) -> Site:
        return self.sites[self.stage_of(block)]


def fixes_text(language_backends: tuple[str, ...]) -> bool:
    """Only TensorRT's text layer is faster at a fixed size, and every kernel more costs the server memory."""
    return "tensorrt" in language_backends
