"""Finds the package that some settings ask for, and builds it if there is none."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from compile.cache.keys import package_key
from compile.cache.store import Entry
from compile.overrides import read_settings
from compile.pipeline import build
from compile.progress import Progress
from compile.report import report
from runtime.errors import PackageError, StillframeError
from runtime.package.folder import Package


def cached_package(arguments: Sequence[str], progress: Progress) -> Path:
    if any(argument.lstrip("+").startswith("output=") for argument in arguments):
        raise StillframeError("The cache chooses the folder. Leave output out, or build with python -m compile.")
    entry = Entry("packages", package_key(read_settings(arguments)))
    with entry.held(lambda: progress.note("Waiting for another process, which is building this package")) as folder:
        try:
            package = Package.open(folder)
            for name in package.manifest.files:
                package.path(name)  # It tests the checksum.
        except PackageError:
            shutil.rmtree(folder, ignore_errors=True)
            progress.note(report(build(read_settings([*arguments, f"output={folder}"]), progress, reuse=True)))
    return folder
