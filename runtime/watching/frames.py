"""What every source gives."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from runtime.inputs.pictures import Reserve, open_picture


@dataclass(frozen=True)
class Frame:
    """One picture. It becomes RGB only if it is asked about, which most frames of a live source never are."""

    number: int
    content: Path | bytes | Callable[[], Image.Image]
    place: dict[str, str | float] = field(default_factory=dict)
    """Its `file` in a folder, or its `position` in a video."""
    time: float = field(default_factory=time.time)

    def open(self, reserve: Reserve | None = None) -> Image.Image:
        return self.content() if callable(self.content) else open_picture(self.content, reserve)


@dataclass(frozen=True)
class Damage:
    """A part of a source that cannot be answered. The rest can."""

    message: str
    frames: int = 1
    """How many frames it stands for."""


@dataclass(frozen=True)
class Source:
    frames: Iterator[Frame | Damage]
    live: bool = False
    total: int | None = None
    """The frames to expect. A video's header may be wrong about it."""
