"""Runs a package that is split over ranks. This process is rank 0, and its core sees one `Executor`."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

import numpy as np
import torch

from runtime.device.executor import Executor, Guard, Launch
from runtime.device.interface import Device
from runtime.device.loading import default_device
from runtime.device.workers import CHECK_SECONDS, Workers, held_bytes
from runtime.errors import PackageError
from runtime.package.folder import Package
from runtime.package.manifest import VISION_PROGRAMS, Program
from runtime.package.ranks import rank_ordinal

# A collective may fail this long before the death that caused it is noticed.
_NOTICE_SECONDS = 1


class ParallelExecutor(Executor):
    check_seconds = CHECK_SECONDS

    def __init__(self, package: Package, opener: Callable[[Package], Device] = default_device) -> None:
        _check_machine(package)
        manifest = package.manifest
        with contextlib.ExitStack() as undo:
            if manifest.device == "cpu":  # The ranks share the cores.
                undo.callback(torch.set_num_threads, threads := torch.get_num_threads())
                torch.set_num_threads(max(1, threads // manifest.ranks))
            self._workers = workers = undo.enter_context(contextlib.closing(Workers(package)))
            # It goes before the long load, in which a signal would leave it behind.
            with tempfile.TemporaryDirectory(prefix="stillframe-") as folder, (guard := _RanksGuard(workers)):
                # Any other opener's device inspects each call, with no graphs and so no collectives to warm them up.
                collectives = workers.connect(f"{folder}/ranks", graphs=opener is default_device)
            with guard:
                super().__init__(package, opener, collectives.kernels(manifest.programs))
                undo.callback(super().close)
                self.rank_bytes = (held_bytes(manifest), *workers.wait_until_loaded())
            self._guard, self._undo = guard, undo.pop_all()

    def launch(self, program: Program, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()) -> Launch:
        if program.kind in VISION_PROGRAMS:
            return super().launch(program, inputs, outputs)
        with self._guard:  # Once the workers have been told, any failure leaves the ranks out of step.
            self._workers.send(program, inputs)
            return super().launch(program, inputs, outputs)

    def close(self) -> None:
        self._undo.close()


class _RanksGuard(Guard):
    """Ends all ranks when one fails. No result counts after that, as an aborted collective leaves garbage."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        lost = self._workers.lost
        if kind:
            self.failed = True
            futures.wait([lost], _NOTICE_SECONDS if issubclass(kind, RuntimeError | OSError) else 0)
            self._workers.end()
        if lost.done() and (error := lost.result()):
            self.failed = True
            raise copy.copy(error) from None


def _check_machine(package: Package) -> None:
    manifest = package.manifest
    on_gpus = manifest.device == "cuda"
    if on_gpus and (last := rank_ordinal(manifest.ordinal, manifest.ranks - 1)) >= (seen := torch.cuda.device_count()):
        raise PackageError(
            f"The package in {package.folder} is split over cuda:{manifest.ordinal} to cuda:{last}, and torch sees "
            f"{seen} of this machine's GPUs. Check CUDA_VISIBLE_DEVICES, or rebuild with a lower tensor_parallel."
        )
    if not torch.distributed.is_available():
        raise PackageError("This torch was built without torch.distributed, which tensor_parallel needs.")
