"""What differs between model families in how media become tiles and prompt text. Each family subclasses `Processor`."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from msgspec import Struct
from PIL import Image

from runtime.core.protocol import Tile
from runtime.errors import InputError
from runtime.media.pictures import Reserve
from runtime.package.tokenizer import Tokenizer

_T = TypeVar("_T")

OPTIONS = "mm_processor_kwargs"


@dataclass(frozen=True, eq=False)
class Media:
    """A picture or a clip that is not decoded yet. `kind` is `image` or `video`."""

    kind: str
    source: Any = field(repr=False)
    param: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """The limits that its own part sets, by the names in Qwen's `qwen_vl_utils`."""
    low_detail: bool = False
    """OpenAI's `detail: "low"`: a picture may shrink where its request would otherwise not fit."""

    def refuse_option(self, name: str, cause: str) -> InputError:
        param = f"{self.param.rpartition(']')[0]}].{name}"
        return InputError(f"{param} {cause}", param)

    def read(self, reader: Callable[[Any, Reserve | None], _T], reserve: Reserve | None) -> _T:
        """Calls `reader`, which must keep nothing at full size, and releases its pixels. Errors name their field."""
        try:
            return reader(self.source, reserve)
        except InputError as error:
            # Its traceback holds the pixels, so it must not outlive their reservation.
            cause, param = str(error), "region" if error.param == "region" else self.param
        finally:
            if reserve:
                reserve(0)
        raise InputError(cause, param)


@dataclass(frozen=True)
class Picture:
    """The tiles of one picture or clip, or of all that a request holds, in the prompt's order."""

    tiles: tuple[Tile, ...]
    markup: str
    """What replaces the chat template's placeholders. It holds an image or video token for each tile."""
    spatial: bool = False
    """Whether a tile's tokens take M-RoPE positions from its rows and columns. Otherwise they count on as text does."""

    @staticmethod
    def join(parts: Sequence["Picture"]) -> "Picture":
        tiles = tuple(tile for part in parts for tile in part.tiles)
        return Picture(tiles, "".join(part.markup for part in parts), parts[0].spatial)


class Clips(Protocol):
    """A request's clips, whose frames are chosen and not yet decoded."""

    tokens: int

    def cut(self, item: Media) -> Picture: ...


