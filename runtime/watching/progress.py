"""Progress and notices, on standard error."""

import contextlib
import datetime
import math
import sys
import threading
import time
from collections.abc import Iterator

_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    """A terminal gets one line that is redrawn, and a log gets a new one now and then. Any thread may `say`."""

    def __init__(self) -> None:
        self.answered = self.damaged = 0
        self._done = 0
        self._total: int | None = None
        self._counting = False
        self._terminal = sys.stderr.isatty()
        self._lock = threading.RLock()
        self._start, self._shown = time.monotonic(), -math.inf
        self._line = ""

    def start(self, counting: bool, total: int | None) -> None:
        self._counting, self._total, self._start = counting, total, time.monotonic()

    def say(self, message: str) -> None:
        with self.aside():
            self._write(f"{message}\n")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Takes the line away while something else is written."""
        with self._lock:
            line = self._line
            self._draw("")
            yield
            self._draw(line)

    def advance(self, frames: int = 1) -> None:
        self._done += frames
        now = time.monotonic()
        if not self._counting or now - self._shown < (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS):
            return
        self._shown, rate = now, self._rate(self._done)
        text = f"Frame {self._done:,}, {rate:.1f} a second"
        if self._total and 0 < self._done <= self._total:
            left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
            text = f"Frame {self._done:,} of {self._total:,} ({self._done / self._total:.0%}), {rate:.1f} a second"
            text += f", {left} left"
        (self._draw if self._terminal else self.say)(text)

    def finish(self) -> None:
        self._draw("")
        if self.answered:
            frames = "1 frame" if self.answered == 1 else f"{self.answered:,} frames"
            self.say(f"Answered {frames}, {self._rate(self.answered):.1f} a second.")

    def _rate(self, frames: int) -> float:
        return frames / max(time.monotonic() - self._start, 1e-6)

    def _draw(self, line: str) -> None:
        with self._lock:
            if line or self._line:
                self._write(f"\r\x1b[K{line}")
            self._line = line

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The answers matter more than a log that has gone.
            print(text, end="", file=sys.stderr, flush=True)
