"""Block FP8: E4M3 weights, times one `weight_scale_inv` for each block of 128 × 128."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile.checkpoints.tensors import Tensors
from compile.formats.noise import normal
from compile.formats.packed import Codes, Packed, stored
from compile.formats.scheme import Scheme
from compile.models.operators import Operators
from compile.tracing.buckets import FEW_ROWS
from runtime.errors import StillframeError

BLOCK, LARGEST = 128, 448.0
ROUNDED = "float8_e4m3fn"


def recognise(config: dict[str, Any]) -> Scheme:
    if config.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"FP8 in {config['fmt']}")
    if (blocks := config.get("weight_block_size")) != [BLOCK, BLOCK]:
        raise ValueError(f"FP8 in blocks of {blocks}" if blocks else "FP8 with a scale for each tensor or channel")
    if config.get("activation_scheme", "dynamic") != "dynamic":
        raise ValueError(f"FP8 with {config['activation_scheme']} activation scales")
    return Scheme("fp8", 8, BLOCK)


def promise(scheme: Scheme, inputs: int, outputs: int) -> Scheme | None:
    """What `inspect` is likely to find, before the tensors are at hand."""
    return None if inputs % BLOCK or outputs % BLOCK else scheme


def inspect(tensors: Tensors, stem: str, scheme: Scheme, inputs: int, outputs: int) -> Scheme | None:
    """By its type, as the configs' lists of modules to skip name some that do not exist."""
    if (weight := tensors.spec(f"{stem}.weight")).dtype != "F8_E4M3":
        if f"{stem}.weight_scale_inv" in tensors:  # There is no telling whether the scales have been applied.
            raise StillframeError(f"{stem} has FP8 scales, and is {weight.dtype}, not E4M3. Download it again.")
        return None
    if not promise(scheme, inputs, outputs):
        raise StillframeError(f"{stem} is FP8 in part blocks of {BLOCK}, which is not supported. Choose another model.")
    shapes = weight.shape, tensors.spec(f"{stem}.weight_scale_inv").shape
    if shapes != ((outputs, inputs), (outputs // BLOCK, inputs // BLOCK)):
        raise StillframeError(f"The FP8 tensors of {stem} do not match config.json. Take both from the same save.")
    return scheme


def read(tensors: Tensors, stem: str, scheme: Scheme) -> Codes:
    """Its scales have a row for each block, and it has no zero points."""
    codes, scales = tensors.raw(f"{stem}.weight").view(torch.uint8), tensors.read(f"{stem}.weight_scale_inv").float()
    if (codes | 128).max() == 255:
        raise StillframeError(f"The checkpoint's weights for {stem} are not finite. Download or quantize it again.")
    return Codes(codes, scales, torch.zeros(0))


def dequantize(tensors: Tensors, stem: str, scheme: Scheme, device: str) -> Tensor:
    weight, scales = tensors.raw(f"{stem}.weight").to(device), tensors.read(f"{stem}.weight_scale_inv").to(device)
    return weight.float() * scales.float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def stand_in(shape: torch.Size, scheme: Scheme, deviation: float, generator: torch.Generator) -> dict[str, Tensor]:
    """The tensors of a matrix of random codes, whose weights have this deviation."""
    codes = normal(shape, 0, 64, generator, torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.full([size // BLOCK for size in shape], deviation / 64)}


def round_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """As the checkpoints were made to run: x [..., K] in FP8, and a scale for each 128 of a token's values."""
    groups = x.float().unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / LARGEST
    return (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2), scales


def rounded(x: Tensor) -> Tensor:
    codes, scales = round_activations(x)
    return (torch.unflatten(codes.float(), -1, (-1, BLOCK)) * scales[..., None]).flatten(-2).to(x.dtype)


class Float8(Packed):
    def __init__(self, inputs: int, parts: Sequence[int], scheme: Scheme) -> None:
        super().__init__(inputs, parts, scheme)
        self.codes = stored(self.outputs, inputs, dtype=torch.uint8)
        self.scales = stored(self.outputs // BLOCK, inputs // BLOCK, dtype=torch.float32)

    def encode(self, codes: Codes) -> dict[str, Tensor]:
        return {"codes": codes.codes, "scales": codes.scales}

    def rounds(self, rows: int) -> bool:
        """Whether a product of so many rows is to run on FP8 tensor cores."""
        return self.scheme.activations == ROUNDED and rows > FEW_ROWS

    def multiply(self, x: Tensor, ops: Operators) -> Tensor:
        return super().multiply(rounded(x) if self.rounds(ops.rows(x)) else x, ops)

    def expand(self, rows: slice) -> Tensor:
        # In integers, as compilers for older GPUs have no FP8 type, and a CPU converts it a value at a time.
        codes = self.codes[rows].int()
        exponent, fraction = codes >> 3 & 15, codes & 7
        size = torch.where(exponent == 0, fraction << 1, (fraction | 8) << exponent)
        blocks = torch.where(codes < 128, size, -size).float().view(-1, BLOCK, self.inputs // BLOCK, BLOCK)
        scales = self.scales[rows.start // BLOCK : rows.stop // BLOCK] * 2.0**-10
        return (blocks * scales[:, None, :, None]).view(-1, self.inputs)
