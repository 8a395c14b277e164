"""A folder of the user's own camera frames, and the question that they ask about each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from compile.plan import Plan
from compile.settings import Prompt
from runtime.answers.choices import Question
from runtime.answers.deciding import decide
from runtime.errors import InputError, StillframeError
from runtime.inputs.listing import list_pictures
from runtime.inputs.messages import Message
from runtime.inputs.pictures import PictureSource, open_picture
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.scoring.job import Job, Scores


def list_frames(folder: str) -> list[Path]:
    """The pictures in a folder and below it, by name."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise StillframeError(f"frames={folder} is not a folder. Name one that holds your pictures.")
    found, _, unread = list_pictures(root)
    if unread:
        raise StillframeError(f"{unread[0]} Move it out of frames={folder}, or let this user read it.")
    if not found:
        raise StillframeError(f"frames={folder} holds no JPEG, PNG, WebP, BMP, TIFF or GIF picture. Name another.")
    return [root / name for name in found]


def spread(frames: Sequence[Path], most: int) -> list[Path]:
    """Evenly from first to last, as a camera's neighbouring frames are much alike."""
    return [frames[n] for n in np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)]


def rehearse(plan: Plan, frames: Sequence[Path]) -> None:
    """Makes each frame's request with no model, to find a damaged frame or a long prompt before the slow steps."""
    prompter = Prompter(Package.open(plan.package))

    for frame in frames:
        try:
            decide(prompter, score_nothing, *ask_about(frame, plan.settings.prompt))
        except InputError as error:
            raise InputError(str(error) if str(frame) in str(error) else f"Cannot ask about {frame}. {error}") from None


def score_nothing(job: Job) -> Scores:
    """Stands in for a model, where only the request matters."""
    return Scores([np.zeros(len(query.wanted or ())) for query in job.queries])


def ask_about(frame: PictureSource, prompt: Prompt) -> tuple[list[Message], list[Question]]:
    """The request that `Engine.choose` makes of this frame."""
    lead = [prompt.instruction] if prompt.instruction else []
    return [Message("user", (*lead, open_picture(frame)))], [Question(prompt.question or "", prompt.choices)]
