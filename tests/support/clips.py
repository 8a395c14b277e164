"""Clips as people have them, written with PyAV, and what transformers makes of one."""

import io
import struct
from fractions import Fraction

import av
import numpy as np

from tests.support.odd_pictures import data_url, scene

CODECS = {"mp4": "libx264", "mov": "libx264", "matroska": "libx264", "webm": "libvpx-vp9", "gif": "gif"}


def moving(count, width=96, height=64):
    """Frames that all differ."""
    picture = scene(width, height)
    return (np.roll(picture, 3 * n, 1) for n in range(count))


def numbered(count, width=64, height=64):
    """Flat frames, each 4 grey levels above the last, so that one tells which it is."""
    return (np.full((height, width, 3), 4 * n % 256, np.uint8) for n in range(count))


def clip(frames, kind="mp4", rate=10, *, times=None, codec=None, sound=0, options=None, muxer=None, **settings):
    """A file's bytes. `times` are in milliseconds, `sound` is in seconds, and `settings` are the codec context's."""
    file, codec = io.BytesIO(), codec or CODECS[kind]
    quick = {"libx264": {"preset": "veryfast"}, "libvpx-vp9": {"deadline": "realtime"}}.get(codec, {})
    with av.open(file, "w", kind, container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=quick | (options or {}))
        context, audio = stream.codec_context, _add_sound(container, kind) if sound else None
        context.time_base = tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
        for name, value in ({"pix_fmt": "rgb8" if kind == "gif" else "yuv420p"} | settings).items():
            setattr(context, name, value)
        colours = {"dst_colorspace": settings.get("colorspace"), "dst_color_range": settings.get("color_range", 0)}
        for n, pixels in enumerate(frames):
            if not n:
                context.height, context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = frame.reformat(format=context.pix_fmt, **colours)
            frame.pts, frame.time_base, frame.pict_type = times[n] if times else n, tick, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            _write_sound(container, audio, sound)
    return file.getvalue()


def sound_alone(cover=False):
    """An MP4 of one second's silence."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        audio = _add_sound(container, "mp4")
        if cover:
            stream = container.add_stream("png")
            stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = 96, 64, "rgb24"
            stream.disposition = av.stream.Disposition.attached_pic.value
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(96, 64), format="rgb24")) + stream.encode())
        _write_sound(container, audio, 1)
    return file.getvalue()


def turned(mp4, a, b, c, d):
    """With this display matrix in its first track's header."""
    start = mp4.index(b"tkhd") + 44
    return mp4[:start] + struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) + mp4[start + 20 :]


def joined(*webms):
    """The clips one after another in one stream, as a call's recording is when its resolution changes."""
    file, offset = io.BytesIO(), 0
    with av.open(file, "w", "webm") as container:
        for n, data in enumerate(webms):
            with av.open(io.BytesIO(data)) as part:
                if not n:
                    stream = container.add_stream_from_template(part.streams.video[0])
                for packet in (packet for packet in part.demux(video=0) if packet.size):
                    packet.stream, packet.pts, packet.dts = stream, packet.pts + offset, packet.pts + offset
                    end = packet.pts + packet.duration
                    container.mux(packet)
            offset = end
    return file.getvalue()


def video(data):
    """A message's part, as an HTTP client sends it."""
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def decoded(data):
    """Every frame, and the metadata that transformers' processor samples them by."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
        return frames, {"total_num_frames": len(frames), "fps": float(stream.average_rate)}


def _add_sound(container, kind):
    return container.add_stream("libopus" if kind == "webm" else "aac", rate=48000, layout="mono")


def _write_sound(container, stream, seconds):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 48000 * seconds), np.float32), format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 48000, 0
    container.mux(stream.encode(frame) + stream.encode())
