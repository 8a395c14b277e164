"""Looks for memory that grows with use: many requests, as unlike each other as the package allows."""

import json
import math
import random
from collections.abc import Callable

from compile.bench.load import repeat
from compile.bench.meters import Meter
from compile.bench.requests import count_text, draw_jpeg
from compile.bench.results import Soak
from compile.bench.server import data_url
from compile.bench.trial import Trial
from runtime.answers.choices import Question
from runtime.inputs.prompts import Prompter

_SIZES = 24
_MOST_QUESTIONS = 8
_PARTS = 4
# For the tokens that form where an instruction meets the template.
_MARGIN = 4


class Varied:
    """Bodies for `POST /v1/decisions`."""

    def __init__(self, trial: Trial) -> None:
        self._requests, self._dice = trial.requests, random.Random(0)
        prompter, (width, height) = Prompter(trial.package), trial.requests.size
        shortest = trial.requests.instruction(0) + Question(trial.requests.question(0), ["yes", "no"]).wording
        side = math.isqrt(width * height)
        others = [(self._side(side), self._side(side)) for _ in range(_SIZES - 1)]
        self._frames: list[tuple[str, int]] = []
        for seed, size in enumerate([(width, height), *others]):
            frame = draw_jpeg(size, seed)
            room = max(0, prompter.text_tokens - count_text(prompter, frame, shortest) - _MARGIN)
            self._frames.append((data_url(frame), room))
        # It comes again and again, and so is cached, and is displaced when a new one comes twice.
        self._instruction = ""

    def body(self) -> bytes:
        dice, requests = self._dice, self._requests
        url, room = dice.choice(self._frames)
        if dice.random() < 0.3:
            self._instruction = requests.instruction(dice.randint(0, room // 2)) if dice.random() < 0.7 else ""
        instruction = self._instruction if self._instruction.count(" ") <= room else ""
        room -= instruction.count(" ")
        lead = [{"type": "input_text", "text": instruction}] if instruction else []
        content = [*lead, {"type": "input_image", "image_url": url}]
        questions = [
            {"type": "predicate", "instructions": requests.question(dice.randint(0, room))}
            for _ in range(dice.choice([1, dice.randint(2, _MOST_QUESTIONS)]))
        ]
        return json.dumps({"input": [{"role": "user", "content": content}], "questions": questions}).encode()

    def _side(self, usual: int) -> int:
        return self._dice.randint(max(16, usual // 8), usual * 3 // 2)


def soak(trial: Trial, post: Callable[[bytes], object], meter: Meter) -> Soak:
    varied = Varied(trial)

    def ask(_: int) -> dict[str, float]:
        post(varied.body())
        return {}

    readings = []
    # The first part is the warm-up, in which buffers and allocators reach the size that the largest requests need.
    for count in [trial.soak // 5, *((trial.soak + part) // _PARTS for part in range(_PARTS))]:
        if count:
            repeat(ask, 0, trial.clients, count)
        readings.append(meter.read())
    return Soak(trial.soak, [r.host_mib for r in readings], [r.gpu_mib for r in readings if r.gpu_mib is not None])
