"""Loads a package onto a device, and launches its programs."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from runtime.device import backends
from runtime.device.arena import cache_remedy, working_bytes
from runtime.device.interface import Device, Event, Pointer, Storage
from runtime.device.loading import allocate, default_device, list_weights, load_weights, open_device, split_stages
from runtime.errors import FREE_MEMORY, OutOfMemoryError, StillframeError, is_out_of_memory
from runtime.package.folder import Package
from runtime.package.manifest import Program, is_temporary
from runtime.platform import memory

# Opening or closing a device waits for the whole GPU, which would break another engine's capture.
_LOADING = threading.RLock()


class Guard:
    """Surrounds calls of the device, and notes whether one has raised."""

    failed = False

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.failed |= kind is not None


@dataclass
class Launch:
    """One run of a program, which may not have finished."""

    kind: str
    size: int
    guard: Guard
    start: Event
    end: Event
    done: Event
    outputs: dict[str, np.ndarray]
    seconds: float = -1.0

    def ready(self) -> bool:
        return self.done.query()

    def result(self) -> dict[str, np.ndarray]:
        """Waits, and takes the outputs out of staging, which is then free for another launch."""
        if self.seconds < 0:
            with self.guard:
                self.done.wait()
                self.seconds = self.end.elapsed_since(self.start)
            self.outputs = {name: staged.copy() for name, staged in self.outputs.items()}
        return self.outputs


@dataclass
class _Staging:
    """Host memory for one launch's inputs and outputs."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    launch: Launch | None = None


