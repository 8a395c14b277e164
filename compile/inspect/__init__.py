"""Looks inside a package. `Inspection` is the only public name."""

from compile.inspect.inspection import Inspection

__all__ = ["Inspection"]
