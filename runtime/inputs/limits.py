"""Refuses a prompt that a package cannot hold, and names the key that would make room."""

from dataclasses import dataclass

from runtime.errors import InputError

# No token is longer, so longer text is refused before any of it is encoded.
MAX_TOKEN_CHARACTERS = 128
_MAX_REPLY_ROOM = 1024


@dataclass(frozen=True)
class TokenLimit:
    """A package that generates bounds the whole prompt by `context`. In one that does not, it is 0."""

    text_tokens: int
    context: int

    def check_characters(self, count: int, param: str = "messages") -> None:
        if count > MAX_TOKEN_CHARACTERS * self.text_tokens:
            raise self._too_long(f"The text has {count:,} characters", count // 3, param)

    def check_choice(self, tokens: int) -> None:
        if tokens > self.text_tokens:
            raise self._too_long(f"A choice has {tokens} tokens", tokens, "choices")

    def check_prompt(self, text: int, visual: int = 0, param: str = "messages", exact: bool = True) -> None:
        if not self.context and text > self.text_tokens:
            raise self._too_long(f"The prompt has {text} text tokens", text, param)
        if self.context and (total := text + visual) >= self.context:
            cause = f"The prompt has {'' if exact else 'at least '}{total} tokens"
            if visual:
                remedy = "Send less, lower max_pixels in mm_processor_kwargs"
                raise self._too_long(f"{cause}, {visual} of them for its media", total, param, remedy)
            raise self._too_long(cause, total, param)

    def room_for_clips(self, taken: int) -> int:
        """The tokens that clips may fill beside these. The rest is for the reply."""
        free = self.context - taken
        return free - min(self.context // 4, _MAX_REPLY_ROOM, free // 2)

    def _too_long(self, cause: str, needed: int, param: str, remedy: str = "Shorten it") -> InputError:
        if self.context:
            limit = f"{self.context} tokens for a prompt and its reply together"
            key = f"shapes.context={(needed // 1024 + 2) * 1024}"
        else:
            limit, key = f"{self.text_tokens} tokens of text", f"shapes.text_tokens={-(-needed // 64) * 64}"
        return InputError(f"{cause}, and this package takes {limit}. {remedy}, or rebuild with {key}.", param)
