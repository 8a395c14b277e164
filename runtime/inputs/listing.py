"""Finds the pictures in a folder and below it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# The last four cannot be read. They are listed so that each is reported, and not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
    | {".heic", ".heif", ".avif", ".jxl"}
)


class Listing(NamedTuple):
    pictures: list[str]
    others: list[str]
    """These two are paths within the folder."""
    unread: list[str]
    """A message for each folder that cannot be read."""


def list_pictures(root: Path) -> Listing:
    """Hidden files, such as macOS's `._a.jpg`, are in no list."""
    names: list[str] = []
    others: list[str] = []
    closed: list[OSError] = []
    for parent, folders, files in os.walk(root, onerror=closed.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            (names if path.suffix.lower() in SUFFIXES else others).append(str(path.relative_to(root)))
    unread = [f"Cannot read {error.filename}: {error.strerror}." for error in closed]
    return Listing(sorted(names, key=_natural), others, unread)


def _natural(name: str) -> tuple[list[list[str | int]], str]:
    """As a file manager sorts, so that frame2 comes before frame10."""
    parts = [re.split(r"([0-9]+)", part) for part in name.casefold().split(os.sep)]  # noqa: PTH206
    return [[int(run) if n % 2 else run for n, run in enumerate(part)] for part in parts], name
