"""Tells what kind of source a command line names, and opens it."""

import importlib.util
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from runtime.errors import InputError, install_extra
from runtime.inputs.listing import SUFFIXES
from runtime.inputs.pictures import open_file
from runtime.watching.folder import open_folder
from runtime.watching.frames import Damage, Frame, Source
from runtime.watching.pipe import Pipe
from runtime.watching.splitting import JPEG, PNG, split

# Pictures in a row, or the multipart stream of an MJPEG camera, which only has headers between them.
_PICTURES = (JPEG, PNG, b"--")
_SCHEME = re.compile(r"([a-z][a-z0-9+]*):/", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://(?:[^/?#]*@)?(?P<host>(?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)(?P<rest>[/?#].*)?")


def hide_password(argument: str) -> str:
    """A URL's scheme and host alone, as some cameras take their password in the path. Other text stays as it is."""
    if not (scheme := re.search(r"\w+://", argument)):
        return argument
    address = _ADDRESS.fullmatch(argument, scheme.start())
    # With another `@` further on, what looks like the host may be the user and the password's start.
    return argument[: scheme.end()] + (address["host"] if address and "@" not in (address["rest"] or "") else "…")


def open_source(given: str, live: bool, size: str | None, stop: threading.Event, say: Callable[[str], None]) -> Source:
    """Refuses what it can without waiting. Its frames end when `stop` is set."""
    path = Path(given).expanduser()
    scheme = None if given == "-" else _SCHEME.match(given.strip())
    device = not scheme and path.is_char_device() and given != "/dev/stdin"
    if size and not device:
        raise InputError("--size is for a V4L2 device, such as /dev/video0. Leave it out.")
    if scheme:
        return Source(_open_url(scheme[1].lower(), given.strip()[scheme.end(1) :], stop, say), live=True)
    if device:
        _need_pyav()
        from runtime.watching.camera import read_device

        return Source(read_device(given, size, stop, say), live=True)
    if given in ("-", "/dev/stdin"):
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("Nothing is piped to standard input. Pipe frames in, or name another source.")
        return _open_file(sys.stdin.buffer, "Standard input", live, stop)
    if not given or not path.exists():
        raise InputError(
            f"There is no {hide_password(given).rpartition('@')[2]!r}. "
            "Give a device, an rtsp:// URL, a video, a folder, or - for standard input."
        )
    if live and not path.is_fifo():
        raise InputError("--live is for a pipe: every frame of a file or a folder is answered. Leave it out.")
    if path.is_dir():
        return open_folder(path, say)
    if path.suffix.lower() in SUFFIXES - {".gif"} and path.is_file():
        return Source(iter([Frame(0, path, {"file": path.name})]), total=1)
    return _open_file(open_file(path, "video"), given, live, stop)


def _open_url(scheme: str, rest: str, stop: threading.Event, say: Callable[[str], None]) -> Iterator[Frame]:
    if scheme not in ("rtsp", "rtsps"):
        raise InputError(f"Only RTSP URLs are read, not {scheme}. Pipe it in: ffmpeg -i URL -f image2pipe - | …")
    if not _ADDRESS.fullmatch(url := scheme + rest):
        raise InputError(
            "The URL is not of the form rtsp://USER:PASSWORD@HOST:PORT/PATH. "
            "Put it in quotes, and in a password write / as %2F, ? as %3F and # as %23."
        )
    _need_pyav()
    from runtime.watching.camera import read_stream

    return read_stream(url, hide_password(url), stop, say)


def _open_file(file: IO[bytes], name: str, live: bool, stop: threading.Event) -> Source:
    if not file.seekable():
        return Source(_read_pipe(file, name, live, stop), live)
    head = file.read(len(PNG))
    file.seek(0)
    if not head:
        raise InputError(f"{name} is empty (0 bytes). Name another source.")
    if head.startswith(_PICTURES):
        return Source(_split_file(file))
    _need_pyav()
    from runtime.watching.video import open_video

    return open_video(file, name)


def _split_file(file: IO[bytes]) -> Iterator[Frame | Damage]:
    with file:
        yield from split(file.read)


def _read_pipe(file: IO[bytes], name: str, live: bool, stop: threading.Event) -> Iterator[Frame | Damage]:
    pipe = Pipe(file, stop)
    if not (head := pipe.peek(len(PNG))):
        raise InputError(f"{name} ended before its first frame. Check the program that writes to it.")
    if head.startswith(_PICTURES):
        yield from split(pipe.read)
    else:
        _need_pyav()
        from runtime.watching.video import read_piped

        yield from read_piped(pipe, name, live, stop)


def _need_pyav() -> None:
    if not importlib.util.find_spec("av"):
        raise InputError(
            f"This source needs PyAV, which is missing. Piped JPEG or PNG frames do not. {install_extra('video')}"
        )
