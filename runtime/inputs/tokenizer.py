"""Encodes text so that control tokens come only from the chat template, never from what a user typed."""

import re
from typing import Any

import msgspec
import tokenizers

# Text from users is valid Unicode, so it holds no lone surrogate. One therefore marks a place that must not be split.
_SHIELD = "\udfff"
_SHORT_TEXT = 2000

THINK, END_THINK = "<think>", "</think>"


class Tokenizer:
    def __init__(self, definition: bytes) -> None:
        # Left undecoded, as a large vocabulary takes 100 MB as Python objects.
        fields: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(fields["added_tokens"])
        self.controls: dict[str, int] = {token["content"]: token["id"] for token in added}
        self.special = frozenset(token["id"] for token in added if token["special"])
        """The control tokens that a reply's text leaves out. The others, such as `<think>`, are written."""
        self._names = {token: text for text, token in self.controls.items()}
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(self.controls, key=len, reverse=True)))})")
        self._start = re.compile(f"[{re.escape(''.join({text[0] for text in self.controls}))}]")
        fields |= {"added_tokens": [], "truncation": None, "padding": None}
        self._plain = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(fields))
        self.size = max(self._plain.get_vocab_size(), max(self._names) + 1)
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self._bytes = {byte: byte for byte in printable} | {256 + n: byte for n, byte in enumerate(others)}

    def shield(self, text: str) -> str:
        """Marks a user's text so that no part of it, even joined to its neighbours, reads as a control token."""
        return self._start.sub(rf"\g<0>{_SHIELD}", text)

    def encode(self, rendered: str) -> list[int]:
        """Encodes a template's output, in which users' text is shielded."""
        ids: list[int] = []
        for n, piece in enumerate(self._control.split(rendered)):
            if n % 2:
                ids.append(self.controls[piece])
            elif piece:
                ids += self.encode_text(piece.replace(_SHIELD, ""))
        return ids

    def encode_text(self, text: str) -> list[int]:
        plain = self._plain
        # Only the form for batches lets go of the GIL, and it starts a pool of threads that short texts do not need.
        long = len(text) > _SHORT_TEXT
        ids: list[int] = (
            plain.encode_batch_fast([text], add_special_tokens=False)[0]
            if long
            else plain.encode(text, add_special_tokens=False)
        ).ids
        return ids

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes under byte-level BPE. They may be part of a character."""
        if token in self._names:
            return self._names[token].encode()
        return (self._plain.id_to_token(token) or "").translate(self._bytes).encode("latin-1")
