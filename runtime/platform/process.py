"""Process plumbing: a command's entry point, child processes, and resource limits."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence

from runtime.errors import StillframeError

_PR_SET_PDEATHSIG = 1

Main = Callable[[Sequence[str]], None]


def command(main: Main) -> Callable[..., None]:
    """Turns `main(arguments)` into a console script that reads `sys.argv` unless it is given arguments.

    An expected failure is printed as a message, with no traceback.
    """

    @functools.wraps(main)
    def run(arguments: Sequence[str] | None = None) -> None:
        try:
            main(sys.argv[1:] if arguments is None else arguments)
        except (StillframeError, OSError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    return run


def module_command(module: str) -> list[str]:
    """As `python -m`, with this process's import path: a runtime.py in the working folder would shadow ours."""
    run = f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {run}"]


def die_with_parent(pid: int | None = None) -> None:
    """Has Linux kill this process when its parent ends. Call it first. A child of `multiprocessing` needs no `pid`.

    To Linux the parent is the thread that started the child, so that thread must outlive it. Use the `spawn` or `fork`
    start method: under `forkserver` the parent is the fork server.
    """
    if pid is None:
        if (parent := multiprocessing.parent_process()) is None:
            raise RuntimeError("die_with_parent() is for a process that multiprocessing started")
        pid = parent.pid
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
    if prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != pid:  # The parent ended before the call, so no signal will come.
        signal.raise_signal(signal.SIGKILL)


def allow_many_files() -> None:
    """Raises the limit on open files. The usual 1,024 is too low for the sockets of a large batch and its queue."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
