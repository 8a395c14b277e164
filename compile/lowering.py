"""Lowers one block, and times one kernel. These run in child processes, and never see the model's weights."""

from pathlib import Path

import torch
from torch import Tensor

from compile import backends
from compile.hardware import enter
from compile.models.operators import Operators
from compile.plan import Plan
from compile.publish import KERNELS
from compile.survey import trace
from compile.timing import seconds_per_call
from compile.tracing.blocks import Block, empty, spec_of
from runtime import backends as loaders
from runtime.execution.torch_device import TorchDevice
from runtime.package.manifest import ITEM_BYTES, Call, Spec

_traced: dict[Path, dict[str, Block]] = {}


def lower(plan: Plan, backend: str, name: str) -> tuple[str, str]:
    """The kernel's file within the package, and the backend's remark on it."""
    module = backends.find(backend)
    file = f"{KERNELS}/{name}.{backend}{module.SUFFIX}"
    (plan.package / file).parent.mkdir(exist_ok=True)
    return file, module.lower(_block(plan, name), enter(plan.site_of(name)), plan.package / file)


def unfused_bytes(plan: Plan, backend: str, name: str, file: str) -> int:
    """A kernel's scratch memory if it holds all the attention scores, and otherwise 0.

    Only a kernel that works on addresses asks for scratch. The others call fused attention by name.
    """
    block = _block(plan, name)
    specs = block.uses[-1]
    loader = loaders.find(backend)
    if loader.NEEDS_TORCH or (attention := block.attention(specs)) is None:
        return 0
    kernel = loader.load(plan.package / file, enter(plan.site_of(name)))
    assert isinstance(kernel, loaders.PointerKernel)
    scratch = kernel.prepare([spec.shape for spec in specs])
    # At a short length the block's other values outweigh the scores, and whether it is fused hardly matters.
    others = 4 * attention.tokens * max(spec.shape[0] for spec in specs[-len(block.weights) :])
    return scratch if scratch >= max(attention.scores, others) * ITEM_BYTES[plan.site_of(name).dtype] else 0


@torch.no_grad()
def seconds(plan: Plan, backend: str, name: str, file: str) -> float:
    """A kernel's time at its usual shape, on random values."""
    block, site = _block(plan, name), plan.site_of(name)
    device = TorchDevice(site.device, site.ordinal)
    kernel = loaders.find(backend).load(plan.package / file, site.device)
    inputs = [_random(spec, site.device) for spec in block.typical()]
    outputs = [spec_of(x) for x in block.function(Operators())(*(empty(spec, "meta") for spec in block.typical()))]
    return seconds_per_call(lambda: device.call(Call(name, (), ()), kernel, list(inputs), outputs), site.device)


def bindings(plan: Plan, backend: str, stage: str) -> dict[str, str]:
    """The versions and hardware that a backend's kernels are bound to."""
    bound = loaders.find(backend).binding(enter(plan.sites[stage]))
    # Eager kernels run anywhere, unless the weights are laid out for this CPU's Int4 kernel.
    return {} if backend == "eager" and not any(s.activations == "bfloat16" for s in plan.schemes) else bound


def _random(spec: Spec, device: str) -> Tensor:
    tensor = empty(spec, device)
    return tensor.normal_(std=spec.shape[-1] ** -0.5) if tensor.is_floating_point() else tensor.fill_(1)


def _block(plan: Plan, name: str) -> Block:
    if plan.package not in _traced:
        _traced[plan.package] = trace(plan.blueprint)[1]
    return _traced[plan.package][name]
