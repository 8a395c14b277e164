"""Asks every variant of a question about every labelled frame."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from compile.evaluate.labels import Frame
from runtime.camera.console import Progress
from runtime.errors import InputError
from runtime.frontend.choices import Question
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import picture_messages
from runtime.frontend.results import Answer
from runtime.media import processor_of
from runtime.media.pictures import PixelBudget, open_picture
from runtime.media.regions import crop
from runtime.package.folder import Package

_IN_FLIGHT = 2  # One frame is decoded while another is on the device.


@dataclass(frozen=True)
class Answers:
    model: str
    frames: list[Frame]
    """Those that could be read."""
    damaged: list[Frame]
    probabilities: np.ndarray  # [variants, frames, choices]
    mass: np.ndarray  # [variants, frames]
    image_tokens: np.ndarray  # [variants, frames]


def answer_all(
    folder: str, frames: Sequence[Frame], variants: Sequence[Question], instruction: str | None, progress: Progress
) -> Answers:
    """Each frame is decoded once. Variants that follow one another with the same region and size share a pass."""
    package = Package.open(folder)
    model = package.manifest.model
    if not (processor := processor_of(model)).placeholders:
        raise InputError(f"{model.title} reads text alone. Build a vision model to evaluate.")
    # Before the slow load, as this refuses a size that the package does not take.
    processors = {each.max_pixels: processor.within(each.max_pixels) for each in variants if each.max_pixels}
    pixels = PixelBudget()

    def answer(frontend: Frontend, frame: Frame) -> list[tuple[Answer, int]] | InputError:
        row = []
        with pixels.share() as reserve:
            try:
                picture = open_picture(frame.path, reserve)
                for (region, size), asked in itertools.groupby(variants, lambda each: (each.region, each.max_pixels)):
                    answers, _ = frontend.decide(picture_messages(picture, instruction), list(asked))
                    tokens = sum(processors.get(size or 0, processor).tile_tokens(*crop(picture, region).size))
                    row += [(answer, tokens) for answer in answers]
            except InputError as error:
                if error.param != "image":  # The questions are at fault, so no other frame would do better.
                    raise
                return InputError(str(error) if str(frame.path) in str(error) else f"{frame.name}: {error}")
        return row

    read, damaged, rows = [], [], []
    with contextlib.ExitStack() as stack:
        frontend = Frontend(package)
        workers = ThreadPoolExecutor(_IN_FLIGHT)
        stack.callback(workers.shutdown, cancel_futures=True)
        stack.callback(frontend.core.close, abort=True)
        stack.callback(progress.finish)
        progress.start(True, len(frames))
        for frame, row in zip(frames, workers.map(functools.partial(answer, frontend), frames), strict=True):
            if isinstance(row, InputError):
                damaged.append(frame)
                progress.log(f"warning: {row}")
            else:
                read.append(frame)
                rows.append(row)
            progress.advance()
    if not rows:
        raise InputError("None of the frames could be read. See the warnings above.")
    columns = list(zip(*rows, strict=True))
    return Answers(
        model.title,
        read,
        damaged,
        np.array([[list(answer.probabilities.values()) for answer, _ in column] for column in columns]),
        np.array([[answer.mass for answer, _ in column] for column in columns]),
        np.array([[tokens for _, tokens in column] for column in columns]),
    )
