"""What the cache's keys cover. None of it imports torch, so a hit costs a moment."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec
import xxhash

from compile.cache.store import root
from compile.checkpoints.source import PATTERNS, fetch_description
from compile.settings import Settings, source_name
from runtime.board.driver import CudaError, open_driver
from runtime.package.folder import describe

_LIBRARIES = re.compile(r"torch|(pytorch.)?triton|(torch.)?tensorrt.*|transformers|tokenizers", re.IGNORECASE)
# These change how a build goes, and nothing in its package.
_INCIDENTAL = ("output", "jobs", "frames", "max_frames", "prompt", "command")


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def package_key(settings: Settings) -> str:
    config = {key: value for key, value in msgspec.to_builtins(settings).items() if key not in _INCIDENTAL}
    source = config["model"].pop("source")
    content = _content(source) if settings.needs_checkpoint else None
    return digest(config, source_name(source), content, machine(settings))


def machine(settings: Settings) -> str:
    """The processor, the GPUs that these settings name, the libraries' versions, and Stillframe's own code."""
    processor = sorted(
        set(re.findall(r"^(?:model name|flags|Features)\s*: .*", Path("/proc/cpuinfo").read_text(), re.M))
    )
    ordinals = {int(device.partition(":")[2] or 0) for device in settings.devices.values() if device != "cpu"}
    libraries = {
        f"{found.name} {found.version}"
        for found in metadata.distributions()
        if _LIBRARIES.fullmatch(found.name or "") or found.entry_points.select(group="stillframe.lower")
    }
    top = Path(__file__).parents[2]
    code = [
        describe(path).xxh3
        for name in ("compile", "runtime")
        for path in sorted([*(top / name).rglob("*.py"), *(top / name).rglob("*.h")])
    ]
    lowered = os.environ.get("ATEN_CPU_CAPABILITY")
    return digest(platform.machine(), processor, lowered, [*map(_gpu, sorted(ordinals))], sorted(libraries), code)


def _gpu(ordinal: int) -> object:
    with suppress(CudaError):
        if driver := open_driver(ordinal):
            gpu = driver.describe()
            return gpu.name, gpu.capability, gpu.multiprocessors
    return None


def _content(source: str) -> object:
    folder = fetch_description(source)
    if not Path(source).is_dir():
        return source, folder.name  # The hub names it for its commit, so the weights need not be here.
    return {path.name: _checksum(path) for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()}


def _checksum(path: Path) -> str:
    """Read again only when the file has changed. No program can set a file's ctime."""
    status = path.stat()
    note = root() / "checksums" / digest(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    with suppress(OSError):
        if known := note.read_text():
            return known
    checksum = describe(path).xxh3
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(checksum)
    return checksum
