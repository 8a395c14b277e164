"""Runs a build's steps in child processes, whose memory is given back when they end."""

import errno
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from runtime.errors import StillframeError

Result = TypeVar("Result")


class StepError(StillframeError):
    """A step that failed for a reason other than the user's input: a library's error, or a killed process."""


class DiskError(StillframeError):
    """A full disk, which no other backend would get around."""


class CrashError(StepError):
    """A process that died. Every step in its pool fails with it, whichever was the cause."""


class Children:
    """Makes pools of processes whose output goes to one log."""

    def __init__(self, log: Path) -> None:
        self.log = log

    @contextmanager
    def pool(self, size: int = 1) -> Iterator[Executor]:
        with ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _begin, (self.log,)) as pool:
            try:
                yield pool
            except BaseException:
                for worker in list(pool._processes.values()):
                    _kill(cast(int, worker.pid))
                raise

    def submit(self, pool: Executor, step: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        try:
            return pool.submit(_attempt, step, *arguments)
        except BrokenProcessPool as error:
            failed: Future[Result] = Future()
            failed.set_exception(error)
            return failed

    def result(self, future: "Future[Result]") -> Result:
        try:
            return future.result()
        except BrokenProcessPool:
            raise CrashError(
                f"A build process crashed or was killed, most often for lack of memory (see {self.log}). "
                "Stop other programs, or try jobs=1 or a smaller shapes.max_pixels."
            ) from None
        except StepError as error:
            raise StepError(f"{error} (see {self.log})") from None

    def run(self, pool: Executor, step: Callable[..., Result], *arguments: Any) -> Result:
        return self.result(self.submit(pool, step, *arguments))

    def alone(self, step: Callable[..., Result], *arguments: Any) -> Result:
        """Runs one step in a process of its own."""
        with self.pool() as pool:
            return self.run(pool, step, *arguments)


def _begin(log: Path) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and ends its children.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill(os.getpid())


def _kill(pid: int) -> None:
    """Ends a process, and the compilers that it has started."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):  # It may have just ended by itself.
                process.kill()


def _attempt(step: Callable[..., Result], *arguments: Any) -> Result:
    """A library's exception may not survive pickling, or may import torch when the parent unpickles it."""
    try:
        return step(*arguments)
    except StillframeError:
        raise
    except (Exception, SystemExit) as error:
        # safetensors and compilers report a full disk in errors of their own.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise DiskError(f"A disk is full: {error}. Free some, or set output or TMPDIR to another.") from None
        traceback.print_exc()
        summary = next((line for line in str(error).splitlines() if line.strip()), "")
        raise StepError(f"{type(error).__name__}: {summary[:300]}") from None
