"""Turns conversations into token ids, positions and tiles."""

import bisect
import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from runtime.core.protocol import Prompt, Tile
from runtime.errors import InputError
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.limits import ContextError, token_limit
from runtime.frontend.messages import Message, check_text
from runtime.frontend.template import Renderer, load_tokenizer
from runtime.media import processor_of
from runtime.media.pictures import SMALL_PIXELS, Reserve, measure_picture, open_picture
from runtime.media.processor import OPTIONS, Media, Picture, Processor
from runtime.media.regions import View, crop
from runtime.package.folder import TEMPLATE, Package


class Prompter:
    """A package's tokenizer, chat template and processor. Thread-safe."""

    def __init__(self, package: Package) -> None:
        model = package.manifest.model
        self.processor = processor = processor_of(model)
        self.tokenizer = load_tokenizer(package)
        self.limit = token_limit(package.manifest, processor.max_tokens)
        self._renderer = Renderer(package.path(TEMPLATE).read_text("utf-8"), model, self.tokenizer, self.limit)
        self.template_thinks, self.calls_tools = self._renderer.thinks, self._renderer.calls_tools

        patterns = [f"(?P<{kind}>{processor.placeholder_pattern(kind)})" for kind in processor.placeholders]
        self._placeholder = re.compile("|".join(patterns) or "(?!)")
        self._placeholder_ids = [self.tokenizer.controls[token] for token in processor.placeholders.values()]

    def build(
        self,
        conversations: Sequence[Sequence[Message]],
        template_kwargs: Mapping[str, Any] = {},
        media_kwargs: Mapping[str, Any] = {},
        lifecycle: Lifecycle | None = None,
        ready: Picture | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> tuple[Sequence[Tile], list[Prompt]]:
        """The prompts of conversations that all hold the same media, and every tile of those media.

        `template_kwargs` is vLLM's `chat_template_kwargs`, and `media_kwargs` its `mm_processor_kwargs`.
        `ready` is from `cut_views`, and takes the place of their one picture.
        """
        lifecycle, media = lifecycle or Lifecycle(), self._list_media(conversations[0])
        kinds = [item.kind for item in media]
        processor = self.processor.with_options(media_kwargs, kinds)
        texts = []
        for text in self._renderer.render(conversations, template_kwargs, lifecycle, tools):
            texts.append(text)
            if len(conversations) > 1:  # They may all repeat one long text, which must be refused before they do.
                if self.limit.looks_too_long(text):
                    self.limit.check_prompt(len(self._encode(text, lifecycle)) - len(media), exact=not media)
                lifecycle.hold(sys.getsizeof(text))
        if any([found.lastgroup for found in self._placeholder.finditer(text)] != kinds for text in texts):
            raise InputError(
                f"The model's chat template has no place for a {'clip' if 'video' in kinds else 'picture'} there. "
                "Put it in a user message.",
                "messages",
            )
        if ready or not media:
            return self._join(texts, [ready] if ready else [], lifecycle)
        try:
            return self._join(texts, self._cut_media(media, processor, texts, lifecycle), lifecycle)
        except ContextError:
            if not any(item.low_detail for item in media):
                raise
        return self._join(texts, self._cut_media(media, processor, texts, lifecycle, shrink=True), lifecycle)

    def cut_views(
        self,
        messages: Sequence[Message],
        views: Collection[View],
        media_kwargs: Mapping[str, Any],
        lifecycle: Lifecycle,
    ) -> dict[View, Picture]:
        """Decodes the messages' one picture once. Each region is cut from it at full size, and only then resized."""
        name = "region" if any(view.region for view in views) else "max_pixels"
        parts = [part for message in messages for part in message.parts if not isinstance(part, str)]
        if any(isinstance(part, Media) and part.kind == "video" for part in parts):
            raise InputError(f"{name} is for a picture, not a video. Leave it out, or send one frame.", name)
        if len(parts) != 1:
            raise InputError(f"{name} needs one picture, and there are {len(parts)}. Leave it out, or send one.", name)
        (item,) = self._list_media(messages)
        whole = self.processor.with_options(media_kwargs, [item.kind]).for_part(item)
        processors = {view: whole.within(view.max_pixels) if view.max_pixels else whole for view in views}

        def cut(image: Image.Image, view: View) -> Picture:
            lifecycle.check()
            part = crop(image, view.region)
            try:
                return processors[view].cut(part)
            except InputError as error:
                if view.region:
                    raise InputError(f"region {list(view.region)} cannot be read. {error}", "region") from None
                raise

        def cut_all(source: Any, reserve: Reserve | None) -> dict[View, Picture]:
            image = open_picture(source, reserve)
            return {view: cut(image, view) for view in views}

        return {view: self._check_tokens(picture) for view, picture in item.read(cut_all, lifecycle.reserve).items()}

    def build_text(self, prompt: str | Sequence[int]) -> Prompt:
        """A prompt with no template. Its writer supplies one, so here a typed control token is that token."""
        if isinstance(prompt, str):
            self.limit.check_characters(len(prompt), "prompt")
            prompt = self._encode(check_text(prompt, "prompt"), Lifecycle())
        if not isinstance(prompt, (list, tuple)) or not prompt:
            raise InputError("prompt must be text or a list of token ids, and not empty.", "prompt")
        self.limit.check_prompt(len(prompt), param="prompt")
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
        self.limit.check_characters(len(text))
        with self.limit.tokenizing(text):
            ids = self.tokenizer.encode_text(check_text(text))
        self.limit.check_choice(len(ids))
        if not ids:
            raise InputError(f"The model has no tokens for the choice {text!r}. Word it otherwise.", "choices")
        return ids

    def _join(
        self, texts: Sequence[str], pictures: Sequence[Picture], lifecycle: Lifecycle
    ) -> tuple[Sequence[Tile], list[Prompt]]:
        """The longest goes first, so that a refusal comes soon and names the room that is needed."""
        picture = Picture.join(pictures) if pictures else None
        tiles, prompts = picture.tiles if picture else (), {}
        for n in sorted(range(len(texts)), key=lambda n: -len(texts[n])):
            ids = self._encode(self._mark_up(texts[n], pictures) if pictures else texts[n], lifecycle)
            self.limit.check_prompt(len(ids) - len(tiles), sum(map(len, tiles)))
            prompts[n] = prompt = self.place(ids, picture)
            if len(texts) > 1:
                lifecycle.hold(prompt.ids.nbytes + prompt.features.nbytes + prompt.positions.nbytes)
        return tiles, [prompts[n] for n in range(len(texts))]

    def _encode(self, text: str, lifecycle: Lifecycle) -> list[int]:
        with self.limit.tokenizing(text):
            lifecycle.check()
            return self.tokenizer.encode(text)

    def _list_media(self, messages: Sequence[Message]) -> list[Media]:
        parts = [part for message in messages for part in message.parts if not isinstance(part, str)]
        media = [part if isinstance(part, Media) else Media("image", part, "image") for part in parts]
        for item in media:
            self.processor.check(item)
        self.limit.check_media([item.param for item in media])
        return media

    def _cut_media(
        self,
        media: Sequence[Media],
        processor: Processor,
        texts: Sequence[str],
        lifecycle: Lifecycle,
        shrink: bool = False,
    ) -> list[Picture]:
        """One at a time, so that only one is held at full size. Media that cannot fit are refused by their headers.

        With `shrink`, the pictures of low detail get the largest budget, the same for each, that leaves room to reply.
        """
        reserve = lifecycle.reserve
        own = {item: processor.for_part(item) for item in media if item.kind == "image"}
        if len(media) == 1 and not self.limit.counts_media:  # `reserve` judges whether it takes long.
            return [self._cut(item, own[item], reserve) for item in media]
        sizes = {item: _measure(item, own[item], reserve) for item in own}
        videos = [item for item in media if item.kind == "video"]

        def count(processors: Mapping[Media, Processor]) -> int:
            return sum(sum(each.tile_tokens(*sizes[item])) for item, each in processors.items())

        def lowered(tokens: int) -> dict[Media, Processor]:
            return {item: own[item].shrunk(tokens) for item in own if item.low_detail}

        if self.limit.counts_media:
            text = max(len(self._encode(each, lifecycle)) for each in texts) - len(media)
            if shrink:
                taken = text + count({item: own[item] for item in own if not item.low_detail})
                room = self.limit.room_for_clips(taken) // (2 if videos else 1)
                own |= lowered(bisect.bisect(range(1, processor.max_tokens + 1), room, key=lambda n: count(lowered(n))))
            visual = count(own)
            self.limit.check_prompt(text, visual, exact=False)
        if videos or (len(media) > 1 and sum(map(math.prod, sizes.values())) > SMALL_PIXELS):
            lifecycle.on_long()
        if videos:
            clips = processor.plan_clips(videos, self.limit.room_for_clips(text + visual), self.tokenizer, reserve)
            self.limit.check_prompt(text, visual + clips.tokens, exact=False)
        return [clips.cut(item) if item.kind == "video" else self._cut(item, own[item], reserve) for item in media]

    def _cut(self, item: Media, processor: Processor, reserve: Reserve) -> Picture:
        return self._check_tokens(item.read(lambda *source: processor.cut(open_picture(*source)), reserve))

    def _check_tokens(self, picture: Picture) -> Picture:
        if (tokens := sum(map(len, picture.tiles))) > self.processor.max_tokens:
            raise InputError(
                f"The least pixels in {OPTIONS} enlarge a picture to {tokens} tokens, and this package takes "
                f"{self.processor.max_tokens}. Lower min_pixels, or rebuild with a larger shapes.max_pixels.",
                f"{OPTIONS}.min_pixels",
            )
        return picture

    def _mark_up(self, text: str, pictures: Sequence[Picture]) -> str:
        markups = (picture.markup for picture in pictures)
        return self._placeholder.sub(lambda _: next(markups), text)


def _measure(item: Media, processor: Processor, reserve: Reserve) -> tuple[int, int]:
    """A picture's width and height, from its header. A shape that the model cannot read is refused by its field."""

    def measure(source: Any, _: Reserve | None) -> tuple[int, int]:
        processor.tile_tokens(*(size := measure_picture(source)))
        return size

    return item.read(measure, reserve)
