"""Serves a compiled package. The names exported here are the whole public Python API."""

from runtime.answers.results import Answer, Delta, Reply, Token, Usage
from runtime.engine import Engine
from runtime.errors import InputError, NumericError, PackageError, StillframeError

__all__ = [
    "Answer",
    "Delta",
    "Engine",
    "InputError",
    "NumericError",
    "PackageError",
    "Reply",
    "StillframeError",
    "Token",
    "Usage",
]
