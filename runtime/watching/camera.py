"""A V4L2 device or an RTSP stream, opened again whenever it drops."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator

import av

from runtime.errors import InputError
from runtime.inputs.video.reading import ANY_TAGS
from runtime.watching.frames import Frame
from runtime.watching.video import BOUND, keep_up

FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0
SILENCE_SECONDS = 10.0

_STEADY_SECONDS = 10.0
# TCP loses no packets, and UDP remains for a camera without it.
_RTSP = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
_LOGIN = "Check the user and the password, and percent-encode any punctuation in them"
_RTSP_MISTAKES: dict[type[Exception], str] = {
    av.error.HTTPUnauthorizedError: _LOGIN,
    av.error.HTTPForbiddenError: _LOGIN,
    av.error.HTTPNotFoundError: "Check the stream's path in the camera's manual",
    av.error.ProtocolNotFoundError: "This build of PyAV lacks the protocol, so pipe the stream in from ffmpeg",
}
_DEVICE_MISTAKES: dict[type[Exception], str] = {
    PermissionError: "Add your user to the video group",
    Exception: "Check that it is a capture device (v4l2-ctl --list-devices), and that no other program has it",
}


def read_stream(url: str, name: str, stop: threading.Event, say: Callable[[str], None]) -> Iterator[Frame]:
    """`name` stands for the URL in messages."""
    options = _RTSP | {"timeout": str(int(SILENCE_SECONDS * 1e6))}
    return _reconnecting(url, "rtsp", options, _RTSP_MISTAKES, name, stop, say)


def read_device(path: str, size: str | None, stop: threading.Event, say: Callable[[str], None]) -> Iterator[Frame]:
    return _reconnecting(path, "v4l2", {"video_size": size} if size else {}, _DEVICE_MISTAKES, path, stop, say)


def _reconnecting(
    address: str,
    kind: str,
    options: dict[str, str],
    mistakes: dict[type[Exception], str],
    name: str,
    stop: threading.Event,
    say: Callable[[str], None],
) -> Iterator[Frame]:
    """A mistake ends it, unless the camera has worked before: one that is restarting may give any error."""
    numbers, wait, worked, lost = itertools.count(), FIRST_WAIT, False, False
    while True:
        since, cause = None, "The stream ended"
        try:
            container = av.open(address, "r", kind, BOUND | options, timeout=SILENCE_SECONDS, **ANY_TAGS)
            for frame in keep_up(container, numbers, stop):
                if lost:
                    say(f"Connected to {name}.")
                since, worked, lost = since or time.monotonic(), True, False
                yield frame
        except av.FFmpegError as error:  # Its text holds the whole URL, so only `strerror` may be shown.
            silent = isinstance(error, av.error.ExitError)
            cause = f"Nothing came for {SILENCE_SECONDS:g} s" if silent else str(error.strerror)
            remedy = next((remedy for mistake, remedy in mistakes.items() if isinstance(error, mistake)), None)
            if remedy and not worked:
                raise InputError(f"Cannot open {name}: {cause}. {remedy}.") from None
        except InputError:
            if not worked:
                raise
            cause = "It sends no video"
        if stop.is_set():
            return
        if since and time.monotonic() - since >= _STEADY_SECONDS:
            wait = FIRST_WAIT
        say(f"{'Lost' if since else 'Cannot open'} {name}: {cause}. Trying again in {wait:g} s.")
        if stop.wait(wait):
            return
        wait, lost = min(2 * wait, LONGEST_WAIT), True
