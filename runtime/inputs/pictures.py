"""Turns a picture, however it was saved, into upright 8-bit RGB."""

import binascii
import contextlib
import io
import os
import reprlib
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from runtime.errors import InputError

PictureSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray
# Called with the pixels that a request is about to hold decoded, in place of any that it held. It may wait for memory,
# and raises if nobody wants the result any more.
Reserve: TypeAlias = Callable[[int], None]

MAX_PIXELS = 110_000_000  # Just above a 108-megapixel phone camera.

# Pillow has dozens of other decoders, some of which run outside programs. JPEG's also opens MPO.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")
_REMEDY = "Use a JPEG, PNG, WebP, BMP, TIFF or GIF picture."
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_OTHER_KINDS = (
    ("an HEIC picture", 4, (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")),
    ("an AVIF picture", 4, (b"ftypavi",)),
    ("a JPEG XL picture", 0, (b"\xff\x0a", b"\0\0\0\x0cJXL ")),
    ("a video", 4, (b"ftyp",)),
    ("a video", 0, (b"\x1a\x45\xdf\xa3",)),
    ("a PDF document", 0, (b"%PDF",)),
    ("markup, such as SVG or a web page", 0, (b"<",)),
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# An image from `Image.open` reads its file on first use, which two threads must not do at once.
_callers_images = threading.Lock()


def open_picture(source: PictureSource, reserve: Reserve | None = None) -> Image.Image:
    """Decodes a path, a file's bytes, a PIL image or a uint8 RGB array. Treat the result as read-only.

    The EXIF orientation is applied and transparency goes on white. An animated file gives its first frame.
    """
    with _opened(source) as (image, name):
        if image is source:
            with _callers_images:
                return _normalise(image, name)
        if reserve:
            reserve(image.width * image.height)
        return _normalise(image, name)


def measure_picture(source: PictureSource) -> tuple[int, int]:
    """The width and height in a picture's header. Its orientation may swap them."""
    with _opened(source) as (image, _):
        return image.size


def read_data_url(url: str, noun: str = "picture", media_type: str = "image/jpeg") -> bytes:
    """The bytes in a base64 data URL. Its own media type is ignored: clients often get it wrong."""
    header, comma, payload = url.lstrip().partition(",")
    if not comma or header[:5].lower() != "data:" or header.rstrip()[-7:].lower() != ";base64":
        raise InputError(
            f"The {noun}'s URL, {reprlib.repr(url)}, is not a base64 data URL. Send the {noun} itself, as "
            f"data:{media_type};base64,<the file in base64>. No path is ever read, and an address is fetched only by "
            "a server that lists its host in --allow-media-host.",
            "image",
        )
    if "%" in payload:
        payload = urllib.parse.unquote(payload)
    # The decoder skips line breaks and spare padding. It would skip the URL-safe alphabet's two letters as well.
    payload = payload.replace("-", "+").replace("_", "/")
    try:
        return binascii.a2b_base64(payload if payload.endswith("==") else payload + "==")
    except ValueError:
        raise InputError(
            f"The {noun}'s base64 is damaged or cut short. Encode the whole file again.", "image"
        ) from None


def open_file(path: str | os.PathLike[str], noun: str) -> io.BufferedReader:
    """Opens a user's file for reading, or says why it cannot."""
    try:
        return Path(path).expanduser().open("rb")
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {str(path)[:300]!r}: {cause}. Give a {noun} file's path.", "image") from None


@contextlib.contextmanager
def _opened(source: PictureSource) -> Iterator[tuple[Image.Image, str]]:
    """An image of which only the header need be read, and what to call it."""
    name = "The picture"
    if isinstance(source, (bytes, bytearray, memoryview)):
        data = bytes(source)
        yield _read_header(io.BytesIO(data), data[:16], name), name
    elif isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise InputError(f"{reprlib.repr(source)} is a URL. Give the picture's path or its bytes instead.", "image")
    elif isinstance(source, (str, os.PathLike)):
        with open_file(source, "picture") as file:
            yield _read_header(file, file.peek(16)[:16], str(source)), str(source)
    elif isinstance(source, Image.Image):
        _check_size(*source.size, name)
        yield source, name
    elif isinstance(source, np.ndarray):
        yield _from_array(source), name
    else:
        raise InputError(
            f"A picture must be a path, a file's bytes, a PIL image or an RGB array, not {type(source).__name__}.",
            "image",
        )


def _read_header(file: IO[bytes], start: bytes, name: str) -> Image.Image:
    if not start:
        raise InputError(f"{name} is empty (0 bytes). {_REMEDY}", "image")
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise _unidentified(start, name) from None
    except Exception as error:  # Pillow's parsers raise a dozen kinds of error on damaged files.
        raise _undecodable(name, error) from None
    _check_size(*image.size, name)
    return image


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise InputError(
            f"A picture's array must be uint8 RGB of shape (height, width, 3), not {array.dtype} of shape "
            f"{array.shape}. Convert it, or pass a PIL image.",
            "image",
        )
    _check_size(array.shape[1], array.shape[0], "The picture")
    return Image.fromarray(array)


def _normalise(image: Image.Image, name: str) -> Image.Image:
    try:
        image.load()
        turn = _turn(image)  # After loading, which already turns a TIFF upright and removes its tag.
        result = _to_rgb(image, name)
    except InputError:
        raise
    except Exception as error:
        raise _undecodable(name, error) from None
    if turn is not None:
        result = result.transpose(turn)
    if result is not image:
        result.info = {}  # Or opening the result again would turn it twice.
    return result


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose metadata is damaged as it is stored.
        return None


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_8_bits(image, name)
    return on_white(image)


def on_white(image: Image.Image) -> Image.Image:
    """An 8-bit image as RGB, with white behind whatever is transparent."""
    if image.has_transparency_data:
        layer = image.convert("LA") if image.mode == "La" else image
        layer = layer if layer.mode == "RGBA" else layer.convert("RGBA")  # Converting to the same mode copies.
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Scales deep grey. Pillow's own conversion clips it at 255, which leaves a white picture."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    # Modes I and F do not say what white is, so it is the first customary value that the pixels fit under.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if low >= 0 and high <= white), None)
    if white is None:
        raise InputError(f"{name} has values from {low} to {high}. Save it with 8 or 16 bits a channel.", "image")
    # The high byte is what Pillow keeps of 16-bit colour.
    grey = (values // 256 if white == 65535 else np.rint(values * (255 / white))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _check_size(width: int, height: int, name: str) -> None:
    if width * height == 0:
        raise InputError(f"{name} is {width}×{height}, so it has no pixels. Give one of at least 1×1.", "image")
    if width * height > MAX_PIXELS:
        raise _too_large(f"{name}, at {width}×{height},")


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it first.", "image")


def _undecodable(name: str, error: Exception) -> InputError:
    if isinstance(error, (Image.DecompressionBombError, Image.DecompressionBombWarning)):
        return _too_large(name)
    cause = str(error) or "its file is closed"  # Pillow asserts that, with no message.
    return InputError(f"{name} is damaged or truncated ({cause}). Save or send the whole file again.", "image")


def _unidentified(start: bytes, name: str) -> InputError:
    if start.startswith(_SIGNATURES) or start[8:12] == b"WEBP":
        return _undecodable(name, ValueError("its header cannot be read"))
    for kind, offset, signatures in _OTHER_KINDS:
        if start.startswith(signatures, offset):
            return InputError(f"{name} is {kind}, which is not supported. {_REMEDY}", "image")
    return InputError(f"{name} is not an image in a known format. {_REMEDY}", "image")
