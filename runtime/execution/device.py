"""What the executor needs from a device. Work runs in the order given, and may finish after the call returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from runtime.backends import LoadedKernel
from runtime.package.manifest import Program, Spec

ALIGNMENT = 256

Replay = Callable[[], None]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Place:
    """Bytes on a device: an offset into something that `allocate` returned."""

    memory: Any
    offset: int = 0

    def at(self, offset: int) -> "Place":
        return Place(self.memory, self.offset + offset)


@dataclass(frozen=True)
class Storage:
    """Everything that programs call and read, by name."""

    kernels: Mapping[str, LoadedKernel]
    weights: Mapping[str, Spec]
    places: Mapping[str, Place]
    """Of weights and shared buffers."""

    def specs(self, program: Program, names: Sequence[str]) -> list[Spec]:
        return [program.values.get(name) or self.weights[name] for name in names]


class Mark(Protocol):
    """A point in the device's work."""

    def reached(self) -> bool: ...

    def wait(self) -> None: ...

    def since(self, earlier: Any) -> float:
        """The device's seconds from an earlier mark."""


class Device(Protocol):
    def activate(self) -> None:
        """Makes it this thread's current device, as making it does."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Place:
        """Zeroed memory that lasts until `close`."""

    def staging(self, size: int) -> np.ndarray:
        """Host bytes that can be copied to and from without waiting."""

    def upload(self, place: Place, staged: np.ndarray) -> None: ...

    def download(self, staged: np.ndarray, place: Place) -> None: ...

    def copy(self, target: Place, source: Place, size: int) -> None: ...

    def mark(self) -> Mark: ...

    def capture(self, programs: Sequence[Program], storage: Storage) -> list[Replay]:
        """Warms each program up and returns what replays it. Their temporary values share one pool."""

    def close(self) -> None: ...
