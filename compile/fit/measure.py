"""Runs the trial package as each rung's own would run: for its rate, and for its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compile.bench.load import repeat
from compile.fit.ladder import Rung, Size
from compile.frames import ask_about
from compile.pictures import draw_picture, encode_jpeg
from compile.settings import Prompt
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

        def ask(n: int) -> dict[str, float]:
            self.ask(rung, self.jpegs[n % len(self.jpegs)])
            return {}

        ask(0)  # The first at a new size builds its position tables.
        run = repeat(ask, seconds, THREADS, MIN_REQUESTS + 1)
        counted = run.requests - 1  # From the first answer on.
        return Rate(counted, counted / run.qps, read_sensors(self.root) if is_jetson(self.root) else None)


def camera_jpegs(camera: Size, frames: Sequence[Path]) -> list[bytes]:
    """What the camera would send: a few of the user's frames, or drawn pictures."""

    def encode(frame: Path | None, seed: int) -> bytes:
        picture = open_picture(frame) if frame else draw_picture(*camera, seed)
        if frame and picture.size == camera and (data := frame.read_bytes()).startswith(b"\xff\xd8"):
            return data
        return encode_jpeg(picture.resize(camera))

    return [encode(frame, seed) for seed, frame in enumerate(frames[:_JPEGS] or [None] * _JPEGS)]
