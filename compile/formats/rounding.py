"""`quantize=`: rounds a 16-bit matrix to integers. It needs no sample data, and so cannot be fitted to any."""

import torch
from torch import Tensor

from compile.checkpoints.tensors import Tensors
from compile.formats.packed import Codes
from compile.formats.scheme import Scheme
from runtime.errors import StillframeError

# The largest that divides the inputs is taken. At four bits, a scale for each 64 adds half a bit to a weight.
_GROUPS = {8: (128, 64, 32), 4: (64, 32)}
# A group's range is tried at these shares of its extremes: clipping an outlier gives the rest finer steps.
_CLIPS = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}
_CHUNK = 1 << 20
_FINEST = 2.0**-24


def scheme_for(bits: int, inputs: int) -> Scheme:
    for group in _GROUPS[bits]:
        if inputs % group == 0:
            return Scheme("rounding", bits, group)
    raise StillframeError(f"quantize needs widths that are multiples of 32, and this model has {inputs}. Leave it out.")


def read(tensors: Tensors, stem: str, scheme: Scheme, device: str) -> Codes:
    weight = tensors.read(f"{stem}.weight")
    if weight.dim() != 2:
        raise StillframeError(f"The checkpoint's {stem} is not a matrix. Download it again.")
    rows = max(1, _CHUNK * (1 if device == "cpu" else 16) // weight.shape[1])
    return Codes.join([_round(part.to(device), scheme) for part in weight.split(rows)])


def _round(weight: Tensor, scheme: Scheme) -> Codes:
    """Each group takes the range with the least squared error. Scales are BF16, which every layout holds exactly."""
    groups, top = torch.unflatten(weight.float(), 1, (-1, scheme.group)), 2**scheme.bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)

    def codes(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(0, top)

    tried = []
    for clip in _CLIPS[scheme.bits]:
        # Never rounded down, which would clip the extremes. On FP16's grid too, which the GPU's kernels multiply in.
        scales = ((high - low) * clip / top * (1 + 2.0**-8)).bfloat16().float()
        scales = ((scales / _FINEST).ceil().clamp(min=1) * _FINEST).half().float()
        zeros = (-low * clip / scales).round().clamp(0, top)
        errors = codes(scales, zeros).sub_(zeros).mul_(scales).sub_(groups).square_().sum(2, keepdim=True)
        tried.append((errors, scales, zeros))
    errors, scales, zeros = (torch.stack(each) for each in zip(*tried, strict=True))
    best = errors.argmin(0, keepdim=True)
    scales, zeros = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    return Codes(codes(scales, zeros).flatten(1).byte().cpu(), scales[..., 0].cpu(), zeros[..., 0].int().cpu())
