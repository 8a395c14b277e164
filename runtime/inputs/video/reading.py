"""Reads a clip with PyAV in two passes: every frame's time with no decoding, and later the chosen frames alone."""

import contextlib
import io
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from runtime.errors import InputError
from runtime.inputs.pictures import Reserve, on_white, open_file
from runtime.inputs.video.containers import REMEDY, damaged, identify

ClipSource: TypeAlias = os.PathLike[str] | bytes | bytearray | memoryview

MAX_PIXELS = 36_000_000  # Just above 8K. It is below a picture's limit, as a decoder keeps several frames.
MAX_HOURS = 6
MAX_FRAMES = 1_000_000

# In pictures' worth of memory: the decoder's frames, and the one that is being converted.
_FRAMES_HELD = 3
THREADS = min(4, os.cpu_count() or 1)
# Older PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if hasattr(InputContainer, "metadata_errors") else {}
# By the signs of a display matrix's first two rows.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Clip:
    """What the first pass learns. It takes a few numbers a frame."""

    size: tuple[int, int]
    """As a player shows it: upright, with square pixels."""
    times: np.ndarray
    """Each frame's, in seconds from the first, in order."""
    rate: float
    """Frames a second: their mean, unless `steady`."""
    steady: bool
    stamps: np.ndarray
    """The same times as the file has them."""
    keys: np.ndarray
    """[key frames, 2]: the stamp of each, and which packet it is."""
    turn: Image.Transpose | None
    stored_pixels: int


def survey(source: ClipSource, reserve: Reserve | None) -> Clip:
    """Decodes one frame, which alone tells the orientation."""
    with _opened(source) as (container, stream):
        stamps, keys = _index(container, stream)
        times, rate, steady = _clock(stream, stamps)
        if times[-1] > 3600 * MAX_HOURS:
            raise _too_long(f"{MAX_HOURS} hours")
        stretch = float(stream.sample_aspect_ratio or 1)
    with _opened(source) as (container, stream):
        if reserve:
            reserve(_FRAMES_HELD * stream.codec_context.width * stream.codec_context.height)
        _, frame = next(_decode(container, stream, keys, [int(stamps[0])]))
        size, turn = (max(1, round(frame.width * stretch)), frame.height), turn_of(frame)
        pixels = frame.width * frame.height
    if turn is not None and Image.new("1", (2, 1)).transpose(turn).width == 1:
        size = size[::-1]
    return Clip(size, times, rate, steady, stamps, keys, turn, pixels)


def read_frames(
    source: ClipSource, reserve: Reserve | None, clip: Clip, chosen: np.ndarray, size: tuple[int, int]
) -> Iterator[tuple[float, Image.Image]]:
    """The time and the upright RGB picture, at this size, of each of these frames. They must be in order."""

    def hold() -> None:
        if reserve:
            reserve(_FRAMES_HELD * clip.stored_pixels)

    hold()
    with _opened(source) as (container, stream):
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", THREADS
        for stamp, frame in _decode(container, stream, clip.keys, clip.stamps[chosen].tolist(), hold):
            image = to_rgb(frame) if clip.turn is None else to_rgb(frame).transpose(clip.turn)
            image = image.resize(size, Image.Resampling.BICUBIC)
            yield float(clip.times[min(int(clip.stamps.searchsorted(stamp)), len(clip.times) - 1)]), image


@contextlib.contextmanager
def _opened(source: ClipSource) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    file: IO[bytes] = open_file(source, "video") if isinstance(source, os.PathLike) else io.BytesIO(source)
    bound = {"max_pixels": str(MAX_PIXELS)}
    with file:
        if not file.seekable():
            raise InputError("The clip's path is a pipe or a device. Give a file's path, or the clip's bytes.")
        name = identify(file)
        try:
            # With no protocol allowed, a file that refers to others cannot open them.
            with av.open(file, "r", name, bound, {"protocol_whitelist": "none"}, **ANY_TAGS) as container:
                stream = video_stream(container)
                stream.codec_context.options = dict(bound)
                with resting(stream):
                    yield container, stream
        except av.FFmpegError as error:
            raise damaged(error.strerror or "it cannot be decoded") from None


@contextlib.contextmanager
def resting(stream: av.VideoStream) -> Iterator[None]:
    """Stops the decoder's threads at the end. PyAV would wait for them holding the GIL, which they need to log."""
    decoder = stream.codec_context
    try:
        yield
    finally:
        decoder.flush_buffers()


