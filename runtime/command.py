"""How commands start each other, and how they end: an expected failure becomes a message and an exit status."""

import contextlib
import functools
import resource
import sys
from collections.abc import Callable, Sequence

from runtime.errors import StillframeError

Main = Callable[[Sequence[str]], None]


def command(main: Main) -> Callable[..., None]:
    """Turns `main(arguments)` into a console script that reads `sys.argv` unless it is given arguments."""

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


def allow_many_files() -> None:
    """The usual limit of 1,024 is too low for the sockets of a large batch and its queue."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
