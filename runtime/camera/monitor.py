"""One camera of a site: its newest frame, its answers, its alerts and its health."""

import dataclasses
import io
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from runtime.camera import reconnecting
from runtime.camera.alerts import Alert
from runtime.camera.answering import FrameResult, damage_of
from runtime.camera.events import Event, EventFolder
from runtime.camera.frames import POLL_SECONDS, Damage, Frame, Prefetcher, iso_time
from runtime.camera.reconnecting import Owner
from runtime.camera.site_file import CameraConfig, placed
from runtime.camera.sources import open_source
from runtime.core.protocol import Camera
from runtime.errors import InputError, StillframeError
from runtime.frontend.choices import group_by_view
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import picture_messages
from runtime.frontend.results import Answer

_JPEG_QUALITY = 85
_POSITION_ROUNDING = 0.001


@dataclass(frozen=True)
class CameraResult(FrameResult):
    camera: str
    alerts: dict[str, bool]
    """Whether each is active, after this frame."""
    events: list[Event]


class Monitor:
    """`results` runs on the camera's own thread. Any other may call `describe` and `jpeg`."""

    def __init__(
        self, config: CameraConfig, folder: EventFolder, stop: threading.Event, log: Callable[[str], None]
    ) -> None:
        """Checks the source, and does not read it yet."""
        self.config, self._folder, self._stop = config, folder, stop
        self.log: Callable[[str], None] = lambda message: log(f"{config.name}: {message}")
        self._interval = 1 / config.rate if config.rate else 0.0
        with placed(config.place):
            owner = Owner(stop, self.log, self._lose, self._interval, lambda: self._due)
            self.source = open_source(config.source, config.live, config.size, owner)
        self.state = "starting"
        self.incomplete = False
        """Whether its source failed for good, or is a recording with a part that could not be answered."""
        self._problem: str | None = None
        self._lost_at = self._due = -math.inf
        self._lock = threading.RLock()
        self._frame: Frame | None = None
        self._answers: dict[str, Answer] = {}
        self._jpeg: bytes | None = None
        self._keyed: set[str] = set()
        # A recording is played from its start, so an earlier run's alerts do not carry over.
        self._alerts = {
            name: Alert(rule, self.source.live and folder.is_active(config.name, name, rule.choice))
            for name, asked in config.questions.items()
            if (rule := asked.rule)
        }

    def take_key_frames(self, room: int) -> int:
        """Gives one to each of its regions and sizes, in order, as far as the room goes. Returns what is left."""
        names = list(self.config.questions)
        views = list(group_by_view([asked.question for asked in self.config.questions.values()]).values())
        self._keyed = {names[index] for members in views[:room] for index in members}
        return max(0, room - len(views))

    def connect(self, show: Callable[..., None]) -> None:
        """A live source is drained from now on. `show` hears of each change, as `Broker.show` does."""
        self._show, live = show, self.source.live
        frames = self.source.frames if live else self._thinned(self.source.frames)
        self._frames = Prefetcher(frames, self._stop, replaces=lambda _: live)

    def results(self, frontend: Frontend, turns: Executor) -> Iterator[CameraResult]:
        """A camera asks `turns` for one at a time, and only when it has a frame, so a lost one delays no other."""
        self._answered_at, quiet = time.monotonic(), False
        while self._wait_for_frame() and (outcome := turns.submit(self._answer, frontend).result()):
            if isinstance(outcome, Damage):
                if not quiet:
                    self.log(f"warning: {outcome.message}")
                quiet = self.source.live  # A camera may send nothing else for days.
                self.incomplete |= not self.source.live
            else:
                yield self._record(*outcome)
                self._answered_at, quiet = time.monotonic(), False

    def end(self, problem: str | None) -> None:
        self._set_state("ended", problem)
        if problem:
            self.incomplete = True
            self.log(f"error: {problem}")
        elif self.source.live:
            self.log("Its source has ended.")

    def describe(self) -> dict[str, Any]:
        with self._lock:
            frame, answers = self._frame, {}
            for name, answer in self._answers.items():
                assert frame
                question, alert = self.config.questions[name].question, self._alerts.get(name)
                answers[name] = {
                    "ask": question.text,
                    "region": question.region,
                    **dataclasses.asdict(answer),
                    "time": iso_time(frame.time),
                    "alert": alert and alert.active,
                }
            return {
                "name": self.config.name,
                "state": self.state,
                "problem": self._problem,
                "time": frame and iso_time(frame.time),
                "age": frame and round(time.monotonic() - frame.arrival, 3),
                "answers": answers,
                "events": self._folder.recent(self.config.name),
            }

    def jpeg(self) -> bytes | None:
        """The frame that was answered last. It is encoded only if somebody asks."""
        with self._lock:
            if self._frame and not self._jpeg:
                try:
                    self._frame.open().save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
                except (InputError, OSError):  # Its file has gone since, or it is too wide for a JPEG.
                    return None
                self._jpeg = file.getvalue()
            return self._jpeg

    def _thinned(self, frames: Iterator[Frame | Damage]) -> Iterator[Frame | Damage]:
        """A video's first frame in each interval of its own time."""
        last = None
        for frame in frames:
            if isinstance(frame, Frame) and self._interval and "position" in frame.location:
                if last == (slot := (self.source.seconds(frame) + _POSITION_ROUNDING) // self._interval):
                    continue
                last = slot
            yield frame

    def _wait_for_frame(self) -> bool:
        """A source reports its own outages, but not that it is connected and yields nothing that can be answered."""
        if self.source.live:
            self._stop.wait(max(0, self._due - time.monotonic()))
        patience, ready = 2 * (reconnecting.SILENCE_SECONDS + self._interval), False
        while not ready:
            ready = self._frames.ready(POLL_SECONDS)
            if self.source.live and self.state != "lost" and time.monotonic() - self._answered_at > patience:
                self._lose(f"No frame could be answered for {patience:g} s. Check the camera.")
        return not self._stop.is_set()

    def _answer(self, frontend: Frontend) -> tuple[Frame, dict[str, Answer]] | Damage | None:
        """The frame is taken only now that the turn has come, so it is the newest."""
        if not isinstance(frame := next(self._frames, None), Frame):
            return frame
        self._due = max(self._due, frame.arrival) + self._interval
        # An HTTP client may name a camera of its own alike.
        camera = Camera(f"site/{self.config.name}", self.source.seconds(frame, self._interval), priority=True)
        asked = self.config.questions
        answers: dict[str, Answer] = {}
        try:
            messages = picture_messages(frame.open(), self.config.instruction)
            for keyed in (True, False):
                if names := [name for name in asked if (name in self._keyed) == keyed]:
                    questions = [asked[name].question for name in names]
                    given, _ = frontend.decide(messages, questions, camera=camera if keyed else None)
                    answers.update(zip(names, given, strict=True))
        except StillframeError as error:
            if not frontend.core.healthy:  # Otherwise the engine goes on, and the next frame may do better.
                raise
            return damage_of(frame, error)
        return frame, {name: answers[name] for name in asked}

    def _record(self, frame: Frame, answers: dict[str, Answer]) -> CameraResult:
        latency, events = max(0.0, time.time() - frame.time), []
        with self._lock:
            interrupted = self._frame and self._lost_at > self._frame.arrival
            self._frame, self._answers, self._jpeg = frame, answers, None
            for name, alert in self._alerts.items():
                if interrupted:
                    alert.interrupt()
                probability = answers[name].probabilities[alert.rule.choice]
                if alert.update(probability, self.source.seconds(frame, self._interval)):
                    events.append(self._raise_event(name, alert, probability, frame))
            if frame.arrival > self._lost_at:
                self._set_state("online", None)
            else:  # The camera was lost while this frame was being answered.
                self._set_state(self.state, self._problem)
        return CameraResult(
            frame.number, frame.location, frame.time, latency, answers, self.config.name, self._active(), events
        )

    def _raise_event(self, question: str, alert: Alert, probability: float, frame: Frame) -> Event:
        state, choice = "start" if alert.active else "end", alert.rule.choice
        self.log(f"The alert {question} {state}s, with {choice} at {probability:.2f}.")
        fields = {"camera": self.config.name, "question": question, "state": state, "choice": choice}
        more = {"probability": probability, "time": iso_time(frame.time), **frame.location}
        return self._folder.add(fields | more, self.jpeg())

    def _lose(self, message: str) -> None:
        with self._lock:
            self._lost_at = time.monotonic()
            self._set_state("lost", message)
        self.log(message)

    def _set_state(self, state: str, problem: str | None) -> None:
        with self._lock:
            self.state, self._problem = state, problem
            self._show(self.config.name, state == "online", self._answers, self._active())

    def _active(self) -> dict[str, bool]:
        return {name: alert.active for name, alert in self._alerts.items()}
