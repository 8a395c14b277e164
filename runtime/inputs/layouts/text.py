"""A model that reads text alone."""

from typing import ClassVar, NoReturn

from msgspec import Struct
from PIL import Image

from runtime.errors import InputError


class TextLayout(Struct, frozen=True, tag="text", tag_field="family"):
    uniform_tiles: ClassVar[bool] = True
    max_tokens: ClassVar[int] = 0

    def tile_tokens(self, width: int, height: int) -> list[int]:
        return []

    def cut(self, image: Image.Image) -> NoReturn:
        raise InputError("This model reads text alone. Leave the picture out, or build a vision model.", "messages")