class Processor(Struct, frozen=True, tag_field="family"):
    """Its fields are stored in the manifest. The defaults here are those of a model that reads no media."""

    uniform_tiles: ClassVar[bool] = True
    """Whether every tile has the same size, so that no vision program needs padding."""
    frames_per_patch: ClassVar[int] = 1

    @property
    def max_tokens(self) -> int:
        """The most tokens of any one picture."""
        return 0

    @property
    def patches_per_token(self) -> int:
        return 0

    @property
    def placeholders(self) -> dict[str, str]:
        """For each kind of media that it reads, the token that stands for one in a prompt."""
        return {}

    @property
    def transformers_size(self) -> dict[str, int]:
        """The `size` at which transformers' image processor resizes alike."""
        return {}

    def placeholder_pattern(self, kind: str) -> str:
        """Matches what the chat template writes for one picture or clip."""
        return re.escape(self.placeholders[kind])

    def check(self, item: Media) -> None:
        """Refuses a kind of media that it does not read."""
        if not self.placeholders:
            raise InputError(
                f"This model reads text alone. Leave the {item.kind} out, or build a vision model.", item.param
            )
        if item.kind not in self.placeholders:
            raise InputError("This model reads no video. Send some frames as images, or build Qwen3-VL.", item.param)

    def canonical_size(self, width: int, height: int) -> tuple[int, int]:
        """A size within the pixel budget that gives the same tiles as this one."""
        return width, height

    def tile_tokens(self, width: int, height: int) -> list[int]:
        """The tokens of each tile of a picture of this size."""
        return []

    def sizes_filling(self, buckets: Sequence[int], declared: Collection[int]) -> list[tuple[int, int]]:
        """Picture sizes that exercise these padded vision buckets, and none of the `declared` ones."""
        return [(300, 500)]

    def cut(self, image: Image.Image) -> Picture:
        raise InputError("This model reads text alone. Leave the picture out, or build a vision model.", "messages")

    def cut_frames(self, earlier: Image.Image, later: Image.Image) -> Picture:
        """The shortest clip, with no timestamp."""
        raise InputError("This model reads no video.")

    def plan_clips(self, clips: Sequence[Media], room: int, tokenizer: Tokenizer, reserve: Reserve | None) -> Clips:
        """Chooses the clips' frames, so that they take at most `room` tokens if any choice can."""
        raise InputError("This model reads no video.", clips[0].param)

    def with_options(self, kwargs: Mapping[str, Any], kinds: Collection[str]) -> "Processor":
        """Applies vLLM's `mm_processor_kwargs`, which may only lower the limits. `kinds` are the request's media."""
        given = dict(kwargs)
        if given.get("do_sample_frames") is True:  # Qwen's own examples send it, and frames are always sampled.
            del given["do_sample_frames"]
        if not isinstance(size := given.pop("size", None) or {}, Mapping):
            raise refuse_option("size", 'must be an object, such as {"longest_edge": 262144}.')
        given |= {f"size.{name}": value for name, value in size.items()}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            self._check_option(name)
            if fault := number_fault(name, value):
                raise refuse_option(name, fault)
        return self._lowered(given, kinds) if given else self

    def for_part(self, item: Media) -> "Processor":
        """Applies a part's own options, which may only lower the limits further."""
        for name in item.options:
            raise item.refuse_option(name, f"is not supported by this model. Leave it out, or use {OPTIONS}.")
        return self

    def within(self, max_pixels: int) -> "Processor":
        """Applies a question's `max_pixels`, which may only lower the limit further."""
        raise InputError("This model reads text alone. Leave max_pixels out, or build a vision model.", "max_pixels")

    def shrunk(self, tokens: int) -> "Processor":
        """One whose pictures take no more than about so many tokens, or else the fewest that the model can read."""
        return self

    @property
    def _option_names(self) -> tuple[str, ...]:
        return ()

    def _check_option(self, name: str) -> None:
        if name not in (known := self._option_names):
            takes = f"This package takes {', '.join(known)}." if known else "This model reads text alone."
            raise refuse_option(name, f"is not supported. {takes} Leave it out.")

    def _lowered(self, given: Mapping[str, Any], kinds: Collection[str]) -> "Processor":
        return self


class TextProcessor(Processor, frozen=True, tag="text"):
    """Qwen3 and Llama."""


def patchify(image: Image.Image, patch: int, merge: int) -> np.ndarray:
    """A view [rows, columns, merge, merge, patch, patch * 3] of a picture, whose sides are whole tokens."""
    rows, columns = image.height // (patch * merge), image.width // (patch * merge)
    return np.asarray(image).reshape(rows, merge, patch, columns, merge, patch * 3).transpose(0, 3, 1, 4, 2, 5)


def to_tile(image: Image.Image, patch: int, merge: int) -> Tile:
    """Of a picture whose sides are multiples of `patch * merge`."""
    rows, columns = (patches := patchify(image, patch, merge)).shape[:2]
    return Tile(patches.reshape(rows * columns, merge * merge, -1), rows, columns)


def number_fault(name: str, value: Any) -> str | None:
    """What is wrong with an option's value, if anything."""
    wanted, kind = ((int, float), "number") if name == "fps" else (int, "whole number")
    if isinstance(value, bool) or not isinstance(value, wanted) or not 0 < value < math.inf:
        return f"must be a {kind} above 0, not {reprlib.repr(value)}."
    return None


def pixels_outside(max_pixels: int, least: int, most: int) -> InputError:
    remedy = "Raise it." if max_pixels < least else "Lower it, or rebuild with a larger shapes.max_pixels."
    allowed = f"{least} to {most}" if least < most else most
    return InputError(f"max_pixels is {max_pixels}, and this package takes {allowed}. {remedy}", "max_pixels")


def option_above(name: str, value: float, limit: float, key: str) -> InputError:
    cause = f"is {value}, and this package takes {limit}. Lower it, or rebuild with a larger {key}."
    return refuse_option(name, cause)


def refuse_option(name: object, cause: str) -> InputError:
    param = f"{OPTIONS}.{str(name).encode(errors='replace').decode()[:100]}"
    return InputError(f"{param} {cause}", param)
