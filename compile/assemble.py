"""Writes a package's manifest and records, and moves the finished folder into place.

A build works beside its output and swaps the result in at the end, so one that fails or is killed loses nothing.
"""

import ctypes
import fcntl
import glob
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from compile.config.buckets import MIN_PREFIX
from compile.config.plan import BLUEPRINT, CONFIG, KERNELS, WEIGHTS, Choice, Plan
from compile.verify.verdict import Verdict
from runtime.errors import PackageError, StillframeError
from runtime.package.folder import (
    MANIFEST,
    TEMPLATE,
    TOKENIZER,
    VERIFICATION,
    Package,
    describe,
    last_built_file,
    read_manifest,
    write_manifest,
)
from runtime.package.manifest import FORMAT, File, Kernel, Limits, Manifest, VisionStage

_ENTRIES = {MANIFEST, TEMPLATE, TOKENIZER, KERNELS, WEIGHTS, CONFIG, BLUEPRINT, VERIFICATION}
# How a build names its kernels and weights. It identifies a package whose manifest is damaged.
_PARTS = re.compile(rf"{KERNELS}/(vision|text)_[\w-]+\.[\w-]+\.\w+|{WEIGHTS}/(rank\d+-)?\d{{3}}\.safetensors")
_LITTER = {".DS_Store", "Thumbs.db"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Assembler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._files: dict[str, File] = {}
        resolved = msgspec.structs.replace(plan.settings, device=plan.placements["language"].name, dtype=plan.dtype)
        fields = json.loads(msgspec.json.encode(resolved))
        (plan.package / CONFIG).write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), "utf-8")
        (plan.package / BLUEPRINT).write_bytes(msgspec.json.encode(plan.blueprint))

    def write(self, choices: Mapping[str, Choice], prefix: int = MIN_PREFIX) -> Manifest:
        """Writes a manifest with these kernels. With none, the folder can already be opened to build prompts."""
        plan, folder, shapes = self._plan, self._plan.package, self._plan.settings.shapes
        kernels = {block: Kernel(one.backend, file) for one in choices.values() for block, file in one.files.items()}
        together = dict(choices)
        vision = together.pop("vision", None) if plan.placements["vision"] != plan.placements["language"] else None
        used = {kernel.file for kernel in kernels.values()}
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        names = [name for name in names if name != MANIFEST and (name in used or not name.startswith(KERNELS))]
        # The weights never change, so they are hashed only once.
        known = {name: file for name, file in self._files.items() if name.startswith(WEIGHTS)}
        self._files = {name: known.get(name) or describe(folder / name) for name in names}
        text_tokens = shapes.context if plan.settings.generates else shapes.text_tokens
        manifest = Manifest(
            format=FORMAT,
            workload=plan.settings.workload,
            device=plan.device,
            dtype=plan.dtype,
            command=plan.settings.command,
            model=plan.model,
            limits=Limits(text_tokens, prefix, shapes.context, shapes.batch, shapes.cameras),
            bindings={choice.backend: choice.binding for choice in together.values()},
            kernels=kernels,
            programs=plan.programs,
            weights=tuple(plan.weight_files(0)),
            files=self._files,
            quantized=tuple(sorted({scheme.title for scheme in plan.schemes})),
            activations=plan.activations,
            cache=plan.cache,
            ordinal=plan.placements["language"].ordinal,
            vision=VisionStage(plan.placements["vision"], {vision.backend: vision.binding}) if vision else None,
            rank_weights=tuple(tuple(plan.weight_files(rank)) for rank in range(1, plan.ranks)),
        )
        write_manifest(folder, manifest)
        return manifest

    def finish(self, choices: Mapping[str, Choice], verdict: Verdict) -> Manifest:
        """Adds the verification's record, and drops the kernels of backends that were not chosen."""
        plan, folder = self._plan, self._plan.package
        record = {
            "model": plan.model.title,
            "command": plan.settings.command,
            "verdict": verdict,
            "hardware": plan.hardware,
            "reasons": {stage: choice.reasons for stage, choice in choices.items()},
            "remarks": {block: text for choice in choices.values() for block, text in choice.remarks.items()},
        }
        (folder / VERIFICATION).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        chosen = {folder / file for choice in choices.values() for file in choice.files.values()}
        for path in set((folder / KERNELS).iterdir()) - chosen:
            path.unlink()
        return self.write(choices, verdict.shortest_prefix)


def read_built_settings(package: Package) -> dict[str, Any]:
    """The settings that built the package."""
    return dict(yaml.safe_load(package.path(CONFIG).read_text("utf-8")))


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
        if not any(name.startswith(KERNELS) for name in parts):  # Numbered shards alone may be someone's checkpoint.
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
        # A build that was killed during its cleanup may have lost its lock file already.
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
    for path in [*built.rglob("*"), built]:  # Flushed, as a board often has its power cut.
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
    with suppress(OSError):  # With a read-only home, only `runtime.serve`'s default package is lost.
        last_built_file().parent.mkdir(parents=True, exist_ok=True)
        last_built_file().write_bytes(os.fsencode(output))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, where the kernel and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
