"""Opens a package's folder, and refuses one that is damaged or from a later release."""

import itertools
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from runtime.errors import PackageError
from runtime.package.manifest import FORMAT, File, Manifest
from runtime.package.safetensors import read_header

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
TEMPLATE = "chat_template.jinja"
VERIFICATION = "verification.json"


@dataclass(frozen=True)
class Package:
    """A folder with a valid manifest, whose files are all there. Each file's checksum is checked when it is read."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> "Package":
        """Checks the manifest, each file's size and the weights' headers, without reading the weights."""
        folder = Path(folder)
        with suppress(RuntimeError):  # `~door` is no user's home.
            folder = folder.expanduser()
        package = cls(folder, read_manifest(folder))
        for name, file in package.manifest.files.items():
            if not (folder / name).is_file():
                raise package.damaged(f"{name} is missing")
            if (size := (folder / name).stat().st_size) != file.size:
                raise package.damaged(f"{name} has {size:,} bytes, not {file.size:,}")
        # Memory is allocated from these headers, before their files have been read through to a checksum.
        for name in itertools.chain(package.manifest.weights, *package.manifest.rank_weights):
            if not _header_matches_size(folder / name):
                raise package.damaged(f"the header of {name} does not describe its contents")
        return package

    def path(self, name: str) -> Path:
        """A file's path, once its checksum has been checked."""
        self.check(name, describe(self.folder / name).xxh3)
        return self.folder / name

    def check(self, name: str, xxh3: str) -> None:
        """Raises unless this is the file's checksum in the manifest."""
        if xxh3 != self.manifest.files[name].xxh3:
            raise self.damaged(f"{name} has changed since it was built")

    def damaged(self, cause: str) -> PackageError:
        """The error for a package whose files have changed."""
        return PackageError(
            f"The package in {self.folder} is damaged: {cause}. Copy it again, or rebuild it: {self.manifest.command}"
        )

    def incompatible(self, cause: str) -> PackageError:
        """The error for a package that was built for other hardware or libraries."""
        return PackageError(
            f"The package in {self.folder} cannot run here: {cause}. Rebuild it on this machine: "
            f"{self.manifest.command}"
        )


def _header_matches_size(weights: Path) -> bool:
    try:
        tensors = read_header(weights)
        return tensors[0].start + sum(tensor.spec.nbytes for tensor in tensors) == weights.stat().st_size
    except (ValueError, LookupError, TypeError):
        return False


def describe(path: Path) -> File:
    """A file's size and checksum."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return File(path.stat().st_size, digest.hexdigest())


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise PackageError(f"{folder} is not a package: {cause}. Build one: {_command(folder)}")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format"] > FORMAT:
            raise PackageError(
                f"The package in {folder} has format {fields['format']}, and this release reads up to {FORMAT}. "
                f"Upgrade stillframe, or rebuild it: {_command(folder)}"
            )
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("it has changed since it was built")
        return msgspec.convert(fields, Manifest)
    except (ValueError, KeyError, TypeError, msgspec.MsgspecError) as error:
        raise PackageError(
            f"The package in {folder} is damaged: {MANIFEST} cannot be read ({error}). "
            f"Copy it again, or rebuild it: {_command(folder)}"
        ) from None


def _command(folder: Path) -> str:
    """The command that built a package, for when its manifest cannot be read."""
    try:
        return str(json.loads((folder / VERIFICATION).read_bytes())["command"])
    except (OSError, ValueError, KeyError, TypeError):
        return "python -m compile"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = msgspec.to_builtins(manifest)
    (folder / MANIFEST).write_text(json.dumps(fields | {"checksum": _checksum(fields)}))


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def last_built() -> Path:
    """The folder of the package that this user built last."""
    try:
        return Path(os.fsdecode(last_built_file().read_bytes()))
    except FileNotFoundError:
        raise PackageError("No package has been built yet. Run `python -m compile`, or name a folder.") from None


def last_built_file() -> Path:
    """The file that records which package was built last."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "stillframe/last-built"
