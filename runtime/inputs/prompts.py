"""Turns conversations into token ids, positions and tiles."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.inputs.layouts.qwen3_vl import VISION_END, VISION_START, Qwen3VLLayout
from runtime.inputs.layouts.text import TextLayout
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.limits import TokenLimit
from runtime.inputs.media import cut_media, list_media
from runtime.inputs.media_options import read_media_options
from runtime.inputs.messages import Message, check_text
from runtime.inputs.rendering import Renderer
from runtime.inputs.tokenizer import Tokenizer
from runtime.package.folder import TEMPLATE, TOKENIZER, Package


@dataclass(frozen=True)
class Prompt:
    """A run of tokens. All arrays are int32."""

    ids: np.ndarray
    features: np.ndarray
    """Which of the picture's feature rows each token stands for, or −1 for text."""
    positions: np.ndarray
    """[tokens, 3]: time, row and column. They are equal for text."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Prompt":
        return Prompt(self.ids[part], self.features[part], self.positions[part])

    def shared_length(self, other: "Prompt") -> int:
        return shared_length(self.ids, other.ids)

    def extended(self, tokens: Sequence[int]) -> "Prompt":
        """This prompt and then these text tokens."""
        if not tokens:
            return self
        ids = np.array(tokens, np.int32)
        positions = self.positions.max() + 1 + np.arange(len(ids), dtype=np.int32)
        return Prompt.join([self, Prompt(ids, np.full_like(ids, -1), positions[:, None].repeat(3, 1))])

    @staticmethod
    def join(parts: Sequence["Prompt"]) -> "Prompt":
        return Prompt(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("ids", "features", "positions")))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many ids two sequences begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Prompter:
    """A package's tokenizer, chat template and picture layout. Thread-safe."""

    def __init__(self, package: Package) -> None:
        model, limits = package.manifest.model, package.manifest.limits
        self.layout = layout = model.layout
        self.text_tokens = limits.text_tokens
        self.tokenizer = Tokenizer(package.path(TOKENIZER).read_bytes())
        self._limit = TokenLimit(limits.text_tokens, limits.context)
        self._renderer = Renderer(package.path(TEMPLATE).read_text("utf-8"), model, self.tokenizer, self._limit)
        self.template_thinks = self._renderer.thinks

        tokens = {} if isinstance(layout, TextLayout) else {"image": layout.image_token}
        patterns = [f"(?P<image>{re.escape(token)})" for token in tokens.values()]
        if isinstance(layout, Qwen3VLLayout) and layout.video:
            tokens["video"] = layout.video.token
            # Each pair of frames gets a start and an end of its own, in place of the template's.
            start, token, end = map(re.escape, (VISION_START, layout.video.token, VISION_END))
            patterns.append(f"(?P<video>{start}{token}{end}|{token})")
        self._placeholder = re.compile("|".join(patterns) or "(?!)")
        self._placeholder_ids = [self.tokenizer.controls[token] for token in tokens.values()]

    def build(
        self,
        conversations: Sequence[Sequence[Message]],
        template_kwargs: Mapping[str, Any] = {},
        media_kwargs: Mapping[str, Any] = {},
    ) -> tuple[Picture | None, list[Prompt]]:
        """The prompts of conversations that all hold the same media, and every tile of those media.

        `template_kwargs` is vLLM's `chat_template_kwargs`, and `media_kwargs` its `mm_processor_kwargs`.
        """
        media = list_media(conversations[0], self.layout, self._limit)
        kinds = [item.kind for item in media]
        options = read_media_options(media_kwargs, self.layout, kinds)
        texts = self._renderer.render(conversations, template_kwargs)
        if any([found.lastgroup for found in self._placeholder.finditer(text)] != kinds for text in texts):
            raise InputError(
                f"The model's chat template has no place for a {'clip' if 'video' in kinds else 'picture'} there. "
                "Put it in a user message.",
                "messages",
            )
        picture = None
        if media:
            pictures = cut_media(media, options, self._limit, texts, self.tokenizer)
            picture, texts = Picture.join(pictures), [self._mark_up(text, pictures) for text in texts]
        encoded = [self.tokenizer.encode(text) for text in texts]
        tiles = picture.tiles if picture else ()
        self._limit.check_prompt(max(map(len, encoded)) - len(tiles), sum(map(len, tiles)))
        return picture, [self.place(ids, picture) for ids in encoded]

    def build_text(self, prompt: str | Sequence[int]) -> Prompt:
        """A prompt with no template. Its writer supplies one, so here a typed control token is that token."""
        if isinstance(prompt, str):
            self._limit.check_characters(len(prompt), "prompt")
            prompt = self.tokenizer.encode(check_text(prompt, "prompt"))
        if not isinstance(prompt, (list, tuple)) or not prompt:
            raise InputError("prompt must be text or a list of token ids, and not empty.", "prompt")
        self._limit.check_prompt(len(prompt), param="prompt")
        for token in prompt:
            if isinstance(token, bool) or not isinstance(token, (int, np.integer)):
                raise InputError(f"prompt's token ids must be integers, not {type(token).__name__}.", "prompt")
            if not 0 <= token < self.tokenizer.size:
                raise InputError(
                    f"prompt has the token id {token}, and the model's run from 0 to {self.tokenizer.size - 1}.",
                    "prompt",
                )
            if token in self._placeholder_ids:
                raise InputError(
                    f"prompt has the token {self.tokenizer.bytes_of(int(token)).decode()}, which stands for a picture "
                    "or a clip. Remove it, or send the media in chat messages.",
                    "prompt",
                )
        return self.place(prompt, None)

    def place(self, tokens: Sequence[int], picture: Picture | None) -> Prompt:
        """Repeats each image or video token to the size of its tile, and gives every token its position."""
        tiles = picture.tiles if picture else ()
        ids = np.array(tokens, np.int32)
        counts, visual = np.ones(len(ids), np.int64), np.zeros(len(ids), bool)
        for token in self._placeholder_ids:
            visual |= ids == token
        counts[visual] = [len(tile) for tile in tiles]
        features = np.full(counts.sum(), -1, np.int32)
        features[visual.repeat(counts)] = np.arange(sum(map(len, tiles)))
        positions = np.arange(len(features), dtype=np.int32)[:, None].repeat(3, 1)
        if picture and picture.spatial:
            for tile, end in zip(tiles, counts.cumsum()[visual], strict=True):
                offsets = np.indices((1, tile.rows, tile.columns), np.int32).reshape(3, -1).T
                positions[end - len(tile) : end] = positions[end - len(tile)] + offsets
                positions[end:] -= len(tile) - max(tile.rows, tile.columns)
        return Prompt(ids.repeat(counts), features, positions)

    def encode_choice(self, text: str) -> list[int]:
        self._limit.check_characters(len(text))
        ids = self.tokenizer.encode_text(check_text(text))
        self._limit.check_choice(len(ids))
        if not ids:
            raise InputError(f"The model has no tokens for the choice {text!r}. Word it otherwise.", "choices")
        return ids

    def _mark_up(self, text: str, pictures: Sequence[Picture]) -> str:
        markups = (picture.markup for picture in pictures)
        return self._placeholder.sub(lambda _: next(markups), text)
