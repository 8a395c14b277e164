"""Measures what a site of eight 720p H.264 cameras adds to an engine, and how busy it keeps the device.

    python examples/eight_cameras.py PACKAGE

Another process plays the cameras in real time, into named pipes. Their scene pans, so a key frame saves nothing.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from runtime.device.driver import confinement
from runtime.frontend.choices import Question
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import Message
from runtime.platform import memory

CAMERAS, WIDTH, HEIGHT, RATE, BITS, GROUP = 8, 1280, 720, 25, 3_000_000, 50
QUESTION, PAN, NOISE, PATIENCE = "Is the door open?", 4, 3, 120


def scene() -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(30, 226, (45, 90, 3), np.uint8))
    wide = np.asarray(coarse.resize((WIDTH + PAN * GROUP, HEIGHT), Image.Resampling.BICUBIC))
    for n in range(GROUP):
        noise = random.integers(-NOISE, NOISE + 1, (HEIGHT, WIDTH, 1), np.int16)
        yield (wide[:, PAN * n :][:, :WIDTH] + noise).clip(0, 255).astype(np.uint8)


def play(pipes: list[Path], ready: Event) -> None:
    """Encodes one group of pictures, in one slice and with no B-frames as cameras do, and repeats it for ever."""
    import av

    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.thread_count = WIDTH, HEIGHT, "yuv420p", 1
    encoder.framerate, encoder.time_base, encoder.bit_rate = Fraction(RATE), Fraction(1, RATE), BITS
    encoder.options = {"preset": "veryfast", "bf": "0", "sc_threshold": "0"}
    packets: list[bytes] = []
    for n, pixels in enumerate(scene()):
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts = n
        packets += map(bytes, encoder.encode(frame))
    packets += map(bytes, encoder.encode(None))
    megabits = sum(map(len, packets)) * 8e-6 * RATE / GROUP
    print(f"Each camera sends {RATE} frames and {megabits:.1f} Mbit a second.", flush=True)
    ready.set()

    def send(pipe: Path) -> None:
        with contextlib.suppress(BrokenPipeError), pipe.open("wb", 0) as file:
            start = time.monotonic()
            for n, packet in enumerate(itertools.cycle(packets)):
                time.sleep(max(0, start + n / RATE - time.monotonic()))
                file.write(packet)

    for pipe in pipes:
        threading.Thread(target=send, args=(pipe,)).start()


@contextlib.contextmanager
def cameras() -> Iterator[Path]:
    """Yields their site's file."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = [Path(folder, f"camera{n}") for n in range(CAMERAS)]
        for pipe in pipes:
            os.mkfifo(pipe)
        questions = {"door": {"ask": QUESTION, "alert": {"choice": "yes", "above": 0}}}
        listed = {pipe.name: {"source": pipe.name, "questions": questions} for pipe in pipes}
        (file := Path(folder, "site.yaml")).write_text(json.dumps({"cameras": listed, "events": {"folder": "events"}}))
        ready = (context := multiprocessing.get_context("spawn")).Event()
        (player := context.Process(target=play, args=(pipes, ready))).start()
        try:
            while not ready.wait(0.1):
                if not player.is_alive():
                    sys.exit("The cameras did not start. They need PyAV, with libx264.")
            yield file
        finally:
            player.kill()


def read_clocks(frontend: Frontend) -> np.ndarray:
    """Seconds on the wall, on the device, of the sources' threads, and of all threads but the engine core's.

    The device's are counted when a frame ends, so this waits for the next one to.
    """
    counted, deadline = frontend.core.stats.device_seconds, time.monotonic() + PATIENCE
    while (stats := frontend.core.stats).device_seconds == counted:
        if time.monotonic() > deadline:
            sys.exit(f"No frame was answered in {PATIENCE} s.")
        time.sleep(0.002)
    now, sources = time.monotonic(), [t.ident for t in threading.enumerate() if t.name == "stillframe-source"]
    decoding = sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in sources if ident)
    return np.array([now, sum(stats.device_seconds.values()), decoding, time.process_time() - stats.cpu_seconds])


def measure(frontend: Frontend, file: Path, seconds: float) -> None:
    for pixels in itertools.islice(scene(), 5):
        frontend.decide([Message("user", (Image.fromarray(pixels),))], [Question(QUESTION, ["yes", "no"])])
    memory.trim()
    process = psutil.Process()
    alone = peak = process.memory_info().rss
    from runtime.camera.site import Site  # Only now, so that its libraries count.

    answered: list[tuple[str, float]] = []
    site = Site(str(file), lambda message: None if "The alert" in message else print(message, file=sys.stderr))

    def wait(seconds: float, for_all: bool = False) -> None:
        nonlocal peak
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (for_all and len({name for name, _ in answered}) == CAMERAS):
            time.sleep(0.1)
            peak = max(peak, process.memory_info().rss)

    with (
        contextlib.closing(site),
        site.watching(frontend, lambda _, result: answered.append((result.camera, result.latency))),
    ):
        wait(PATIENCE, for_all=True)
        wait(GROUP / RATE)  # The decoders catch up with what came while they were being opened.
        before, first = read_clocks(frontend), len(answered)
        wait(seconds)
        wall, device, decoding, host = read_clocks(frontend) - before
        measured = answered[first:]
    counts = collections.Counter(name for name, _ in measured)
    part = f", on {count} multiprocessors" if (count := confinement()) else ""
    print(f"{frontend.name}, {frontend.manifest.device}{part}, over {wall:.1f} s")
    print(f"Host memory: {(peak - alone) / 2**20:.0f} MiB more at the peak, beside {alone / 2**20:.0f} with no cameras")
    print(f"Device busy: {device / wall:.1%}")
    print(f"Frames answered: {len(measured) / wall:.2f} a second. By camera: {[counts[n] for n in site.monitors]}")
    print(f"From a frame's arrival to its answer: {np.median([late for _, late in measured]):.3f} s (median)")
    print(f"Cores: {decoding / wall:.2f} to read and decode, and {(host - decoding) / wall:.2f} to prepare the frames")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--seconds", type=float, default=20, help="how long to measure for (default: 20)")
    options = parser.parse_args()
    memory.reduce_overhead()  # As `watch` does.
    with cameras() as file, contextlib.closing(Frontend(options.package)) as frontend:
        measure(frontend, file, options.seconds)


if __name__ == "__main__":
    main()
