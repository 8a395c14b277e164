"""The processes of tensor-parallel ranks 1 and up: what each runs, and how rank 0 starts, instructs and ends them.

A worker has no core. It is told of each launch of a text program, and makes the same launch.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from runtime.device.collectives import Collectives
from runtime.device.executor import Executor
from runtime.device.torch_device import TorchDevice
from runtime.errors import PackageError, StillframeError
from runtime.package.folder import Package
from runtime.package.manifest import Manifest, Program
from runtime.package.ranks import rank_manifest
from runtime.platform import memory
from runtime.platform.process import die_with_parent, module_command

_T = TypeVar("_T")

CHECK_SECONDS = 0.5
_ABORT_SECONDS = 10


class Workers:
    """A thread ends them all as soon as one ends. Linux does so when the thread that started them ends."""

    def __init__(self, package: Package) -> None:
        self.lost: futures.Future[StillframeError | None] = futures.Future()
        """What became of the first to end. None if rank 0 ended them."""
        self._package, self._ending = package, False
        self._collectives: futures.Future[Collectives] = futures.Future()
        self._workers = [_Worker(rank) for rank in range(1, package.manifest.ranks)]
        self._read = {name for program in rank_manifest(package.manifest, 1).programs for name in program.values}
        self._watcher = threading.Thread(target=self._watch, name="stillframe-ranks", daemon=True)
        self._watcher.start()

    def connect(self, rendezvous: str, graphs: bool) -> Collectives:
        """Has each start to load, and returns rank 0's end of their group."""
        folder, manifest = self._package.folder, self._package.manifest
        for worker in self._workers:
            own = Package(folder, rank_manifest(manifest, worker.rank))
            worker.pipe.send((own, worker.rank, rendezvous, graphs, torch.get_num_threads()))

        def join() -> None:  # On another thread, as nothing can interrupt its wait for a rank that has died.
            try:
                self._collectives.set_result(Collectives.of(manifest, 0, rendezvous))
            except Exception as error:
                self._collectives.set_exception(error)

        threading.Thread(target=join, name="stillframe-rendezvous", daemon=True).start()
        return self._unless_lost(self._collectives)

    def wait_until_loaded(self) -> list[int]:
        """Returns the memory that each holds."""
        return [self._unless_lost(worker.loaded) for worker in self._workers]

    def send(self, program: Program, inputs: Mapping[str, np.ndarray]) -> None:
        message = pickle.dumps((program.kind, program.size, {k: x for k, x in inputs.items() if k in self._read}))
        for worker in self._workers:
            worker.pipe.send_bytes(message)

    def end(self) -> None:
        """They have nothing to save."""
        self._ending = True
        for worker in self._workers:
            worker.process.kill()

    def close(self) -> None:
        self.end()
        self._watcher.join(_ABORT_SECONDS)
        for worker in self._workers:
            worker.pipe.close()

    def _unless_lost(self, future: "futures.Future[_T]") -> _T:
        either: list[futures.Future[Any]] = [future, self.lost]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)
        if not future.done():
            raise self.lost.result() or StillframeError("The ranks were ended as they loaded.")
        return future.result()

    def _watch(self) -> None:
        errors: list[StillframeError] = []
        while not errors:
            ready = wait([worker.pipe for worker in self._workers])
            errors = [error for worker in self._workers if worker.pipe in ready and (error := worker.hear())]
        self.lost.set_result(None if self._ending else errors[0])
        self.end()
        for worker in self._workers:
            worker.process.wait()
        self._collectives.add_done_callback(lambda joined: None if joined.exception() else joined.result().close())


class _Worker:
    def __init__(self, rank: int) -> None:
        self.rank, (self.pipe, theirs) = rank, Pipe()
        self.loaded: futures.Future[int] = futures.Future()
        with theirs:  # Not started by multiprocessing, which would run the caller's script again.
            self.process = subprocess.Popen(
                [*module_command(__name__), str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # NCCL logs there, and our own standard output may be JSON.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for rank 0.
            )

    def hear(self) -> StillframeError | None:
        """It speaks once it has loaded, and after that only of a failure."""
        try:
            news = self.pipe.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            return PackageError(f"The process of rank {self.rank} {how}")
        if isinstance(news, StillframeError):
            return news
        self.loaded.set_result(news)
        return None


def held_bytes(manifest: Manifest) -> int:
    """What this process holds on the language stage's device. On a GPU, that leaves out CUDA's and NCCL's own."""
    on_gpu = manifest.device == "cuda"
    return torch.cuda.memory_reserved(manifest.ordinal) if on_gpu else psutil.Process().memory_info().rss


def _serve(pipe: Connection, package: Package, rank: int, rendezvous: str, graphs: bool, threads: int) -> None:
    manifest, launch = package.manifest, None
    torch.set_num_threads(threads)
    steps = Collectives.of(manifest, rank, rendezvous).kernels(manifest.programs)
    executor = Executor(package, lambda _: TorchDevice(manifest.device, manifest.ordinal, graphs), steps)
    memory.trim()
    pipe.send(held_bytes(manifest))
    while True:
        while launch and not pipe.poll(CHECK_SECONDS):
            launch.ready()  # It raises a GPU's fault, which would leave the other ranks waiting.
        kind, size, inputs = pipe.recv()
        launch = executor.launch(executor.programs[kind][size], inputs)


def _main(pipe: Connection, parent: int) -> None:
    die_with_parent(parent)  # Not as a `preexec_fn`: a fork that runs Python can deadlock beside gloo's threads.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and a server must drain first.
    with contextlib.suppress(EOFError, ConnectionError):
        package, rank, *rest = pipe.recv()
        try:
            _serve(pipe, package, rank, *rest)
        except StillframeError as error:
            pipe.send(type(error)(f"Rank {rank}: {error}"))
        except Exception as error:
            time.sleep(CHECK_SECONDS)  # If another rank's death is the cause, rank 0 should hear of that first.
            pipe.send(PackageError(f"Rank {rank} failed with {type(error).__name__}: {error}"))
    os._exit(1)  # An orderly exit would wait for the other ranks.


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])), int(sys.argv[2]))
