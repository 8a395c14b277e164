"""Frames for `camera_build`, and a check, for any package with cameras, that later frames store their tokens."""

import numpy as np
from PIL import Image

from runtime.core.protocol import Camera
from runtime.frontend.choices import Question
from runtime.frontend.messages import Message
from tests.support.odd_pictures import scene

# The tokens of a 512×320 frame, the most that a picture may have, and the step between the vision tower's buckets.
TOKENS, MOST, STEP = 160, 178, 11


def with_thing(frame, left, top, width, height):
    frame = frame.copy()
    frame[top : top + height, left : left + width] += 128
    return frame


def assert_stored_tokens_reach_the_exact_answer(engine, tolerance):
    """A new picture's even and odd tokens run by turns, against the key frame of another.

    Each two turns make one more layer's stored keys exact, if both halves are stored and then read.
    """

    def ask(picture, camera):
        messages = [Message("user", (Image.fromarray(picture),))]
        (answer,), _ = engine._frontend.decide(messages, [Question("Wet?", ["yes", "no"])], camera=camera)
        return answer

    key, later = np.zeros((320, 512, 3), np.uint8), scene(512, 320, 1).astype(np.uint8)
    exact = ask(later, None)
    assert ask(key, Camera("porch", recompute=list(range(4096)))).reused == 0
    answers = [ask(later, Camera("porch", recompute=list(range(n % 2, 4096, 2)))) for n in range(16)]
    assert {answer.reused for answer in answers} == {0.5}
    logprobs = np.log([[each.mass * share for share in each.probabilities.values()] for each in (*answers, exact)])
    errors = np.abs(logprobs[:-1] - logprobs[-1]).max(1)
    assert errors[-1] < tolerance < errors[0]
