"""The half that a build imports."""

from pathlib import Path

import torch

from compile.backends import Exportable

SUFFIX = ".pt2"
GENERATES = UNPACKS = False


def obstacle(device: str) -> str | None:
    return None if device == "cpu" else "it runs on a CPU alone"


def lower(block: Exportable, device: str, path: Path) -> str:
    program = block.export(device)
    program.example_inputs = None  # They are as large as the weights.
    torch.export.save(program, path)
    return f"{len(program.graph.nodes)} nodes"
