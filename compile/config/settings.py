"""What a build is asked for, as types. `compile.config.overrides` reads it from the command line."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

MIN_PIXELS, MAX_PIXELS = 64 * 64, 4096 * 4096


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """conf/config.yaml says what each key means."""


class Model(Section, frozen=True):
    source: str
    weights: str
    geometry: dict[str, Any] | None
    """The preset's architecture, as in a `config.json`. None where `source` names another model."""
    base: str | None = None
    """An adapter's base model. In a plan it is set for every adapter, whether or not the user gave it."""


class Stage(Section, frozen=True):
    backend: str | None
    device: str | None


class Shapes(Section, frozen=True):
    images: Annotated[tuple[tuple[int, int], ...], Meta(min_length=1)]
    max_pixels: Annotated[int, Meta(ge=MIN_PIXELS, le=MAX_PIXELS)] | None
    text_tokens: Annotated[int, Meta(ge=64, le=32768)] = 0
    cameras: Annotated[int, Meta(ge=0, le=64)] = 0
    # The rest belong to the workloads that generate, and `batch` to `embed` too.
    context: Annotated[int, Meta(ge=128, le=262144)] = 0
    batch: Annotated[int, Meta(ge=1, le=512)] = 0
    cache_tokens: Annotated[int, Meta(ge=128, le=2**24)] = 0
    video_fps: Annotated[float, Meta(gt=0, le=120)] = 0
    video_frames: Annotated[int, Meta(ge=2, le=4096)] = 0
    video_pixels: Annotated[int, Meta(ge=MIN_PIXELS, le=MAX_PIXELS)] | None = None
    given: tuple[str, ...] = ()
    """Those of `video_fps` and `video_frames` that the user set. The checkpoint's processor may lower the others."""


class PromptSettings(Section, frozen=True):
    question: str | None
    choices: tuple[str, ...]
    instruction: str | None


class Settings(Section, frozen=True):
    model: Model
    workload: str
    backend: str
    vision: Stage
    language: Stage
    device: str
    dtype: str
    quantize: str
    shapes: Shapes
    output: str
    jobs: Annotated[int, Meta(ge=1)] | None
    frames: str | None
    max_frames: Annotated[int, Meta(ge=1)]
    prompt: PromptSettings
    command: str
    """The command line that these came from."""
    cache_dtype: str = "auto"
    multiprocessors: Annotated[int, Meta(ge=1)] | None = None
    tensor_parallel: Annotated[int, Meta(ge=1)] = 1

    @property
    def generates(self) -> bool:
        """Whether the workload has a KV cache and a sampler. Otherwise it scores, in one forward pass."""
        return self.workload not in ("score", "embed")

    @property
    def embeds(self) -> bool:
        return self.workload == "embed"

    @property
    def random(self) -> bool:
        return self.model.weights == "random"

    @property
    def needs_checkpoint(self) -> bool:
        """Random weights take their architecture from the preset, if it has one."""
        return not (self.random and self.model.geometry)

    @property
    def backends(self) -> dict[str, str]:
        """The backend that each stage asks for."""
        return {"vision": self.vision.backend or self.backend, "language": self.language.backend or self.backend}

    @property
    def devices(self) -> dict[str, str]:
        return {"vision": self.vision.device or self.device, "language": self.language.device or self.device}

    def key(self, stage: str, name: str) -> str:
        """The key that gave the stage its `backend` or its `device`."""
        return f"{stage}.{name}" if getattr(getattr(self, stage), name) else name


def source_name(source: str) -> str:
    """A checkpoint's short name. In the hub's cache, its folder is named for a commit and not for the model."""
    path = Path(source).resolve()
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
