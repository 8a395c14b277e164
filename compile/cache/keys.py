"""The keys of cached packages and kernels. Nothing here imports torch, so a hit is quick."""

import ast
import functools
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

import msgspec
import xxhash

from compile.cache.store import root
from compile.config.settings import Settings, source_name
from compile.weights.source import PATTERNS, fetch_base, fetch_description, find_base
from runtime.device.driver import CudaError, open_driver
from runtime.package.folder import describe

SOURCE_ROOT = Path(__file__).parents[2]
# All of the runtime that ends up in a kernel's file: column numbers, custom operators, the layouts of archives, and
# what a launch list is recorded with.
COMPILED_IN = (
    "runtime.package.columns",
    "runtime.device.arena",
    "runtime.device.driver",
    "runtime.device.operators",
    "runtime.device.backends.inductor",
    "runtime.device.backends.tensorrt",
    "runtime.device.backends.triton",
)

_LIBRARIES = re.compile(r"torch|(pytorch.)?triton|(torch.)?tensorrt.*|transformers|tokenizers", re.IGNORECASE)
# These change how a build goes, and nothing in its package.
_INCIDENTAL = ("output", "jobs", "frames", "max_frames", "prompt", "command")
# Matches string literals too, so that a `//` inside one is not taken for a comment.
_CPP_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def package_key(settings: Settings) -> str:
    """Covers the settings, the checkpoint's content and any base model's, the machine and all of our code."""
    config = {key: value for key, value in msgspec.to_builtins(settings).items() if key not in _INCIDENTAL}
    source = config["model"].pop("source")
    config["model"].pop("base", None)
    content = []
    if settings.needs_checkpoint:
        content.append(_content(source, folder := fetch_description(source)))
        if base := find_base(folder, settings.model.base):
            content.append(_content(base, fetch_base(base, folder)))
    files = [path for name in ("compile", "runtime") for path in sorted((SOURCE_ROOT / name).rglob("*"))]
    code = [_memoized(_code_hash, path) for path in files if path.suffix in (".py", ".h")]
    return digest(config, source_name(source), content, machine_key(settings), code)


def code_key(modules: Iterable[str]) -> str:
    """Covers these modules, and all that they import from the compiler or `COMPILED_IN`, inside functions too.

    A package's `__init__.py` brings along the C++ headers in its folder.
    """
    pending, files = list(modules), set[Path]()
    while pending:
        name = pending.pop()
        if (name.startswith("compile.") or name in COMPILED_IN) and (path := _file_of(name)) and path not in files:
            files |= {path, *(path.parent.glob("*.h") if path.name == "__init__.py" else ())}
            pending += _imports(path)
    return digest([_code_hash(path) for path in sorted(files)])


def machine_key(settings: Settings) -> str:
    """Covers the CPU, the GPUs that these settings name, and the versions of the libraries and outside backends."""
    cpu = sorted(set(re.findall(r"^(?:model name|flags|Features)\s*: .*", Path("/proc/cpuinfo").read_text(), re.M)))
    ordinals = {int(device.partition(":")[2] or 0) for device in settings.devices.values() if device != "cpu"}
    libraries = {
        f"{found.name} {found.version}"
        for found in metadata.distributions()
        if _LIBRARIES.fullmatch(found.name or "") or found.entry_points.select(group="stillframe.lower")
    }
    instructions = os.environ.get("ATEN_CPU_CAPABILITY")
    return digest(platform.machine(), cpu, instructions, [*map(_gpu, sorted(ordinals))], sorted(libraries))


def _gpu(ordinal: int) -> object:
    with suppress(CudaError):
        if driver := open_driver(ordinal):
            gpu = driver.describe()
            return gpu.name, gpu.capability, gpu.multiprocessors
    return None


def _content(source: str, folder: Path) -> object:
    if not Path(source).is_dir():
        return source, folder.name  # The hub names it for its commit, so the weights need not be downloaded.
    files = [path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()]
    return {path.name: _memoized(_checksum, path) for path in files}


def _checksum(path: Path) -> str:
    return describe(path).xxh3


def _memoized(function: Callable[[Path], str], path: Path) -> str:
    """Keeps the result on disk until the file changes. That goes by its ctime, which no program can set."""
    status = path.stat()
    key = digest(function.__name__, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    memo = root() / "checksums" / key
    with suppress(OSError):
        if known := memo.read_text():
            return known
    result = function(path)
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(result)
    return result


def _code_hash(path: Path) -> str:
    """Ignores comments, docstrings and blank lines."""
    source = path.read_text("utf-8")
    if path.suffix == ".h":
        lines = _CPP_COMMENT.sub(lambda match: match[1] or " ", source).splitlines()
        return digest([line.strip() for line in lines if line.strip()])
    return _python_hash(source)


@functools.cache
def _python_hash(source: str) -> str:
    return digest(ast.dump(_DropDocstrings().visit(ast.parse(source))))


class _DropDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _file_of(module: str) -> Path | None:
    """Found without importing anything."""
    stem = SOURCE_ROOT.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@functools.cache
def _import_statements(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports(path: Path) -> Iterator[str]:
    for node in _import_statements(path.read_bytes()):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            package = ".".join(path.parent.relative_to(SOURCE_ROOT).parts)
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if _file_of(name := f"{module}.{alias.name}") else module for alias in node.names)
