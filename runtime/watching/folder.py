"""The pictures in a folder and below it."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from runtime.errors import InputError
from runtime.watching.frames import Damage, Frame, Source

# The last four cannot be read. They are listed so that each is reported, and not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
    | {".heic", ".heif", ".avif", ".jxl"}
)


def open_folder(root: Path, say: Callable[[str], None]) -> Source:
    """Hidden files, such as macOS's `._a.jpg`, are not pictures."""
    names: list[str] = []
    others: list[str] = []
    closed: list[OSError] = []
    for parent, folders, files in os.walk(root, onerror=closed.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            (names if path.suffix.lower() in SUFFIXES else others).append(str(path.relative_to(root)))
    unread = [f"Cannot read {error.filename}: {error.strerror}." for error in closed]
    if not names:
        raise InputError(
            unread[0] if unread else f"{root} holds no JPEG, PNG, WebP, BMP, TIFF or GIF picture. Name another source."
        )
    if others:
        say(f"Leaving out what is not named as a picture: {len(others):,} of the files, such as {min(others)}.")

    def frames() -> Iterator[Frame | Damage]:
        yield from (Damage(message, 0) for message in unread)
        for number, name in enumerate(sorted(names, key=_natural)):
            yield Frame(number, root / name, {"file": name})

    return Source(frames(), total=len(names))


def _natural(name: str) -> tuple[list[list[str | int]], str]:
    """As a file manager sorts, so that frame2 comes before frame10."""
    parts = [re.split(r"([0-9]+)", part) for part in name.casefold().split(os.sep)]  # noqa: PTH206
    return [[int(run) if n % 2 else run for n, run in enumerate(part)] for part in parts], name
