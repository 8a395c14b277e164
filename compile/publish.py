"""Builds beside the output and swaps the result into place, so that a failed or killed build loses nothing."""

import ctypes
import fcntl
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime.errors import PackageError, StillframeError
from runtime.package.folder import MANIFEST, TEMPLATE, TOKENIZER, VERIFICATION, last_built_note, read_manifest

KERNELS, WEIGHTS, CONFIG, BLUEPRINT = "kernels", "weights", "config.yaml", "blueprint.json"
_ENTRIES = {MANIFEST, TEMPLATE, TOKENIZER, KERNELS, WEIGHTS, CONFIG, BLUEPRINT, VERIFICATION}
# How a build names the files in those two folders, for when no manifest lists them.
_PARTS = re.compile(rf"{KERNELS}/(vision|text)_[\w-]+\.[\w-]+\.\w+|{WEIGHTS}/\d{{3}}\.safetensors")
_LITTER = {".DS_Store", "Thumbs.db"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_output(output: Path) -> None:
    """Refuses to replace anything but an empty folder or a package, which may be damaged."""
    if not output.exists():
        if not (above := next(folder for folder in output.parents if folder.exists())).is_dir():
            raise StillframeError(f"output={output} lies under {above}, which is a file. Name a new folder.")
        return
    if not output.is_dir():
        raise StillframeError(f"output={output} is a file. Name a new folder.")
    if output.is_mount() or Path.cwd().is_relative_to(output):
        kind = "a mount point" if output.is_mount() else "the working folder, or holds it"
        raise StillframeError(
            f"output={output} is {kind}, and a build replaces its output whole. Use output={output / 'package'}."
        )
    found = {str(path.relative_to(output)) for path in [*output.glob("*"), *output.glob("*/*")]}
    found = {name for name in found if Path(name).name not in _LITTER}
    try:
        parts = set(read_manifest(output).files)
    except PackageError:
        parts = {name for name in found if _PARTS.fullmatch(name) and (output / name).is_file()}
        if not any(name.startswith(KERNELS) for name in parts):  # Anyone may number their weights so.
            parts = set()
    if found and not parts:
        raise StillframeError(f"output={output} holds other files, and is not a package. Name a new folder.")
    extra = found - parts - _ENTRIES
    if extra:
        raise StillframeError(
            f"output={output} holds {min(extra)}, which is no part of a package and would be lost. "
            "Move it, or name a new folder."
        )


@contextmanager
def workspace(output: Path) -> Iterator[Path]:
    """A temporary folder on the output's disk. It is locked, so a later build can tell a killed one's and remove it."""
    prefix = f".{output.name}.building-"
    for earlier in output.parent.glob(f"{glob.escape(prefix)}*"):
        # One that was killed as it cleared up may have lost its lock file already.
        with suppress(OSError), (earlier / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(earlier)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=prefix, dir=output.parent)
    except OSError as error:
        raise StillframeError(
            f"Cannot write in {output.parent}: {error.strerror}. Set output to a folder somewhere else."
        ) from None
    with folder as name, Path(name, "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(name)


def publish(built: Path, output: Path) -> None:
    check_output(output)
    for path in [*built.rglob("*"), built]:  # A board is often switched off at the wall.
        _sync(path)
    if not output.exists():
        built.rename(output)
    elif not _exchange(built, output):
        aside = Path(tempfile.mkdtemp(prefix=f"{output.name}.earlier-", dir=output.parent))
        output.rename(aside)
        try:
            built.rename(output)
        except BaseException:
            aside.rename(output)
            raise
        shutil.rmtree(aside)
    _sync(output.parent)


def note_last_built(output: Path) -> None:
    with suppress(OSError):  # A home that cannot be written costs only the default of `runtime.serve`.
        last_built_note().parent.mkdir(parents=True, exist_ok=True)
        last_built_note().write_bytes(os.fsencode(output))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the disk can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