def video_stream(container: InputContainer) -> av.VideoStream:
    marks = av.stream.Disposition
    streams = [stream for stream in container.streams.video if not stream.disposition & marks.attached_pic]
    if not streams:
        found = ", only a cover picture" if container.streams.video else ""
        raise InputError(f"The clip has no video stream{found}. Send a file that holds video.")
    stream = max(streams, key=lambda stream: bool(stream.disposition & marks.default))
    if not stream.codec_context:
        raise InputError(f"The clip is damaged, or PyAV has no decoder for its codec. {REMEDY[:-1]} in H.264 or VP9.")
    width, height = stream.codec_context.width, stream.codec_context.height
    if not 0 < width * height <= MAX_PIXELS:  # FFmpeg gives no size for frames above the bound.
        raise InputError(
            f"The clip is damaged, or its frames are above the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Shrink it, or save it again."
        )
    return stream


def _index(container: InputContainer, stream: av.VideoStream) -> tuple[np.ndarray, np.ndarray]:
    """Headers often lack the count of frames and their duration, or misstate them, so the packets are counted."""
    stamps, keys = array("q"), array("q")
    # Each frame of a GIF is drawn over the last, whatever its packet says.
    layered = container.format.name == "gif"
    for number, packet in enumerate(container.demux(stream)):
        if number > MAX_FRAMES:
            raise _too_long(f"{MAX_FRAMES:,} frames")
        if packet.is_corrupt:
            raise damaged("a frame is incomplete")
        if not packet.size or (stamp := packet.dts if packet.pts is None else packet.pts) is None:
            continue
        if (not keys if layered else packet.is_keyframe) and (not keys or stamp > keys[-2]):
            keys.extend((stamp, number))
        # Frames ahead of the first key frame cannot be decoded, and an edit may hide others.
        if keys and stamp >= keys[0] and not packet.is_discard:
            stamps.append(stamp)
    if not stamps:
        raise damaged("its video stream has no frames")
    return np.unique(stamps), np.array(keys).reshape(-1, 2)


def _too_long(limit: str) -> InputError:
    return InputError(f"The clip is above the limit of {limit}. Send the part that matters.")


def _clock(stream: av.VideoStream, stamps: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """The times, the rate, and whether it is steady."""
    tick, count = float(stream.time_base or 1), np.arange(len(stamps))
    times = (stamps - float(stamps[0])) * tick
    for rate in (float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate):
        # Stamps are rounded, to milliseconds in WebM. The model's own processor divides by the rate, and so must we.
        if np.abs(times - count / rate).max() <= min(tick, 0.25 / rate):
            return count / rate, rate, True
    return times, float(count[-1] / times[-1]) if len(times) > 1 else 1.0, False


def _decode(
    container: InputContainer,
    stream: av.VideoStream,
    keys: np.ndarray,
    wanted: Sequence[int],
    go_on: Callable[[], None] = lambda: None,
) -> Iterator[tuple[int, av.VideoFrame]]:
    """For each stamp, the first frame from then on. It decodes from the key frame before each, and skips the rest."""
    # Skipping packets costs only their reading, and is exact where a container's own seeking is not.
    # A stream that refreshes gradually shows nothing for a while after a key frame, so the last one is no start.
    usable = keys[: max(1, len(keys) - 1)]
    starts = usable[usable[:, 0].searchsorted(wanted, "right") - 1, 1].tolist()
    decoder, done, last, skipped = stream.codec_context, 0, None, False
    for number, packet in enumerate(container.demux(stream)):
        if number < starts[done]:
            skipped = True
            continue
        if skipped and last:
            decoder.flush_buffers()
        if not packet.size and packet.dts is not None:  # A repeated frame. The decoder would take it for the end.
            continue
        skipped = False
        go_on()  # A small file can hold hours of decoding, which must end with its request.
        for frame in decoder.decode(packet):
            if (stamp := frame.dts if frame.pts is None else frame.pts) is None:
                continue
            last = stamp, frame
            while stamp >= wanted[done]:
                if frame.is_corrupt:
                    raise damaged("a frame has errors")
                yield last
                if (done := done + 1) == len(wanted):
                    return
    # The last packet may hold no picture of its own, such as a frame's second field.
    if not last or wanted[done] < wanted[-1] or last[0] < usable[-1, 0]:
        raise damaged("frames are missing")
    yield from [last] * (len(wanted) - done)


def turn_of(frame: av.VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0))
    return _UPRIGHT.get(tuple(signs.tolist()))


def to_rgb(frame: av.VideoFrame) -> Image.Image:
    clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    # Older PyAV ignores the frame's range unless it is given, and its matrix unless the result's is another.
    pixels = frame.to_ndarray(
        format="rgba" if clear else "rgb24", src_color_range=frame.color_range, dst_colorspace="ITU601"
    )
    return on_white(Image.fromarray(pixels))
