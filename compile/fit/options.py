"""Reads fit's own keys, and leaves the rest to the compiler."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from compile.config.overrides import read_settings
from compile.config.settings import PromptSettings, Settings
from compile.fit.clip import extract_frames
from compile.verify.probes import list_frames
from runtime.errors import StillframeError
from runtime.media.pictures import open_picture

KEYS = {
    "qps": ("", "the requests a second to sustain; required"),
    "headroom": ("15%", "how far the measured rate may fall, as the board heats, and still reach qps"),
    "duration": ("60", "the seconds of the run that confirms a budget; every budget first gets a sixth of that"),
    "clip": ("", "a recording from your fixed camera, in place of frames=: key frames are then compared too"),
    "clip_seconds": ("60", "how much of the clip to use, from its start"),
    "plot": ("fit.png", "where the plot goes, with frames= or clip=: a .png, .svg or .pdf file"),
}
STOCK_QUESTION = "Is the door open?"


@dataclass(frozen=True)
class Options:
    qps: float
    headroom: float
    duration: float
    plot: Path | None
    frames: list[Path]
    arguments: list[str]
    """The compiler's arguments, with the camera's size added if that came from the frames."""
    settings: Settings
    times: dict[Path, float] = field(default_factory=dict)
    """Each frame's time, if they came from a clip."""

    @property
    def needed(self) -> float:
        """The rate that a budget must show."""
        return self.qps / (1 - self.headroom)

    @property
    def camera(self) -> tuple[int, int]:
        """All cameras share one budget, so the largest is the slowest."""
        return max(self.settings.shapes.images, key=math.prod)

    @property
    def prompt(self) -> PromptSettings:
        prompt = self.settings.prompt
        return msgspec.structs.replace(prompt, question=prompt.question or STOCK_QUESTION)

    def command(self, budget: str | None, keyed: bool = False) -> str:
        """The command that builds this budget. With None, the budget stays as the user gave it."""
        arguments = self.arguments
        if self.times:  # The clip has decided whether to have key frames.
            cameras = [f"shapes.cameras={self.settings.shapes.cameras or 1}"] * keyed
            arguments = [*(a for a in arguments if _key(a) != "shapes.cameras"), *cameras]
        if budget:
            arguments = [*(a for a in arguments if _key(a) != "shapes.max_pixels"), f"shapes.max_pixels={budget}"]
        return shlex.join(["python", "-m", "compile", *arguments])


def read_options(arguments: Sequence[str], folder: Path) -> Options:
    """Finds every mistake that can be found before the build, a damaged frame included. A clip's go in `folder`."""
    given = {_key(argument): argument.partition("=")[2] for argument in arguments}
    own = {key: given.get(key, default) for key, (default, _) in KEYS.items()}
    kept = [argument for argument in arguments if _key(argument) not in KEYS]
    settings = read_settings(kept)
    if settings.tensor_parallel > 1:
        raise StillframeError("fit sizes a model for one device. Leave tensor_parallel out.")
    if not own["qps"]:
        raise StillframeError("fit needs the rate to sustain, such as qps=2. --help lists the keys.")
    qps, duration = _positive("qps", own["qps"], "qps=2"), _positive("duration", own["duration"], "duration=60")
    headroom = _number(own["headroom"].removesuffix("%")) / (100 if own["headroom"].endswith("%") else 1)
    if not 0 <= headroom < 1:
        raise StillframeError(f"headroom cannot be {own['headroom']!r}. Give a share below 100%, such as 15% or 0.15.")
    if "clip" in given:
        _check_clip(own["clip"], settings)
        plot, seconds = check_plot(own["plot"]), _positive("clip_seconds", own["clip_seconds"], "clip_seconds=60")
        times, size = extract_frames(Path(own["clip"]).expanduser(), qps, seconds, folder)
        kept += ["shapes.images=[{}x{}]".format(*size)] * ("shapes.images" not in given)
        return Options(qps, headroom, duration, plot, list(times), kept, read_settings(kept), times)
    if "clip_seconds" in given:
        raise StillframeError("clip_seconds is the part of a clip to use. Add clip=FILE, or leave it out.")
    if not settings.frames:
        if "plot" in given:
            raise StillframeError("plot shows how answers change, so it needs your pictures. Add frames= or clip=.")
        return Options(qps, headroom, duration, None, [], kept, settings)

    if Path(settings.frames).expanduser().is_file():
        raise StillframeError(f"frames={settings.frames} is not a folder. For a video, use clip={settings.frames}.")
    plot, frames = check_plot(own["plot"]), list_frames(settings.frames)
    # An earlier run's plot may lie among the frames.
    frames = [frame for frame in frames if frame.resolve() != plot.resolve()] or frames
    sizes = Counter(open_picture(frame).size for frame in frames)
    if "shapes.images" not in given:
        kept.append("shapes.images=[{}x{}]".format(*max(sizes, key=lambda size: (sizes[size], math.prod(size)))))
    return Options(qps, headroom, duration, plot, frames, kept, read_settings(kept))


def _check_clip(clip: str, settings: Settings) -> None:
    if not clip or settings.frames:
        raise StillframeError("clip takes a video file, in place of frames. Give one of the two.")
    if not settings.prompt.question:
        raise StillframeError("clip needs a question to ask about it: prompt.question='Is the door open?'")
    if "tensorrt" in settings.backends.values():
        raise StillframeError("A clip compares key frames, which tensorrt cannot keep. Use backend=auto, or frames=.")


def _key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _positive(key: str, text: str, example: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise StillframeError(f"{key} cannot be {text!r}. Give a number above 0, such as {example}.")
    return float(text)


def check_plot(text: str) -> Path:
    """Where a plot will go. A mistake shows now, and not after a long run."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise StillframeError(f"The plot cannot be {text!r}. Name a .png, .svg or .pdf file.")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise StillframeError(f"{text} cannot be written. Name a file in a folder that exists and is yours.")
    return path
