"""Loads a package: splits it by device, opens each device, checks that it suits, and streams the weights to it."""

import itertools
import os
from collections.abc import Callable, Container, Mapping, Sequence

import xxhash
from msgspec.structs import replace

from runtime.device import backends
from runtime.device.driver import NoGpuError
from runtime.device.interface import Device, Pointer, aligned
from runtime.package.folder import Package
from runtime.package.manifest import VISION_PROGRAMS
from runtime.package.safetensors import TensorEntry, read_header
from runtime.platform.system import is_jetson

_CHUNK_BYTES, _SMALL_BYTES, _ALLOCATION_BYTES = 4 << 20, 1 << 20, 512 << 20


def split_stages(package: Package) -> tuple[Package, Package | None]:
    """The package itself, or its language stage and its vision stage, each as a package for one device."""
    manifest = package.manifest
    if not manifest.vision:
        return package, None
    language = manifest.part(program for program in manifest.programs if program.kind not in VISION_PROGRAMS)
    vision = manifest.part(program for program in manifest.programs if program.kind in VISION_PROGRAMS)
    at = manifest.vision.placement
    vision = replace(vision, device=at.device, ordinal=at.ordinal, dtype=at.dtype, bindings=manifest.vision.bindings)
    return Package(package.folder, language), Package(package.folder, vision)


def needs_torch(package: Package) -> bool:
    return package.manifest.ranks > 1 or any(backends.find(name).NEEDS_TORCH for name in package.manifest.bindings)


def default_device(package: Package) -> Device:
    """Opens the package's device. It imports torch only if one of the package's backends, or its ranks, need it."""
    manifest = package.manifest
    if needs_torch(package):
        from runtime.device.torch_device import TorchDevice

        return TorchDevice(manifest.device, manifest.ordinal)
    from runtime.device.cuda_device import CudaDevice

    return CudaDevice(manifest.ordinal)


def open_device(package: Package, opener: Callable[[Package], Device]) -> Device:
    """Opens a device with `opener`, and refuses a package that was built for other hardware or libraries."""
    manifest = package.manifest
    try:
        used = [backends.find(name) for name in manifest.bindings]
        device = opener(package)
    except NoGpuError:
        wanted = f"cuda:{manifest.ordinal}, which is not" if manifest.ordinal else "an NVIDIA GPU, and none is"
        raise package.incompatible(f"it was built for {wanted} visible") from None
    for backend, built in zip(used, manifest.bindings.values(), strict=True):
        here = backend.binding(manifest.device)
        for key, value in built.items():
            if here.get(key) != value:
                device.close()
                raise package.incompatible(
                    f"its kernels are bound to {key} {value}, and this machine has {here.get(key)}"
                )
    return device


def list_weights(package: Package) -> dict[str, list[TensorEntry]]:
    """Each weight file's tensors."""
    return {name: read_header(package.folder / name) for name in package.manifest.weights}


def load_weights(
    package: Package, shards: Mapping[str, Sequence[TensorEntry]], wanted: Container[str], device: Device
) -> dict[str, Pointer]:
    """Uploads the wanted tensors through two alternating pinned buffers, and checks each file's checksum.

    Each file gets its own allocation. Small tensors share one, or they would take each of the others just past a
    multiple of the GPU's 2 MiB pages.
    """
    read = [{t.name: t.spec.nbytes for t in tensors if t.name in wanted} for tensors in shards.values()]
    pointers = allocate(device, {key: size for own in read for key, size in own.items() if size < _SMALL_BYTES})
    buffers = [device.staging(_CHUNK_BYTES), device.staging(_CHUNK_BYTES)]
    events = [device.record_event(), device.record_event()]
    slots = itertools.cycle((0, 1))
    for (name, tensors), own in zip(shards.items(), read, strict=True):
        if not own:
            continue
        pointers |= allocate(device, {key: size for key, size in own.items() if key not in pointers})
        with (package.folder / name).open("rb") as file:
            digest = xxhash.xxh3_64(file.read(tensors[0].start))
            for tensor in tensors:
                size, kept = tensor.spec.nbytes, tensor.name in wanted  # The others are read for the checksum.
                for offset, slot in zip(range(0, size, _CHUNK_BYTES), slots, strict=False):
                    events[slot].wait()
                    chunk = buffers[slot][: min(_CHUNK_BYTES, size - offset)]
                    file.readinto(chunk.data)
                    if kept:
                        device.upload(pointers[tensor.name].at(offset), chunk)
                    events[slot] = device.record_event()
                    digest.update(chunk.data)
            if is_jetson():  # Its GPU cannot always reclaim the page cache, which would hold a second copy.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        package.check(name, digest.hexdigest())
    device.record_event().wait()
    return pointers


def allocate(device: Device, sizes: Mapping[str, int]) -> dict[str, Pointer]:
    """Several buffers to an allocation, as each is rounded up by megabytes. On a Jetson a huge one can fail."""
    groups: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not groups or sum(groups[-1].values()) > _ALLOCATION_BYTES:
            groups.append({})
        groups[-1][name] = aligned(size)
    pointers = {}
    for group in groups:
        pointer = device.allocate(sum(group.values()))
        for name, size in group.items():
            pointers[name], pointer = pointer, pointer.at(size)
    return pointers
