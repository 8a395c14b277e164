"""A stage's verified kernels. They hold no weights, so they serve any checkpoint of the same geometry."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from compile.cache.keys import digest, machine
from compile.cache.store import Entry
from compile.plan import Choice, Plan
from runtime.errors import StillframeError
from runtime.package.folder import describe
from runtime.package.manifest import File

RECORD = "kernels.json"


class Record(msgspec.Struct, frozen=True):
    title: str
    choice: Choice
    files: dict[str, File]


class KernelCache:
    """It only saves time: an entry that cannot be read or written counts as absent."""

    def __init__(self, plan: Plan) -> None:
        self._plan, here = plan, machine(plan.settings)
        self._entries = {
            name: Entry("kernels", digest(here, plan.sites[name], stage.definition, stage.backends))
            for name, stage in plan.stages.items()
        }

    def fetch(self) -> dict[str, Choice]:
        """Copies what it has into the package that is being built."""
        found = {}
        for stage, entry in self._entries.items():
            with suppress(OSError, StillframeError, msgspec.MsgspecError), entry.held() as folder:
                record = read_record(folder)
                if all(describe(folder / name) == file for name, file in record.files.items()):
                    _copy(record, folder, self._plan.package)
                    found[stage] = record.choice
        return found

    def keep(self, choices: Mapping[str, Choice]) -> None:
        package = self._plan.package
        for stage, choice in choices.items():
            files = {name: describe(package / name) for name in choice.files.values()}
            record = Record(f"{self._plan.model.name}, {stage}, {choice.backend}", choice, files)
            with suppress(OSError, StillframeError), self._entries[stage].held() as folder:
                shutil.rmtree(folder, ignore_errors=True)
                _copy(record, package, folder)
                (folder / RECORD).write_bytes(msgspec.json.encode(record))


def read_record(folder: Path) -> Record:
    return msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)


def _copy(record: Record, source: Path, target: Path) -> None:
    for name in record.files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
