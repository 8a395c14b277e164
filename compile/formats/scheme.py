"""How one of a checkpoint's matrices is packed. It passes between processes, so it holds no tensor."""

from msgspec import Struct


class Scheme(Struct, frozen=True):
    source: str
    """The format that reads it: a name in `compile.formats.packing.FORMATS`, or `rounding` for `quantize`."""
    bits: int
    group: int
    """The neighbouring inputs that share a scale."""
    order: str = ""
    """Set if its inputs must be reordered to bring each group together. Equal orders have equal names."""
    activations: str = ""
    """The type that its kernel rounds the input to, where that is narrower than the package's own may be."""
    declared_group: int = 0
    """The config's own group size, if it has one. `group` divides it."""

    @property
    def title(self) -> str:
        return "FP8" if self.source == "fp8" else f"{'GPTQ ' * self.source.startswith('gptq')}Int{self.bits}"


Packing = dict[str, tuple[Scheme | None, ...]]
"""For each matrix of the text model that is packed, a scheme for each of its parts. None: that part is not."""
