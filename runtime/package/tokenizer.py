"""Encodes text so that control tokens come only from the chat template, never from what a user typed."""

import re
import sys
from typing import Any

import msgspec
import tokenizers

# Text from users is valid Unicode, so it holds no lone surrogate. One therefore marks a place that must not be split.
_ESCAPE = "\udfff"
_SHORT_TEXT = 2000
_STRIPS = ("lstrip", "rstrip")
_FLAGS = {*_STRIPS, "single_word", "normalized"}

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


def is_reserved(token: str, reserved: str) -> bool:
    """A plain word or a run of spaces marks no structure, even if a template happens to hold it."""
    return token in reserved and not re.fullmatch(r"[\w\s]+", token)


class Tokenizer:
    """An added token is a control token if it is special, or is markup that occurs in `reserved`.

    Any other, such as a fine-tune's `<LOC_12>`, is an ordinary token, which users may type. One beyond the model's
    `vocabulary` has no embedding, and is read as plain text.
    """

    def __init__(self, definition: bytes, reserved: str = "", vocabulary: int = 0) -> None:
        vocabulary = vocabulary or sys.maxsize
        # Left undecoded, as a large vocabulary takes 100 MB as Python objects.
        fields: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        added = {token["content"]: token for token in msgspec.json.decode(fields["added_tokens"])}
        self.controls: dict[str, int] = {
            text: token["id"] for text, token in added.items() if token["special"] or is_reserved(text, reserved)
        }
        known = {text: token["id"] for text, token in added.items() if token["id"] < vocabulary}
        self.ordinary: dict[str, int] = {text: known[text] for text in known if text not in self.controls}
        self.special = frozenset(token["id"] for token in added.values() if token["special"])
        """The control tokens that a reply's text leaves out. The others, such as `<think>`, are written."""
        self._names: dict[int, str] = {token["id"]: text for text, token in added.items()}
        self._lstrip, self._rstrip = ({text for text in self.controls if added[text].get(k)} for k in _STRIPS)
        longest_first = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True)))
        self.control_pattern = re.compile(f"({longest_first})(?!{_ESCAPE})")
        self._start = re.compile(f"[{re.escape(''.join({text[0] for text in self.controls}))}]")

        fields |= {"added_tokens": [], "truncation": None, "padding": None}
        self._plain = plain = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(fields))
        self.size = min(max(plain.get_vocab_size(), max(self._names) + 1), vocabulary)
        flags = {text: {key: added[text][key] for key in added[text].keys() & _FLAGS} for text in self.ordinary}
        plain.add_tokens([tokenizers.AddedToken(text, **own) for text, own in flags.items()])
        # The library numbers them on from its vocabulary, with no gaps for the control tokens.
        self._ids = {plain.token_to_id(text): token for text, token in self.ordinary.items()}
        marked = plain.encode("a")
        ends = marked.special_tokens_mask.index(0), len(marked) - marked.special_tokens_mask[::-1].index(0)
        self.added_around: tuple[list[int], list[int]] = marked.ids[: ends[0]], marked.ids[ends[1] :]
        """What the post-processor would put before and after a text. No method here adds it."""
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self._bytes = {byte: byte for byte in printable} | {256 + n: byte for n, byte in enumerate(others)}

    def escape(self, text: str) -> str:
        """Marks a user's text so that no part of it, even joined to its neighbours, reads as a control token."""
        return self._start.sub(rf"\g<0>{_ESCAPE}", text)

    def encode(self, rendered: str) -> list[int]:
        """Encodes a template's output, in which users' text is escaped."""
        ids: list[int] = []
        pieces = ["", *self.control_pattern.split(rendered), ""]
        for before, piece, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            text = piece.replace(_ESCAPE, "")
            text = text.lstrip() if before in self._rstrip else text
            text = text.rstrip() if after in self._lstrip else text
            if text:
                ids += self.encode_text(text)
            if after:
                ids.append(self.controls[after])
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Encodes a user's text, in which nothing is a control token."""
        plain = self._plain
        # Only the form for batches lets go of the GIL, and it starts a pool of threads that short texts do not need.
        long = len(text) > _SHORT_TEXT
        ids: list[int] = (
            plain.encode_batch_fast([text], add_special_tokens=False)[0]
            if long
            else plain.encode(text, add_special_tokens=False)
        ).ids
        return list(map(self._ids.get, ids, ids)) if self._ids else ids

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """`encode_text` for each, on all cores and without the GIL."""
        if len(texts) == 1:
            return [self.encode_text(texts[0])]
        found = [each.ids for each in self._plain.encode_batch_fast(texts, add_special_tokens=False)]
        return [list(map(self._ids.get, ids, ids)) for ids in found] if self._ids else found

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes under byte-level BPE. They may be part of a character."""
        if token in self._names:
            return self._names[token].encode()
        text: str = self._plain.model.id_to_token(token) or ""
        return text.translate(self._bytes).encode("latin-1")