class Executor:
    """Not thread-safe: the loop's thread makes it and uses it."""

    check_seconds: float | None = None
    """How often an idle loop must call `check`, if the device can fail with nothing to do."""
    rank_bytes: tuple[int, ...] = ()
    """Under tensor parallelism, the memory that each rank holds."""

    def __init__(
        self,
        package: Package,
        opener: Callable[[Package], Device] = default_device,
        collectives: Mapping[str, backends.LoadedKernel] = {},
    ) -> None:
        package, vision = split_stages(package)
        self.vision = Executor(vision, opener) if vision else None
        """Runs the vision programs, if they have a device of their own."""
        self.manifest, programs = package.manifest, package.manifest.programs
        self.programs: dict[str, dict[int, Program]] = defaultdict(dict)
        self._sizes: dict[str, int] = defaultdict(int)
        for program in programs:
            self.programs[program.kind][program.size] = program
            for name, spec in program.values.items():
                if not is_temporary(name):
                    self._sizes[name] = max(self._sizes[name], spec.nbytes)
        with _LOADING:
            try:
                with ExitStack() as undo:
                    if self.vision:
                        undo.callback(self.vision.close)
                    self._device = open_device(package, opener)
                    undo.callback(self._device.close)
                    storage = self._load(package, collectives)
                    replays = self._device.capture(programs, storage)
                    undo.pop_all()
            except Exception as error:
                if is_out_of_memory(error):
                    raise OutOfMemoryError(
                        f"Memory ran out while {package.manifest.model.title} was loading. {FREE_MEMORY}"
                    ) from error
                raise
        self._storage: Storage | None = storage  # A graph does not keep its kernels or their weights alive.
        self._pointers = storage.pointers
        self._replays = {(p.kind, p.size): replay for p, replay in zip(programs, replays, strict=True)}
        # One launch is staged while the one before it runs. A step of a large batch may launch many pictures.
        pictures = 2 + self.manifest.limits.batch // 32
        self._stagings = {
            kind: deque(_Staging() for _ in range(2 if kind in ("prefill", "decode") else pictures))
            for kind in self.programs
        }
        self._guard = Guard()
        self._rows: dict[str, tuple[np.ndarray, Event]] = {}

    @property
    def failed(self) -> bool:
        """Whether a call of the device has raised, after which its state is unknown."""
        return self._guard.failed or (self.vision is not None and self.vision.failed)

    def check(self) -> None:
        with self._guard:
            return

    def largest(self, kind: str) -> Program:
        return self.programs[kind][max(self.programs[kind])]

    def fitting(self, kind: str, size: int) -> Program:
        """The smallest program of a kind that holds `size`."""
        return self.programs[kind][min(bucket for bucket in self.programs[kind] if bucket >= size)]

    def launch(self, program: Program, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()) -> Launch:
        """Uploads the inputs that the program reads, padded with zeros, replays it, and downloads the outputs."""
        device = self._device
        self._stagings[program.kind].rotate()
        stage = self._stagings[program.kind][0]
        if stage.launch:
            stage.launch.result()

        def staged(name: str) -> np.ndarray:
            if name not in stage.arrays:
                with self._guard:
                    stage.arrays[name] = device.staging(self._sizes[name])
            return stage.arrays[name][: program.values[name].nbytes]

        def typed(name: str) -> np.ndarray:
            spec = program.values[name]  # numpy has no BF16, so that comes as its bits.
            return staged(name).view(spec.dtype.replace("bfloat", "uint")).reshape(spec.shape)

        uploads = inputs.keys() & program.values.keys()
        for name in uploads:
            array, length = typed(name), len(inputs[name])
            array[:length], array[length:] = inputs[name], 0
        with self._guard:
            for name in uploads:
                device.upload(self._pointers[name], staged(name))
            start = device.record_event()
            self._replays[program.kind, program.size]()
            end = device.record_event()
            for name in outputs:
                device.download(staged(name), self._pointers[name])
            done = device.record_event()
        results = {name: typed(name) for name in outputs}
        stage.launch = Launch(program.kind, program.size, self._guard, start, end, done, results)
        return stage.launch

    def activate(self) -> None:
        """Call before its other methods, after using another executor on this thread."""
        with self._guard:
            self._device.activate()

    def write(self, name: str, first: int, rows: np.ndarray) -> None:
        """Sets these rows of a buffer, after all that has been launched."""
        with self._guard:
            if name not in self._rows:
                self._rows[name] = self._device.staging(rows.nbytes), self._device.record_event()
            staged, free = self._rows[name]
            free.wait()
            if len(staged) < rows.nbytes:
                staged = self._device.staging(self._sizes[name])
            staged[: rows.nbytes] = rows.reshape(-1).view(np.uint8)
            self._device.upload(self._pointers[name].at(first * rows[0].nbytes), staged[: rows.nbytes])
            self._rows[name] = staged, self._device.record_event()

    def move(self, program: Program, name: str, rows: range, to: int) -> None:
        """Copies some of a buffer's rows to a later row."""
        row = program.values[name].nbytes // program.values[name].shape[0]
        with self._guard:
            buffer = self._pointers[name]
            self._device.copy(buffer.at(to * row), buffer.at(rows.start * row), len(rows) * row)

    def close(self) -> None:
        if self.vision:
            self.vision.close()
        self._device.activate()
        self._device.record_event().wait()
        self._replays, self._stagings, self._rows, self._pointers, self._storage = {}, {}, {}, {}, None
        with _LOADING:
            self._device.close()

    def _load(self, package: Package, collectives: Mapping[str, backends.LoadedKernel]) -> Storage:
        manifest, device = package.manifest, self._device
        shards = list_weights(package)
        read = {name for program in manifest.programs for call in program.calls for name in call.inputs}
        weights = {tensor.name: tensor.spec for tensors in shards.values() for tensor in tensors if tensor.name in read}
        needed = sum(spec.nbytes for spec in weights.values()) + working_bytes(manifest.programs)
        if needed > (free := device.free_bytes()):
            raise StillframeError(
                f"{manifest.model.title} needs {memory.gigabytes(needed)} of memory on the {manifest.device} device, "
                f"and {memory.gigabytes(free)} is free. Stop other programs, or build a smaller model."
                + cache_remedy(manifest.programs)
            )
        loaded = {  # Several blocks may share a file.
            kernel: backends.find(kernel.backend).load(package.path(kernel.file), manifest.device)
            for kernel in dict.fromkeys(manifest.kernels.values())
        }
        kernels = {name: loaded[kernel] for name, kernel in manifest.kernels.items()}
        pointers: dict[str, Pointer] = load_weights(package, shards, weights, device)
        return Storage({**kernels, **collectives}, weights, pointers | allocate(device, self._sizes))
