"""Cuts a stream of JPEG or PNG files, written one after another, into its files."""

import re
from collections.abc import Callable, Iterator

from runtime.watching.frames import Damage, Frame

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
MAX_BYTES = 128 * 2**20  # An uncompressed 8K frame fits.

_START = re.compile(re.escape(JPEG) + b"|" + re.escape(PNG))
# In a scan, FF is followed by a stuffed zero, a restart or padding. Anything else is the next marker.
_MARKER = re.compile(b"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD8, 0xD9, 0xDA
_CHUNK = 2**20


class _Broken(Exception):
    pass


def split(read: Callable[[int], bytes]) -> Iterator[Frame | Damage]:
    """Gives each file as soon as its last byte has come. `read` returns what it has, and nothing at the end."""
    stream, number = _Stream(read), 0
    while stream.find_start():
        try:
            yield Frame(number, stream.take())
        except _Broken as broken:
            yield Damage(f"Frame {number} {broken}.")
        number += 1


class _Stream:
    """Follows each file's structure: a JPEG's thumbnail has an end marker of its own, and any bytes may be in a PNG."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._data = bytearray()
        self._sound = 0  # Up to here the bytes surely belong to this file. After damage, the search resumes there.

    def find_start(self) -> bool:
        """Skips what lies between files. Cameras pad their frames."""
        del self._data[: self._sound]
        while not (start := _START.search(self._data)):
            del self._data[: 1 - len(PNG)]
            if not self._more():
                return False
        del self._data[: start.start()]
        self._sound = 2
        return True

    def take(self) -> bytes:
        self._sound = self._jpeg_end() if self._data.startswith(JPEG) else self._png_end()
        return bytes(self._data[: self._sound])

    def _jpeg_end(self) -> int:
        at = 2
        while True:
            lead, marker = self._bytes(at, 2)
            if lead != 0xFF or marker == _START_OF_IMAGE:
                raise _Broken("is damaged or cut short")
            if marker == _END_OF_IMAGE:
                return at + 2
            if marker == 0xFF:
                at += 1
                continue
            self._sound = at + 2
            at += 2 + int.from_bytes(self._bytes(at + 2, 2), "big")
            if marker == _START_OF_SCAN:
                while not (found := _MARKER.search(self._data, at)):
                    at = max(at, len(self._data) - 1)
                    self._bytes(at, 2)
                at = found.start()

    def _png_end(self) -> int:
        at = len(PNG)
        while True:
            header = self._bytes(at, 8)
            if not header[4:].isalpha():
                raise _Broken("is damaged or cut short")
            self._sound = at
            at += 12 + int.from_bytes(header[:4], "big")
            if header[4:] == b"IEND":
                if self._bytes(at - 4, 4) != b"\xaeB`\x82":  # The checksum of an empty IEND.
                    raise _Broken("is damaged or cut short")
                return at

    def _bytes(self, at: int, count: int) -> bytearray:
        if at + count > MAX_BYTES:
            raise _Broken(f"is damaged, or above the limit of {MAX_BYTES >> 20} MiB")
        while len(self._data) < at + count:
            if not self._more():
                raise _Broken("is damaged or cut short")
        return self._data[at : at + count]

    def _more(self) -> bool:
        self._data += (chunk := self._read(_CHUNK))
        return bool(chunk)
