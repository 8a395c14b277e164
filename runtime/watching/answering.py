"""Takes frames to the engine: the newest of a live source, and all of any other, in order."""

import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import Image

from runtime.answers.results import Answer
from runtime.errors import InputError
from runtime.inputs.budget import PixelBudget
from runtime.watching.frames import Damage, Frame, Source
from runtime.watching.handover import Handover, part

Ask = Callable[[Image.Image], dict[str, Answer]]

# One frame is on the device, one stands ready, and one is being decoded and resized.
_IN_FLIGHT = 3


@dataclass(frozen=True)
class Sighting:
    """A frame's answers, without its pixels."""

    number: int
    place: dict[str, str | float]
    time: float
    latency: float
    answers: dict[str, Answer]


class Answering:
    """A live source is read from now on, so that nothing stale piles up while the package loads."""

    def __init__(self, source: Source, stop: threading.Event) -> None:
        self._source, self._stop = source, stop
        self._pixels, self._closed = PixelBudget(), False
        self._newest: Handover[Frame | Damage] | None = None
        if source.live:
            # In two steps, so that a slow decoder skips frames too, and never leaves them waiting in the pipe.
            self._newest = self._keep_newest(map(_decoded, self._keep_newest(source.frames)))

    def results(self, ask: Ask) -> Generator[Sighting | Damage, None, None]:
        if self._newest:
            # One at a time: a second would grow old while it waited for the device.
            yield from (self._answer(frame, ask) for frame in self._newest)
            return
        with ThreadPoolExecutor(_IN_FLIGHT, "stillframe-frame") as workers:
            started = (workers.submit(self._answer, frame, ask) for frame in self._source.frames)
            # One more is with this thread, and one with the handover's.
            futures = Handover(started, self._stop, _IN_FLIGHT - 2)
            try:
                yield from (future.result() for future in futures)
            finally:
                self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            part(self._stop)

    def _keep_newest(self, frames: Iterable[Frame | Damage]) -> Handover[Frame | Damage]:
        """Damage is the newest too, or a run of it would hold the source back."""
        return Handover(iter(frames), self._stop, replaces=lambda _: True)

    def _answer(self, frame: Frame | Damage, ask: Ask) -> Sighting | Damage:
        if isinstance(frame, Damage):
            return frame
        with self._pixels.share() as reserve:
            try:
                answers = ask(frame.open(reserve))
            except InputError as error:
                if error.param != "image":  # The questions are at fault, so no other frame would do better.
                    raise
                return _damage(frame, error)
        return Sighting(frame.number, frame.place, frame.time, max(0.0, time.time() - frame.time), answers)


def _decoded(frame: Frame | Damage) -> Frame | Damage:
    if isinstance(frame, Damage) or callable(frame.content):
        return frame
    try:
        picture = frame.open()
    except InputError as error:
        return _damage(frame, error)
    return dataclasses.replace(frame, content=lambda: picture)


def _damage(frame: Frame, error: InputError) -> Damage:
    name = str(frame.place.get("file", f"Frame {frame.number}"))
    return Damage(str(error) if name in str(error) else f"{name}: {error}")
