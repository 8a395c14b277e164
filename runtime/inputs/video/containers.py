"""Tells which container a file is, and whether all of it is there. FFmpeg reads a cut one without complaint."""

import io
import struct
from typing import IO

from runtime.errors import InputError

REMEDY = "Use an MP4, MOV, WebM, MKV or GIF clip."

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
_STILL_BRANDS = (b"ftyphei", b"ftypmif1", b"ftypavif")
_SEGMENT = b"\x18\x53\x80\x67"
_HEAD = 4096


def identify(file: IO[bytes]) -> str:
    """FFmpeg's name for the file's format. Left to guess, it would also follow playlists to other files and hosts."""
    head, size = file.read(_HEAD), file.seek(0, io.SEEK_END)
    if not head:
        raise InputError(f"The clip is empty (0 bytes). {REMEDY}")
    if head.startswith((b"\xff\xd8\xff", b"\x89PNG")) or head.startswith(_STILL_BRANDS, 4):
        raise InputError("The clip is a still picture. Send it in an image_url part.")
    if head.startswith(_FIRST_BOXES, 4):
        name, whole = "mov", _boxes_fit(file, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        name, whole = "matroska", _segment_fits(head, size)
    elif head.startswith(b"GIF8"):
        file.seek(max(0, size - 64))
        name, whole = "gif", b"\0;" in file.read()  # The last block's end, and the trailer.
    else:
        raise InputError(f"The clip is damaged, or not a video in a supported format. {REMEDY}")
    if not whole:
        raise damaged("the file ends early")
    file.seek(0)
    return name


def damaged(cause: str) -> InputError:
    return InputError(f"The clip is damaged or truncated ({cause}). Save or send the whole file again.")


def _boxes_fit(file: IO[bytes], size: int) -> bool:
    start = 0
    while start + 8 <= size:
        file.seek(start)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        if length < 8:  # It runs to the file's end.
            break
        if (start := start + length) > size:
            return kind not in (b"moov", b"moof", b"mdat")  # Some cameras append data of their own.
    return True


def _segment_fits(head: bytes, size: int) -> bool:
    field = head.partition(_SEGMENT)[2]
    if not field or not field[0]:
        return False
    width = 9 - field[0].bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording has it.
    length = int.from_bytes(field[:width], "big") & unknown
    return length == unknown or len(head) - len(field) + width + length <= size
