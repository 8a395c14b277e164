"""Loads compiled kernels. A backend is a module, found by name among these or the `stillframe.load` entry points."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol, cast

from runtime.errors import StillframeError, install_extra

# In the order that `auto` tries them.
BUILT_IN = ("tensorrt", "inductor", "eager")


class NoGpuError(StillframeError):
    """No NVIDIA GPU can be used."""


class PointerKernel(ABC):
    """A kernel that works on device addresses, and so needs no torch."""

    @abstractmethod
    def prepare(self, shapes: Sequence[tuple[int, ...]]) -> int:
        """Sets the inputs' shapes, and returns the bytes of scratch memory that a launch then needs."""

    @abstractmethod
    def launch(self, addresses: Sequence[int], scratch: int, scratch_bytes: int, stream: int) -> None:
        """Enqueues the kernel on its inputs' addresses and then its outputs'."""


# The other kind maps a list of torch tensors to a list of new ones. If it has a true `waits_for_device`, the programs
# that call it are not captured.
LoadedKernel = PointerKernel | Callable[[list[Any]], list[Any]]


class Backend(Protocol):
    NEEDS_TORCH: bool

    def binding(self, device: str) -> dict[str, str]:
        """The versions and hardware that kernels built here are bound to."""

    def load(self, path: Path, device: str) -> LoadedKernel: ...


def find(name: str) -> Backend:
    try:
        if name in BUILT_IN:
            return cast(Backend, importlib.import_module(f"runtime.backends.{name}"))
        for entry in entry_points(group="stillframe.load", name=name):
            return cast(Backend, entry.load())
    except ImportError as error:
        remedy = install_extra(name) if name == "tensorrt" else "Run: python -m runtime.doctor"
        raise StillframeError(f"The {name} backend is not installed ({error}). {remedy}") from None
    raise StillframeError(f"The package needs the backend {name!r}. Install the distribution that provides it.")
