"""Prompts that share nothing but the chat template's lead, always of the same number of tokens."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image, ImageChops

from compile.bench.requests import draw_question, one_token_words
from compile.pictures import encode_jpeg
from runtime.errors import StillframeError
from runtime.generation.columns import PAGE
from runtime.inputs.messages import Message
from runtime.inputs.prompts import Prompter

# With fewer, a question might come twice.
FEWEST_WORDS = 8
FOLLOW_UP_WORDS = 16


class Chat(NamedTuple):
    frame: bytes | None
    question: str
    follow_up: str | None = None

    def messages(self, part: Callable[[bytes], dict[str, Any]]) -> list[dict[str, Any]]:
        """In OpenAI's style. Each engine takes a frame in a `part` of its own kind."""
        content = [part(self.frame), {"type": "text", "text": self.question}] if self.frame else self.question
        turns = [("user", content), *([("assistant", "Yes."), ("user", self.follow_up)] if self.follow_up else [])]
        return [{"role": role, "content": said} for role, said in turns]


@dataclass
class Prompts:
    picture: Image.Image | None
    image_tokens: int
    text_tokens: int
    template_tokens: int
    """Of the text, all but the words that are drawn."""
    lead: int
    """The tokens ahead of the frame, or of the first word drawn."""
    vocabulary: list[str]
    dice: random.Random = field(default_factory=random.Random)
    made: int = 0

    @property
    def tokens(self) -> int:
        return self.image_tokens + self.text_tokens

    def new(self) -> Chat:
        """The cache knows a frame by its pixels, so each is rolled a little further than the last."""
        self.made += 1
        frame = None
        if picture := self.picture:
            frame = encode_jpeg(ImageChops.offset(picture, self.made % picture.width, self.made // picture.width))
        return Chat(frame, self._question(self.text_tokens - self.template_tokens))

    def follow(self, chat: Chat) -> Chat:
        return chat._replace(follow_up=self._question(FOLLOW_UP_WORDS))

    def check(self, prompt_tokens: int, cached_tokens: int) -> None:
        """Refuses a reply that took less work. The few words on the lead's last page may repeat by chance."""
        if prompt_tokens != self.tokens or cached_tokens >= self.lead + (1 if self.picture else PAGE):
            raise StillframeError(
                f"A prompt had {prompt_tokens} tokens, {cached_tokens} of them cached, and not {self.tokens} with only "
                "the template's lead cached, so its time would mislead. Check the checkpoint's chat template."
            )

    def _question(self, words: int) -> str:
        return draw_question(self.dice, self.vocabulary, words)


def shortest_prompts(prompter: Prompter, picture: Image.Image | None) -> Prompts:
    vocabulary, media = one_token_words(prompter), [picture] if picture else []
    _, (one, other) = prompter.build([[Message("user", (*media, f"Is{word}?"))] for word in vocabulary[:2]])
    visual = one.features >= 0
    template = int((~visual).sum()) - 1
    lead = int(visual.argmax()) if picture else one.shared_length(other)
    return Prompts(picture, int(visual.sum()), template + FEWEST_WORDS, template, lead, vocabulary)
