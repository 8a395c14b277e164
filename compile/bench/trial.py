"""What every engine is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compile.bench.requests import Requests
from compile.bench.results import Report
from runtime.package.folder import Package


@dataclass(frozen=True)
class Trial:
    package: Package
    requests: Requests
    duration: float
    clients: int
    soak: int = 0

    def begin(self, **setting: Any) -> Report:
        asked = self.requests
        return Report(**setting, image=asked.size, image_tokens=asked.image_tokens, text_tokens=asked.text_tokens)


def weight_bytes(package: Package) -> int:
    return sum(package.manifest.files[name].size for name in package.manifest.weights)


def last_lines(log: Path, count: int) -> list[str]:
    return log.read_text(errors="replace").strip().splitlines()[-count:]
