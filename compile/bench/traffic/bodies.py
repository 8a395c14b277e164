"""Request bodies that differ in every tile's pixels and in their text, and take microseconds to make."""

import base64
import json
import random
from dataclasses import dataclass

from compile.bench.generation.requests import Chat, Prompts
from compile.bench.requests import draw_question
from compile.bench.server import image_part
from compile.bench.streams import STREAMED
from compile.pictures import encode_jpeg

# From the marker of a JPEG's first quantization table, past its length, its name and the step of the mean.
_TABLE, _FIRST_STEP = b"\xff\xdb", 6
_DIGITS, _BASE = 14, 4
_QUESTION = "QUESTION?"  # No base64 holds a question mark.


@dataclass(frozen=True)
class Bodies:
    """Body n has n's digits added to the coarsest steps of one JPEG's luma table.

    Those steps scale the sensor noise in every block, so every part of the picture decodes to other pixels.
    """

    before: bytes
    header: bytes
    """The JPEG as far as those steps, in whole groups of base64. Empty if there is no picture."""
    between: bytes
    after: bytes
    vocabulary: list[str]
    words: int

    def make(self, n: int) -> bytes:
        header = bytearray(self.header)
        for digit in range(_DIGITS if header else 0):
            header[self.header.index(_TABLE) + _FIRST_STEP + digit] += n // _BASE**digit % _BASE
        question = draw_question(random.Random(n), self.vocabulary, self.words)
        return b"".join((self.before, base64.b64encode(header), self.between, question.encode(), self.after))


def make_bodies(prompts: Prompts, new_tokens: int) -> Bodies:
    frame = encode_jpeg(prompts.picture) if prompts.picture else b""
    request = {"messages": Chat(frame, _QUESTION).messages(image_part), "max_tokens": new_tokens, **STREAMED}
    start, after = json.dumps(request).encode().split(_QUESTION.encode())
    header = frame and frame[: (frame.index(_TABLE) + _FIRST_STEP + _DIGITS + 2) // 3 * 3]
    before, between = start.split(base64.b64encode(header), 1) if frame else (start, b"")
    return Bodies(before, header, between, after, prompts.vocabulary, prompts.text_tokens - prompts.template_tokens)
