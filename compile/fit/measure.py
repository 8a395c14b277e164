"""Runs the trial package as each rung's own would run: for its rate, and for its answers."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compile.fit.ladder import Rung, Size
from compile.frames import ask_about, encode_jpeg
from compile.settings import Prompt
from compile.verify.probes import draw_picture
from runtime.answers.results import Answer, Usage
from runtime.board.kernel_files import ROOT
from runtime.board.sensors import Sensors, read_sensors
from runtime.board.system import is_jetson
from runtime.inputs.pictures import PictureSource, open_picture
from runtime.responder import Responder

# One decodes its frame while the device works on the other's.
THREADS = 2
MIN_REQUESTS = 4
_JPEGS = 8


@dataclass(frozen=True)
class Rate:
    requests: int
    seconds: float
    sensors: Sensors | None = None
    """A Jetson's, as the run ended."""

    @property
    def qps(self) -> float:
        return self.requests / self.seconds


@dataclass(frozen=True)
class Meter:
    """Takes one rung at a time, as they share the responder's prompter."""

    responder: Responder
    prompt: Prompt
    jpegs: Sequence[bytes]
    root: Path = ROOT

    def ask(self, rung: Rung, picture: PictureSource) -> tuple[Answer, Usage]:
        self.responder.prompter.layout = rung.layout
        (answer,), usage = self.responder.decide(*ask_about(picture, self.prompt))
        return answer, usage

    def rate(self, rung: Rung, seconds: float) -> Rate:
        """From JPEG bytes to answer."""
        counted = sustain(lambda n: self.ask(rung, self.jpegs[n % len(self.jpegs)]), seconds)
        return Rate(*counted, read_sensors(self.root) if is_jetson(self.root) else None)


def sustain(
    ask: Callable[[int], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> tuple[int, float]:
    """Keeps requests under way. Returns how many were answered, and in how long, once each thread had warmed up."""
    numbers, ends, stop = itertools.count(), list[float](), threading.Event()

    def work() -> None:
        try:
            while not stop.is_set():
                number = next(numbers)
                if number >= THREADS + MIN_REQUESTS and ends[-1] - ends[THREADS - 1] >= seconds:
                    return
                ask(number)
                ends.append(clock())
        finally:
            stop.set()

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(THREADS)]:
                worker.result()
        finally:
            stop.set()
    ends.sort()
    return len(ends) - THREADS, ends[-1] - ends[THREADS - 1]


def camera_jpegs(camera: Size, frames: Sequence[Path]) -> list[bytes]:
    """What the camera would send: a few of the user's frames, or drawn pictures."""

    def encode(frame: Path | None, seed: int) -> bytes:
        picture = open_picture(frame) if frame else draw_picture(*camera, seed)
        if frame and picture.size == camera and (data := frame.read_bytes()).startswith(b"\xff\xd8"):
            return data
        return encode_jpeg(picture.resize(camera))

    return [encode(frame, seed) for seed, frame in enumerate(frames[:_JPEGS] or [None] * _JPEGS)]
