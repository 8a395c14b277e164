"""What a kernel's file launches, in order, under the names that its compiler gave."""

import json
import re
import zipfile
from pathlib import Path

from runtime import backends

_LAUNCH = re.compile(r"\b(?:call_(\w+)|(cpp_fused\w*)|aoti_torch_(?:cpu|cuda)_+(\w+)|aoti_torch_proxy_executor_\w+)\(")
# PyTorch's operators that only describe a tensor anew.
_VIEWS = re.compile(
    r"getitem|(sym_size|view|view_as|reshape|(un)?flatten|(un)?squeeze|slice|select|transpose|expand)\b"
)


def launches(backend: str, path: Path) -> list[str]:
    """Empty for a backend from outside, whose files are its own affair."""
    reader = {"inductor": _inductor, "eager": _eager, "tensorrt": _tensorrt}.get(backend)
    return reader(path) if reader else []


def _inductor(path: Path) -> list[str]:
    """From the C++ that launches them. An operator that it hands back to PyTorch is named in a list beside that."""
    with zipfile.ZipFile(path) as archive:

        def read(suffix: str) -> bytes:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith(suffix))

        body = read("wrapper.cpp").decode().partition("AOTInductorModel::run_impl")[2]
        handed = iter(json.loads(read("wrapper.json") or '{"nodes": []}')["nodes"])
    return [
        match[match.lastindex] if match.lastindex else next(handed)["node"]["target"]
        for match in _LAUNCH.finditer(body)
    ]


def _eager(path: Path) -> list[str]:
    return [step["op"] for step in json.loads(path.read_bytes())["steps"] if not _VIEWS.match(step["op"])]


def _tensorrt(path: Path) -> list[str]:
    """A plan opens only on the GPU that it was built for."""
    backends.find("tensorrt")
    from runtime.backends.tensorrt import Plan

    return Plan(path).layers()
