"""Lowers blocks to kernels. A backend is a module, found by name among these or the `stillframe.lower` entry points."""

import importlib
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from runtime.backends import BUILT_IN
from runtime.errors import StillframeError

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from compile.tracing.blocks import Block


class Exportable(Protocol):
    """What a backend from outside may use of a block."""

    name: str

    def export(self, device: str) -> "ExportedProgram": ...


class Backend(Protocol):
    SUFFIX: str
    """Of a kernel's file."""
    GENERATES: bool
    """Whether it lowers the language stage of generation, with its paged attention and its sampler."""
    UNPACKS: bool
    """Whether it lowers blocks whose weights are packed."""

    def obstacle(self, device: str) -> str | None:
        """Why it cannot be used here and how to mend that, or None if it can."""

    def lower(self, block: "Block", device: str, path: Path) -> str:
        """Writes the kernel's file, and returns a remark on how it was compiled, which may be empty."""


def find(name: str) -> Backend:
    if name in BUILT_IN:
        return cast(Backend, importlib.import_module(f"compile.backends.{name}"))
    for entry in entry_points(group="stillframe.lower", name=name):
        try:
            return cast(Backend, entry.load())
        except ImportError as error:
            raise StillframeError(f"The {name} backend does not load ({error}). Install it again.") from None
    raise StillframeError(f"There is no backend {name!r}. Use auto, {', '.join(BUILT_IN)}.")
