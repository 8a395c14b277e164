"""Reads a pipe in a way that can be stopped."""

import os
import select
import threading
from typing import IO

from runtime.watching.handover import POLL_SECONDS


class Pipe:
    """It bypasses Python's buffer: a thread that waits in that holds a lock, which aborts the interpreter's exit."""

    def __init__(self, file: IO[bytes], stop: threading.Event) -> None:
        self._file, self._stop = file, stop
        self._peeked = b""

    def peek(self, size: int) -> bytes:
        """The first bytes, which `read` gives again."""
        while len(self._peeked) < size and (more := self._receive(size - len(self._peeked))):
            self._peeked += more
        return self._peeked

    def read(self, size: int) -> bytes:
        """Whatever has come, and nothing at the end or after `stop`."""
        data, self._peeked = self._peeked[:size], self._peeked[size:]
        return data or self._receive(size)

    def _receive(self, size: int) -> bytes:
        while not self._stop.is_set():
            if select.select([self._file], [], [], POLL_SECONDS)[0]:
                return os.read(self._file.fileno(), size)
        return b""
