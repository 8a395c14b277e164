"""Takes frames to the engine: only the newest of a live source, and every one, in order, of any other."""

import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from runtime.camera.frames import Damage, Frame, Prefetcher, Source, stop_and_join
from runtime.core.protocol import Camera
from runtime.errors import InputError
from runtime.frontend.results import Answer
from runtime.media.pictures import PixelBudget

Ask = Callable[..., dict[str, Answer]]
"""Takes a picture, and its `Camera` if there are key frames."""

# One frame is on the device, one stands ready, and one is being decoded and resized.
_IN_FLIGHT = 3


@dataclass(frozen=True)
class FrameResult:
    """A frame's answers, without its pixels."""

    number: int
    location: dict[str, str | float]
    time: float
    latency: float
    answers: dict[str, Answer]


class FramePipeline:
    """Answers a source's frames. A live one is drained from now on, so no stale frames queue up during loading."""

    def __init__(self, source: Source, stop: threading.Event) -> None:
        self._source, self._stop = source, stop
        self._pixels, self._closed = PixelBudget(), False
        self._newest: Prefetcher[Frame | Damage] | None = None
        if source.live:
            # In two steps, so that a slow decoder skips frames too, and never leaves them waiting in the pipe.
            self._newest = self._keep_newest(map(_decoded, self._keep_newest(source.frames)))

    def results(self, ask: Ask, keyed: bool = False) -> Generator[FrameResult | Damage, None, None]:
        """Calls `ask` on each frame that is to be answered, and yields the results in the source's order.

        With key frames an answer depends on the frames before it, so they also reach the engine in order.
        """
        if self._newest:
            # One at a time: a second would grow old while it waited for the device.
            yield from (self._answer(frame, ask, keyed) for frame in self._newest)
            return
        with ThreadPoolExecutor(1 if keyed else _IN_FLIGHT, "stillframe-frame") as workers:
            started = (workers.submit(self._answer, frame, ask, keyed) for frame in self._source.frames)
            # Beside the queue, this thread holds one frame, and the prefetcher's thread another.
            futures = Prefetcher(started, self._stop, _IN_FLIGHT - 2)
            try:
                yield from (future.result() for future in futures)
            finally:
                self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            stop_and_join(self._stop)

    def _keep_newest(self, frames: Iterable[Frame | Damage]) -> Prefetcher[Frame | Damage]:
        """Damage replaces what is queued too, or a run of it would block the source."""
        return Prefetcher(iter(frames), self._stop, replaces=lambda _: True)

    def _answer(self, frame: Frame | Damage, ask: Ask, keyed: bool) -> FrameResult | Damage:
        if isinstance(frame, Damage):
            return frame
        with self._pixels.share() as reserve:
            try:
                picture = frame.open(reserve)
                answers = ask(picture, Camera("watch", self._source.seconds(frame))) if keyed else ask(picture)
            except InputError as error:
                if error.param != "image":  # The questions are at fault, so no other frame would do better.
                    raise
                return damage_of(frame, error)
        return FrameResult(frame.number, frame.location, frame.time, max(0.0, time.time() - frame.time), answers)


def _decoded(frame: Frame | Damage) -> Frame | Damage:
    if isinstance(frame, Damage) or callable(frame.content):
        return frame
    try:
        picture = frame.open()
    except InputError as error:
        return damage_of(frame, error)
    return dataclasses.replace(frame, content=lambda: picture)


def damage_of(frame: Frame, error: Exception) -> Damage:
    name = str(frame.location.get("file", f"Frame {frame.number}"))
    return Damage(str(error) if name in str(error) else f"{name}: {error}")
