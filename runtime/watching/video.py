"""Every frame of a video file, or of a container in a pipe."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

import av
from av.container import InputContainer
from PIL import Image

from runtime.errors import InputError
from runtime.inputs.video.containers import identify
from runtime.inputs.video.reading import ANY_TAGS, MAX_PIXELS, THREADS, resting, to_rgb, turn_of, video_stream
from runtime.watching.frames import Damage, Frame, Source
from runtime.watching.handover import Handover
from runtime.watching.pipe import Pipe

BOUND = {"max_pixels": str(MAX_PIXELS)}

_MAX_PACKETS = 600  # Twenty seconds of a camera. Key frames come far more often.
_MAX_HELD = 17  # H.264 and H.265 may hold 16 frames back, to put them in order.
_CHECKED_FORMATS = ("mov", "matroska", "gif")
_PIPED_MP4 = "An MP4 whose index is at its end cannot be piped: give its path"


def open_video(file: IO[bytes], name: str) -> Source:
    """A file that is not a video is refused now, before the slow load."""
    container = _open(file, name, "Give a video, a picture or a folder of them, or save the file again")
    try:
        stream = video_stream(container)
    except InputError:
        container.close()
        raise
    seconds = (container.duration or 0) / av.time_base
    total = stream.frames or round(seconds * float(stream.average_rate or 0))

    def frames() -> Iterator[Frame | Damage]:
        checked = container.format.name.partition(",")[0] in _CHECKED_FORMATS
        with file:
            yield from _every_frame(container, stream, name, "Save it again")
            if checked:
                try:
                    file.seek(0)
                    identify(file)
                except InputError as error:
                    yield Damage(f"{name}: {error}", 0)

    return Source(frames(), total=total or None)


def read_piped(pipe: Pipe, name: str, live: bool, stop: threading.Event) -> Iterator[Frame | Damage]:
    container = _open(pipe, name, f"Pipe in JPEG or PNG pictures, MPEG-TS or Matroska. {_PIPED_MP4}")
    if live:
        yield from keep_up(container, itertools.count(), stop)
    else:
        yield from _every_frame(container, video_stream(container), name, _PIPED_MP4)


def keep_up(container: InputContainer, numbers: Iterator[int], stop: threading.Event) -> Iterator[Frame]:
    """Reads a live stream as fast as it comes. A decoder that falls behind skips to the next key frame."""
    try:
        if not container.streams.video or not (stream := container.streams.video[0]).codec_context:
            raise InputError("The source has no video that PyAV can decode. Choose a stream in H.264, H.265 or MJPEG.")
    except InputError:
        container.close()
        raise
    decoder = _Decoder(stream, "SLICE")  # Threads that take a frame each would hold as many frames back.

    def packets() -> Iterator[tuple[int, "av.Packet[Any]"]]:
        with container:
            # Ahead of its first key frame, H.265 decodes to grey. Some streams never mark one.
            counted = enumerate(packet for packet in container.demux(stream) if packet.size)
            for _, packet in itertools.dropwhile(lambda p: not p[1].is_keyframe and p[0] < _MAX_PACKETS, counted):
                yield next(numbers), _copy(packet)

    def decode(packet: "av.Packet[Any] | None") -> Iterator[Frame]:
        try:
            for frame in decoder.decode(packet):
                number = held.popleft() if held else next(numbers)
                if not frame.is_corrupt:
                    yield Frame(number, decoder.picture(frame))
        except av.FFmpegError:  # A lost packet spoils a few frames, and more are coming.
            if held:
                held.pop()

    held: deque[int] = deque(maxlen=_MAX_HELD)
    for number, packet in Handover(packets(), stop, _MAX_PACKETS, lambda item: item[1].is_keyframe):
        held.append(number)
        yield from decode(packet)
    yield from decode(None)


class _Decoder:
    """It keeps nothing of the container, which another thread may close."""

    def __init__(self, stream: av.VideoStream, threads: str) -> None:
        self._context = context = stream.codec_context
        context.options, context.thread_type, context.thread_count = dict(BOUND), threads, THREADS
        self._stretch = float(stream.sample_aspect_ratio or 1)
        self._turns: list[Image.Transpose | None] = []

    def decode(self, packet: "av.Packet[Any] | None") -> Iterable[av.VideoFrame]:
        return self._context.decode(packet)

    def picture(self, frame: av.VideoFrame) -> "functools.partial[Image.Image]":
        if not self._turns:  # Once: a frame whose side data was read is freed only by the garbage collector.
            self._turns.append(turn_of(frame))
        return functools.partial(_as_shown, frame, self._stretch, self._turns[0])


def _as_shown(frame: av.VideoFrame, stretch: float, turn: Image.Transpose | None) -> Image.Image:
    image = to_rgb(frame)
    if stretch != 1:
        image = image.resize((max(1, round(image.width * stretch)), image.height), Image.Resampling.BICUBIC)
    return image if turn is None else image.transpose(turn)


def _copy(packet: "av.Packet[Any]") -> "av.Packet[Any]":
    """A V4L2 packet, and a raw frame made of it, is the driver's own buffer: it is unmapped when the device closes."""
    copy: av.Packet[Any] = av.Packet(packet.size)
    copy.update(cast(Any, packet))  # It takes any buffer.
    copy.pts, copy.dts, copy.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
    return copy


def _open(file: Any, name: str, remedy: str) -> InputContainer:
    try:
        # With no protocol allowed, a playlist cannot open the files and hosts that it names.
        container: InputContainer = av.open(file, "r", None, BOUND, {"protocol_whitelist": "none"}, **ANY_TAGS)
    except (av.FFmpegError, OSError):
        raise InputError(f"{name} is damaged, or not in a known format. {remedy}.") from None
    if container.format.name == "tty":  # FFmpeg would draw a text file.
        container.close()
        raise InputError(f"{name} is text. {remedy}.")
    return container


def _every_frame(container: InputContainer, stream: av.VideoStream, name: str, remedy: str) -> Iterator[Frame | Damage]:
    tick, rate = float(stream.time_base or 0), float(stream.guessed_rate or 25)
    number, origin, position = 0, None, 0.0
    decoder = _Decoder(stream, "AUTO")
    with container, resting(stream):
        for frame in _decode_all(container, stream, decoder):
            if isinstance(frame, av.FFmpegError):
                yield Damage(f"{name} is damaged after {position:.2f} s ({frame.strerror}).", 0)
                continue
            if frame.pts is None:  # A bare H.264 stream has no clock.
                position = number / rate
            else:
                origin = frame.pts if origin is None else origin
                position = (frame.pts - origin) * tick
            if frame.is_corrupt:
                yield Damage(f"Frame {number} of {name}, at {position:.2f} s, is damaged.")
            else:
                yield Frame(number, decoder.picture(frame), {"position": round(position, 3)})
            number += 1
    if not number:
        raise InputError(f"{name} has no frame that can be decoded. {remedy}.")


def _decode_all(
    container: InputContainer, stream: av.VideoStream, decoder: _Decoder
) -> Iterator[av.VideoFrame | av.FFmpegError]:
    def decode(packet: "av.Packet[Any] | None") -> Iterable[av.VideoFrame | av.FFmpegError]:
        try:
            return decoder.decode(packet)
        except av.FFmpegError as error:
            return [error]

    try:
        for packet in container.demux(stream):
            if packet.size:  # The decoder would take an empty one, which repeats a frame, for the end.
                yield from decode(packet)
    except av.FFmpegError as error:
        yield error
    yield from decode(None)
