"""How long a prompt and its reply may be. A refusal names the key that would make room."""

import contextlib
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from runtime.errors import InputError
from runtime.package.manifest import Manifest

# No token is longer, so longer text is refused before any of it is encoded.
MAX_TOKEN_CHARACTERS = 128
_MAX_REPLY_ROOM = 1024
_USUAL_TOKEN_CHARACTERS = 8
_long_texts = threading.Lock()


class ContextError(InputError):
    """A prompt is too long for the package."""


def token_limit(manifest: Manifest, picture_tokens: int) -> "TokenLimit":
    """`picture_tokens` is the most that one picture takes."""
    limits = manifest.limits
    if manifest.generates:
        return ContextLimit(limits.text_tokens, limits.context)
    return (EmbedLimit if manifest.embeds else ScoreLimit)(limits.text_tokens, limits.text_tokens + picture_tokens)


@dataclass(frozen=True)
class TokenLimit(ABC):
    text_tokens: int
    max_model_len: int
    counts_media: ClassVar[bool]
    """Whether image tokens count against the limit."""

    def check_characters(self, count: int, param: str = "messages") -> None:
        if count > MAX_TOKEN_CHARACTERS * self.text_tokens:
            raise self._too_long(f"The text has {count:,} characters", count // 3, param)

    def looks_too_long(self, text: str) -> bool:
        return len(text) > _USUAL_TOKEN_CHARACTERS * self.text_tokens

    def tokenizing(self, text: str) -> contextlib.AbstractContextManager[object]:
        """Texts that are almost surely too long take turns, since tokenizing takes hundreds of times their size."""
        return _long_texts if self.looks_too_long(text) else contextlib.nullcontext()

    def check_choice(self, tokens: int) -> None:
        if tokens > self.text_tokens:
            raise self._too_long(f"A choice has {tokens} tokens", tokens, "choices")

    @abstractmethod
    def check_prompt(self, text: int, visual: int = 0, param: str = "messages", exact: bool = True) -> None:
        """Takes a prompt's text and image tokens. Unless `exact`, they are a lower bound."""

    @abstractmethod
    def check_media(self, params: list[str]) -> None:
        """Takes the field of each picture and clip in a prompt."""

    @abstractmethod
    def room_for_reply(self, prompt_tokens: int) -> int: ...

    def room_for_clips(self, taken: int) -> int:
        """The tokens that clips, or pictures that shrink, may fill beside these. The rest is for the reply."""
        free = self.max_model_len - taken
        return free - min(self.max_model_len // 4, _MAX_REPLY_ROOM, free // 2)

    @abstractmethod
    def _describe(self, needed: int) -> tuple[str, str]:
        """The limit in words, and the override that makes room for so many tokens."""

    def _too_long(self, cause: str, needed: int, param: str, remedy: str = "Shorten it") -> InputError:
        limit, key = self._describe(needed)
        return ContextError(f"{cause}, and this package takes {limit}. {remedy}, or rebuild with {key}.", param)


class ScoreLimit(TokenLimit):
    """One picture, so much text, and a reply of one token."""

    counts_media = False

    def check_prompt(self, text: int, visual: int = 0, param: str = "messages", exact: bool = True) -> None:
        if text > self.text_tokens:
            raise self._too_long(f"The prompt has {text} text tokens", text, param)

    def check_media(self, params: list[str]) -> None:
        if len(params) > 1:
            raise InputError(
                f"This package takes one image or none, not {len(params)}. Send each in its own request, or rebuild "
                "with workload=chat.",
                params[1].partition("[")[0],
            )

    def room_for_reply(self, prompt_tokens: int) -> int:
        return 1

    def _describe(self, needed: int) -> tuple[str, str]:
        return f"{self.text_tokens} tokens of text", f"shapes.text_tokens={-(-needed // 64) * 64}"


class EmbedLimit(ScoreLimit):
    """An input's text and pictures share the room of one picture and `text_tokens`."""

    counts_media = True

    def check_prompt(self, text: int, visual: int = 0, param: str = "messages", exact: bool = True) -> None:
        if (total := text + visual) > self.max_model_len:
            cause = f"It has {'' if exact else 'at least '}{total} tokens" + f", {visual} of them for pictures" * bool(
                visual
            )
            raise self._too_long(cause, total, param)

    def check_media(self, params: list[str]) -> None:
        return

    def _describe(self, needed: int) -> tuple[str, str]:
        return f"{self.max_model_len} in an input", super()._describe(needed - self.max_model_len + self.text_tokens)[1]


class ContextLimit(TokenLimit):
    """Text, media and the reply share the context."""

    counts_media = True

    def check_prompt(self, text: int, visual: int = 0, param: str = "messages", exact: bool = True) -> None:
        if (total := text + visual) >= self.max_model_len:
            cause = f"The prompt has {'' if exact else 'at least '}{total} tokens"
            if visual:
                remedy = "Send less, lower max_pixels in mm_processor_kwargs"
                raise self._too_long(f"{cause}, {visual} of them for its media", total, param, remedy)
            raise self._too_long(cause, total, param)

    def check_media(self, params: list[str]) -> None:
        return

    def room_for_reply(self, prompt_tokens: int) -> int:
        return self.max_model_len - prompt_tokens

    def _describe(self, needed: int) -> tuple[str, str]:
        limit = f"{self.max_model_len} tokens for a prompt and its reply together"
        return limit, f"shapes.context={(needed // 1024 + 2) * 1024}"
