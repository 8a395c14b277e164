"""Counts a request's arithmetic from the shapes of the model's weights."""

import math
from collections.abc import Mapping

from runtime.execution.weights import list_weights
from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout
from runtime.inputs.layouts.text import TextLayout
from runtime.package.folder import Package
from runtime.package.manifest import Layout

Shapes = Mapping[str, tuple[int, ...]]


def weight_shapes(package: Package) -> Shapes:
    """A packed matrix counts as the plain one that it stands for."""
    shapes = {tensor.name: tensor.spec.shape for tensors in list_weights(package).values() for tensor in tensors}
    per_byte = 2 if "GPTQ Int4" in package.manifest.packed or package.manifest.packed == ("Int4",) else 1
    for name in [name for name in shapes if name.endswith(".codes")]:
        outputs, stored = shapes.pop(name)
        shapes[name.replace(".inner", "").replace(".codes", ".weight")] = (outputs, stored * per_byte)
    return shapes


def count_flops(shapes: Shapes, layout: Layout, size: tuple[int, int], text_tokens: int) -> int:
    """Every layer's linear maps and attention, as the model defines them, with none of the runtime's savings."""
    assert not isinstance(layout, TextLayout)
    tiles = layout.tile_tokens(*size)
    patches, tokens = [tile * layout.merge**2 for tile in tiles], sum(tiles) + text_tokens
    # Qwen3-VL embeds a picture as two equal frames, whose weights a package has added together.
    frames = 2 if isinstance(layout, Qwen3VLLayout) else 1
    products = 0
    for name, shape in shapes.items():
        if len(shape) != 2 or not name.endswith(".weight") or name.startswith(("text.embedding", "text.head")):
            continue
        if name.startswith("text.layer."):
            rows, pairs = tokens, tokens**2 // 2
        elif name.startswith("blocks."):
            rows, pairs = sum(patches), sum(count**2 for count in patches)
        else:
            rows, pairs = frames * sum(patches) if name.startswith("patch_embed.") else sum(tiles), 0
        products += rows * math.prod(shape)
        if name.endswith(".proj.weight"):  # It reads what attention gives: scores, then values, for each pair.
            products += 2 * pairs * shape[1]
    return 2 * products
