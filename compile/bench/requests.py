"""The reference request: a new frame and a new question each time, always of the same number of tokens."""

import random
from dataclasses import dataclass, field
from typing import Any

from compile.pictures import draw_picture, encode_jpeg
from runtime.errors import StillframeError
from runtime.inputs.messages import Message
from runtime.inputs.pictures import open_picture
from runtime.inputs.prompts import Prompter

TEXT_TOKENS = 160
_FRAMES = 12
# The short ones are whole tokens even in the made-up vocabulary of random weights.
_WORDS = "a an as at am be by in is it of on or to up the any car cat door gate light near open person red still there"


@dataclass(frozen=True)
class Requests:
    size: tuple[int, int]
    frames: list[bytes]
    vocabulary: list[str]
    """Words of one token each, with the space before them."""
    words: int
    """How many of them bring a question to `text_tokens`."""
    text_tokens: int
    image_tokens: int
    dice: random.Random = field(default_factory=lambda: random.Random(0))

    def frame(self, n: int) -> bytes:
        return self.frames[n % len(self.frames)]

    def question(self, words: int | None = None) -> str:
        return draw_question(self.dice, self.vocabulary, self.words if words is None else words)

    def instruction(self, words: int) -> str:
        return f"Note{self._text(words)}."

    def check(self, prompt_tokens: int, cached_tokens: int) -> None:
        """Refuses an answer that took other work than the reference request's."""
        if (prompt_tokens, cached_tokens) != (expected := self.text_tokens + self.image_tokens, 0):
            raise StillframeError(
                f"A request had {prompt_tokens} tokens, {cached_tokens} of them cached, and not {expected} with none "
                "cached, so its time would mislead. Check the checkpoint's chat template and processor."
            )

    def _text(self, words: int) -> str:
        return "".join(self.dice.choices(self.vocabulary, k=words))


def make_requests(prompter: Prompter, size: tuple[int, int], text_tokens: int | None = None) -> Requests:
    wanted = min(TEXT_TOKENS, prompter.text_tokens) if text_tokens is None else text_tokens
    frames = [draw_jpeg(size, seed) for seed in range(_FRAMES)]
    vocabulary = one_token_words(prompter)
    least = count_text(prompter, frames[0], f"Is{vocabulary[0]}?")
    if not least <= wanted <= prompter.text_tokens:
        raise StillframeError(
            f"A request to this package has {least} to {prompter.text_tokens} tokens of text, not {wanted}. "
            "Give --text-tokens a number in that range."
        )
    return Requests(size, frames, vocabulary, wanted - least + 1, wanted, sum(prompter.layout.tile_tokens(*size)))


def one_token_words(prompter: Prompter) -> list[str]:
    spaced = [f" {word}" for word in _WORDS.split()]
    return [word for word in spaced if len(prompter.tokenizer.encode_text(word)) == 1]


def draw_question(dice: random.Random, vocabulary: list[str], words: int) -> str:
    return f"Is{''.join(dice.choices(vocabulary, k=words))}?"


def draw_jpeg(size: tuple[int, int], seed: int) -> bytes:
    return encode_jpeg(draw_picture(*size, seed))


def count_text(prompter: Prompter, frame: bytes, text: str) -> int:
    """The prompt's tokens but the picture's."""
    _, (prompt,) = prompter.build([[Message("user", (open_picture(frame), text))]])
    return int((prompt.features < 0).sum())


def user_turn(*parts: str | dict[str, Any]) -> list[dict[str, Any]]:
    """OpenAI-style messages."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
