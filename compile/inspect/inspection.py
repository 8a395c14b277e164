"""A package's programs, kernels and buffers, and where its time and error go."""

import html
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compile.inspect import contents
from runtime.device.arena import plan_arena
from runtime.device.loading import list_weights
from runtime.errors import StillframeError
from runtime.media.pictures import PictureSource
from runtime.package.building import check_compiler
from runtime.package.folder import Package
from runtime.package.manifest import Program, is_temporary

QUESTION = "What is happening here?"


class Table(list[dict[str, Any]]):
    """A list of dicts with the same keys, as `pandas.DataFrame` takes. Terminals and notebooks show it as a table."""

    def __str__(self) -> str:
        lines = self._cells()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust if isinstance(value, str) else str.rjust for row in self[:1] for value in row.values()]
        return "\n".join(
            "  ".join(pad(cell, width) for cell, width, pad in zip(line, widths, pads, strict=True)).rstrip()
            for line in lines
        )

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag} style='text-align: left'>{html.escape(cell)}</{tag}>" for cell in line)
            for n, line in enumerate(self._cells())
            for tag in ["td" if n else "th"]
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

    def _cells(self) -> list[list[str]]:
        return [list(self[0]), *([_cell(value) for value in row.values()] for row in self)] if self else []


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Inspection:
    """A table is a list of dicts. A program is named by its kind, and by default is the largest of that kind."""

    def __init__(self, folder: str | Path) -> None:
        self._package = Package.open(folder)
        self._manifest = self._package.manifest
        self._weights = {x.name: x.spec for tensors in list_weights(self._package).values() for x in tensors}

    def __str__(self) -> str:
        manifest = self._manifest
        split = f", rank 0 of {manifest.ranks}" * (manifest.ranks > 1)
        return f"{manifest.model.title}, for {manifest.workload}, in {manifest.dtype} on {manifest.device}{split}"

    def programs(self) -> Table:
        """Each kind, its sizes, and for the largest its calls and the bytes of the values between them."""
        rows = Table()
        for kind in dict.fromkeys(program.kind for program in self._manifest.programs):
            largest, sizes = self._program(kind), [str(p.size) for p in self._manifest.programs if p.kind == kind]
            between = plan_arena(largest)[1]
            rows.append({"kind": kind, "calls": len(largest.calls), "value_bytes": between, "sizes": " ".join(sizes)})
        return rows

    def kernels(self) -> Table:
        """Each compiled block, and the kinds of program that call it."""
        rows, manifest = Table(), self._manifest
        for name, kernel in manifest.kernels.items():
            kinds = dict.fromkeys(p.kind for p in manifest.programs if any(call.kernel == name for call in p.calls))
            size = manifest.files[kernel.file].size
            rows.append({"kernel": name, "backend": kernel.backend, "file_bytes": size, "programs": " ".join(kinds)})
        return rows

    def calls(self, kind: str, size: int | None = None) -> Table:
        """A program's kernels, in the order of their first calls."""
        return Table(
            {"kernel": node.kernel, "calls": node.calls, "weight_bytes": node.weight_bytes}
            | {"reads": contents.names(node.reads), "writes": contents.names(node.writes)}
            for node in contents.fold(self._program(kind, size), self._weights)
        )

    def buffers(self, kind: str, size: int | None = None) -> Table:
        """The shared buffers that a program uses. `cache.N` stands for one in each layer."""
        values = self._program(kind, size).values
        counts = Counter((contents.family(name), spec) for name, spec in values.items() if not is_temporary(name))
        return Table(
            {"buffer": name, "count": count, "shape": contents.shape(spec), "bytes": count * spec.nbytes}
            for (name, spec), count in counts.items()
        )

    def fused(self, kernel: str) -> Table:
        """What one call of a kernel launches. A fused one's name lists the operators in it."""
        if not (found := self._manifest.kernels.get(kernel)):
            raise StillframeError(f"There is no kernel {kernel!r}. Use {', '.join(self._manifest.kernels)}.")
        counts = Counter(contents.launches(found.backend, self._package.path(found.file)))
        return Table({"times": times, "launch": name} for name, times in counts.items())

    def draw(self, kind: str, size: int | None = None) -> "Figure":
        """A program's graph."""
        check_compiler("Drawing")
        from compile.inspect.drawing import draw_graph

        program = self._program(kind, size)
        backends = {name: kernel.backend for name, kernel in self._manifest.kernels.items()}
        title = f"{self._manifest.model.title}: {kind} at {program.size}"
        return draw_graph(title, contents.fold(program, self._weights), backends)

    def profile(self, image: PictureSource | None = None, question: str = QUESTION) -> Table:
        """Runs one request, by default about a synthetic picture. Gives each kernel's total work and worst error."""
        check_compiler("Profiling")
        from compile.inspect.profiling import measure

        return Table(
            {"kernel": one.kernel, "calls": (calls := len(one.errors)), "ms": 1e3 * calls * one.seconds}
            | {"gflop": calls * one.flops / 1e9, "mb": calls * one.bytes / 1e6}
            | {"error": max(one.errors), "torch_error": max(one.torch_errors)}
            for one in measure(self._package, image, question)
        )

    def roofline(self, profile: Table) -> "Figure":
        """Draws a profile, beneath this device's measured rates of arithmetic and of reading."""
        check_compiler("Drawing")
        from compile.inspect.drawing import draw_profile
        from compile.inspect.profiling import ceilings

        return draw_profile(str(self), profile, *ceilings(self._package))

    def _program(self, kind: str, size: int | None = None) -> Program:
        programs = self._manifest.programs
        if not (sized := {program.size: program for program in programs if program.kind == kind}):
            kinds = ", ".join(dict.fromkeys(program.kind for program in programs))
            raise StillframeError(f"This package has no program {kind!r}. Use {kinds}.")
        if size is not None and size not in sized:
            raise StillframeError(f"{kind} has no size {size}. Use {', '.join(map(str, sized))}.")
        return sized[size or max(sized)]
