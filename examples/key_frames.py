"""Measures what key frames cost in answers, on SmolVLM-500M's trained weights and real fixed cameras' clips.

    python examples/key_frames.py FOLDER [--scene bottles]

Things of three sizes are pasted in and taken out again, and the light fades. Four ways then answer the same questions
about two frames a second. FOLDER holds the clips, whose sources are in docs/key-frames.md. The package and the answers
are kept there too, so delete a way's answers to ask again.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw
from skimage import data

from runtime.core.protocol import Camera
from runtime.frontend.choices import Question
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import Message

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
RATE, FADE, NOISE = 2, 0.25, 3
# SmolVLM reads nothing smaller than a tile, and enlarges a smaller picture. So that one has its own detail, and is
# credited with the cost that its area would have in a model that could read it as it is.
TILE, SMALL = 512, 340
THINGS = ("red ball", "horse", "cat")
QUESTIONS = [
    *(f"Is there a {thing} in the picture?" for thing in THINGS),
    "Are there more than five people in the picture?",
    "Is there a van in the picture?",
]


class Scene(NamedTuple):
    clip: str
    frames: list[int]
    """Of the clip, half a second apart."""
    stays: list[int]
    """For how many frames each thing stays away, and then stays."""
    seed: int
    """Of the things' places, which are new at each arrival."""
    ground: int = 280
    """They stand below this row of pixels."""

    @property
    def turns(self) -> np.ndarray:
        """int [frames, things]: how many times each has arrived or left."""
        return np.arange(len(self.frames))[:, None] // self.stays


SQUARE, ROOM, BOTTLES = "vtest.avi", "one-by-one-person-detection.mp4", "bottle-detection.mp4"
# Choose no settings on the first two. A short stretch is played forwards, and then other frames of it backwards.
SCENES = {
    "square": Scene(SQUARE, [*range(0, 795, 5)], [9, 10, 11], 5),
    "bottles": Scene(BOTTLES, [*range(4, 1189, 15), *range(1181, 0, -15)], [9, 11, 10], 7, ground=180),
    "bottles-tuning": Scene(BOTTLES, [*range(0, 1189, 15), *range(1177, 0, -15)], [10, 9, 11], 6, ground=180),
    "square-tuning-1": Scene(SQUARE, [*range(4, 420, 5), *range(416, 0, -5)], [8, 11, 9], 1),
    "square-tuning-2": Scene(SQUARE, [*range(424, 795, 5), *range(791, 420, -5)], [7, 12, 13], 2),
    "square-tuning-3": Scene(SQUARE, [*range(3, 795, 5)], [11, 9, 10], 3),
    "room-tuning-1": Scene(ROOM, [*range(3, 795, 5)], [11, 9, 10], 3),
    "room-tuning-2": Scene(ROOM, [*range(798, 1394, 5)], [10, 11, 8], 4),
}


def draw_things() -> list[Image.Image]:
    """40, 80 and 120 pixels wide, in frames that are 640 or 768."""
    ball, horse = Image.new("RGBA", (40, 40)), Image.new("RGBA", (80, 66), (40, 25, 15))
    ImageDraw.Draw(ball).ellipse((0, 0, 39, 39), (220, 20, 20))
    horse.putalpha(Image.fromarray(~data.horse()).convert("L").resize(horse.size))
    return [ball, horse, Image.fromarray(data.chelsea()).resize((120, 80)).convert("RGBA")]


def film(folder: Path, scene: Scene, noise: float = 0) -> Iterator[Image.Image]:
    things, random = draw_things(), np.random.default_rng(0)
    places = np.random.default_rng(scene.seed).random((len(scene.frames), len(things), 2))
    with av.open(str(folder / scene.clip)) as container:
        video = enumerate(container.decode(video=0))
        pictures = {n: Image.fromarray(frame.to_ndarray(format="rgb24")) for n, frame in video if n in scene.frames}
    for n, (frame, turns) in enumerate(zip(scene.frames, scene.turns, strict=True)):
        picture = pictures.pop(frame)
        lane = picture.width // len(things)  # Each thing has its own, so that none hides another.
        for index in np.flatnonzero(turns % 2):
            thing, (across, down) = things[index], places[turns[index], index]
            left = index * lane + across * (lane - thing.width)
            top = scene.ground + down * (picture.height - scene.ground - thing.height)
            picture.paste(thing, (int(left), int(top)), thing)
        pixels = np.asarray(picture) * (1 - FADE * n / len(scene.frames))
        yield Image.fromarray(random.normal(pixels, noise).round().clip(0, 255).astype(np.uint8))


def build(package: Path) -> Path:
    if not package.exists():
        keys = ["shapes.max_pixels=512x512", "shapes.text_tokens=128", "shapes.cameras=1", "backend=eager"]
        subprocess.run(
            [sys.executable, "-m", "compile", f"model.source={MODEL}", f"output={package}", *keys], check=True
        )
    return package


def ask(package: Path, frames: Iterable[Image.Image], keyed: bool) -> Iterator[list[float]]:
    """For each frame, the share that a key frame stood for, and then each question's probability of a yes."""
    questions = [Question(text, ["yes", "no"]) for text in QUESTIONS]
    with closing(Frontend(package)) as frontend:  # Unlike `Engine`, it lets a key frame age by the clip's own time.
        for n, frame in enumerate(frames):
            camera = Camera("study", n / RATE) if keyed else None
            answers, _ = frontend.decide([Message("user", (frame,))], questions, camera=camera)
            yield [answers[0].reused, *(answer.probabilities["yes"] for answer in answers)]


def describe(scene: Scene, exact: np.ndarray, found: np.ndarray) -> str:
    """An event is a thing's arrival or departure. It is caught if the answer about that very frame is right."""
    same, sure = (exact > 0.5) == (found > 0.5), np.abs(exact - 0.5) >= 0.2
    truth = scene.turns % 2 == 1
    right = (found[:, : len(THINGS)] > 0.5) == truth
    caught = right[1:][truth[1:] != truth[:-1]]
    return " | ".join(f"{kept.sum()} of {kept.size} ({kept.mean():.2%})" for kept in (caught, right, same, same[sure]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scene", choices=SCENES, default="square")
    options = parser.parse_args()
    scene, exact = SCENES[options.scene], None
    print("| Way | Image tokens | Events caught | Right about the things | As exact | Where exact is 70% sure |")
    print("|---" * 6 + "|")
    for way, keyed, side, noise in [
        ("Exact", False, TILE, 0),
        ("Key frames", True, TILE, 0),
        ("Smaller picture", False, SMALL, 0),
        ("Exact, with sensor noise", False, TILE, NOISE),
    ]:
        if not (file := options.folder / f"{options.scene} {way}.txt").exists():
            frames = film(options.folder, scene, noise)
            frames = (
                frames if side == TILE else (frame.resize((side, side), Image.Resampling.LANCZOS) for frame in frames)
            )
            np.savetxt(file, list(ask(build(options.folder / "package"), frames, keyed)))
        reused, found = np.hsplit(np.loadtxt(file), [1])
        exact = found if exact is None else exact
        print(f"| {way} | {(side / TILE) ** 2 * (1 - reused.mean()):.1%} | {describe(scene, exact, found)} |")


if __name__ == "__main__":
    main()
