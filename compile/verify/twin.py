"""A packed model's twin: the plain weights that its codes stand for, under the checkpoint's own names."""

from typing import Any

import torch
from torch import Tensor

from compile.checkpoints.tensors import Tensors
from compile.formats.packed import Packed, Stacked
from compile.formats.packing import FORMATS
from compile.formats.scheme import Scheme
from compile.plan import Plan
from compile.publish import WEIGHTS
from compile.survey import packed_model


class Twin:
    """A published format is read from the checkpoint, so that a fault in the package's layout shows.

    With `original`, what `quantize` rounded is read as it was before.
    """

    def __init__(self, plan: Plan, original: bool = False) -> None:
        self.tensors, self._plan, self._model = Tensors(plan.checkpoint), plan, packed_model(plan.blueprint)
        self.schemes: dict[str, Scheme] = {}
        self._places: dict[str, tuple[str, int]] = {}
        for path, schemes in plan.packing.items():
            stems = self._model.text.sources(path, self._model.TEXT_ROOT)
            for n, (stem, scheme) in enumerate(zip(stems, schemes, strict=True)):
                if scheme and not (original and scheme.source == "rounding"):
                    self.schemes[stem], self._places[stem] = scheme, (path, n)
        self._packed = Tensors(plan.package / WEIGHTS, sorted(p.name for p in (plan.package / WEIGHTS).iterdir()))

    def read(self, name: str) -> Tensor:
        stem, device = name.removesuffix(".weight"), self._plan.device
        if not (scheme := self.schemes.get(stem)):
            return self.tensors.read(name).to(device)
        if scheme.source != "rounding":
            weight: Tensor = FORMATS[scheme.source].dequantize(self.tensors, stem, scheme, device)
            return weight
        path, n = self._places[stem]
        shaped: Any = self._model.text.get_submodule(path)
        if isinstance(shaped, Stacked):
            path, n, shaped = f"{path}.part.{n}", 0, shaped.part[n]
        assert isinstance(shaped, Packed)
        matrix = type(shaped)(shaped.inputs, shaped.parts, scheme)
        held = {key: self._packed.raw(f"text.{path}.{key}").to(device) for key in matrix.state_dict()}
        matrix.load_state_dict(held, assign=True)
        weight = torch.empty(matrix.outputs, matrix.inputs, device=device)
        for rows in matrix.slices():
            weight[rows] = matrix.expand(rows)
        return weight[sum(matrix.parts[:n]) :][: matrix.parts[n]]
