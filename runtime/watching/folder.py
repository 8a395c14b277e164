"""A folder of pictures, as a source."""

from collections.abc import Callable, Iterator
from pathlib import Path

from runtime.errors import InputError
from runtime.inputs.listing import list_pictures
from runtime.watching.frames import Damage, Frame, Source


def open_folder(root: Path, say: Callable[[str], None]) -> Source:
    names, others, unread = list_pictures(root)
    if not names:
        raise InputError(
            unread[0] if unread else f"{root} holds no JPEG, PNG, WebP, BMP, TIFF or GIF picture. Name another source."
        )
    if others:
        say(f"Leaving out what is not named as a picture: {len(others):,} of the files, such as {min(others)}.")

    def frames() -> Iterator[Frame | Damage]:
        yield from (Damage(message, 0) for message in unread)
        for number, name in enumerate(names):
            yield Frame(number, root / name, {"file": name})

    return Source(frames(), total=len(names))
