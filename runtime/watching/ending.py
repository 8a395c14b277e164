"""Ends the loop in good order on SIGTERM, and when nothing reads its output any more."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator

from runtime.watching.handover import POLL_SECONDS


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def ending() -> Iterator[threading.Event]:
    """Yields the event that tells every thread to stop."""
    stop = threading.Event()
    previous = signal.signal(signal.SIGTERM, _terminate)
    threading.Thread(target=_watch_output, args=(stop,), name="stillframe-output", daemon=True).start()
    try:
        yield stop
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python's last flush fails as well.
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)  # systemd takes that for a clean stop, and a script for an unfinished run.
    finally:
        stop.set()
        signal.signal(signal.SIGTERM, previous)


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise _Terminated


def _watch_output(stop: threading.Event) -> None:
    """A write would tell too, but with `--changes`, or a camera that is down, the next may never come."""
    output = select.poll()
    try:
        output.register(sys.stdout, select.POLLERR)
    except (OSError, ValueError):  # It is not a file.
        return
    while not stop.wait(POLL_SECONDS):
        if output.poll(0):
            stop.set()
