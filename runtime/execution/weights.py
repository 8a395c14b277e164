"""Streams a package's weights from disk to the device, through a few megabytes of host memory."""

import itertools
import os
from collections.abc import Container, Mapping, Sequence

import xxhash

from runtime.board.system import is_jetson
from runtime.execution.device import Device, Place, aligned
from runtime.package.folder import Package
from runtime.package.safetensors import Stored, read_header

CHUNK = 4 << 20


def list_weights(package: Package) -> dict[str, list[Stored]]:
    """Each weight file's tensors."""
    return {name: read_header(package.folder / name) for name in package.manifest.weights}


def load_weights(
    package: Package, shards: Mapping[str, Sequence[Stored]], wanted: Container[str], device: Device
) -> dict[str, Place]:
    """Makes one allocation a file: on a Jetson one large one can fail where several smaller ones succeed."""
    places: dict[str, Place] = {}
    stages = [device.staging(CHUNK), device.staging(CHUNK)]
    marks = [device.mark(), device.mark()]
    turns = itertools.cycle((0, 1))
    for name, tensors in shards.items():
        if not (total := sum(aligned(tensor.spec.nbytes) for tensor in tensors if tensor.name in wanted)):
            continue
        place = device.allocate(total)
        with (package.folder / name).open("rb") as file:
            digest = xxhash.xxh3_64(file.read(tensors[0].start))
            for tensor in tensors:
                size, kept = tensor.spec.nbytes, tensor.name in wanted  # The others are read for the checksum.
                for offset, turn in zip(range(0, size, CHUNK), turns, strict=False):
                    marks[turn].wait()
                    chunk = stages[turn][: min(CHUNK, size - offset)]
                    file.readinto(chunk.data)
                    if kept:
                        device.upload(place.at(offset), chunk)
                    marks[turn] = device.mark()
                    digest.update(chunk.data)
                if kept:
                    places[tensor.name], place = place, place.at(aligned(size))
            if is_jetson():  # Its GPU cannot always reclaim the page cache, which would hold a second copy.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        package.check(name, digest.hexdigest())
    device.mark().wait()
    return places
