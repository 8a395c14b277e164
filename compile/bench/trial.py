"""What every engine is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from compile.bench.requests import Requests
from compile.bench.results import Report
from compile.publish import CONFIG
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


def read_built_settings(package: Package) -> dict[str, Any]:
    """The settings that built the package."""
    return dict(yaml.safe_load(package.path(CONFIG).read_text("utf-8")))


def weight_bytes(package: Package) -> int:
    return sum(package.manifest.files[name].size for name in package.manifest.weights)


def last_lines(log: Path, count: int) -> list[str]:
    return log.read_text(errors="replace").strip().splitlines()[-count:]
