"""Rewrites a checkpoint's weights as the blocks take them, a tensor at a time."""

import json
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from compile.checkpoints import random
from compile.checkpoints.description import plain, read_config
from compile.checkpoints.tensors import Tensors, write_shards
from compile.formats.packing import apply_packing, choose_packing, pack_matrix
from compile.formats.scheme import Packing
from compile.hardware import check_disk
from compile.models.families import build_model
from compile.models.family import Family
from compile.models.matrix import Matrix
from compile.plan import Plan
from compile.publish import WEIGHTS
from compile.survey import outline, packed_model
from runtime.errors import StillframeError

HEAD = "lm_head"


def pack(plan: Plan) -> Plan:
    """Returns the plan, corrected where the weights show that the config is wrong about its head or their packing.

    Its checkpoint is then one for the reference: the same weights, under a config that any transformers reads alike.
    """
    if plan.settings.random:
        random.write_weights(plan.checkpoint)
    tensors = Tensors(plan.checkpoint)
    plan = _corrected(plan, tensors)
    model = packed_model(plan.blueprint)
    check_disk(plan.package, sum(parameter.nbytes for parameter in model.parameters()))
    (plan.package / WEIGHTS).mkdir()
    write_shards(_checked(model, _weights(model, plan.packing, tensors, plan.device)), plan.package / WEIGHTS)

    reference = plan.package.with_name("reference")
    reference.mkdir()
    (reference / "config.json").write_text(json.dumps(plain(read_config(plan.checkpoint))))
    tensors.write_index(reference)
    return replace(plan, checkpoint=reference)


def _corrected(plan: Plan, tensors: Tensors) -> Plan:
    config, model = plan.config, build_model(plan.config, plan.processor, plan.dtype, plan.sites["vision"].dtype)
    if model.text.head is None and _has_own_head(model, tensors):
        # A fine-tune that trained its head apart often keeps the base model's config.
        config = config | {"tie_word_embeddings": False}
        model = build_model(config, plan.processor, plan.dtype, plan.sites["vision"].dtype)
    _check_biases(model, tensors)
    packing = choose_packing(model, config, plan.settings, plan.device, tensors)
    if (config, packing) == (plan.config, plan.packing):
        return plan
    programs, stages = outline(plan.settings, apply_packing(model, packing), plan.buckets, plan.sites)
    return replace(plan, config=config, packing=packing, programs=programs, stages=stages)


def _has_own_head(model: Family, tensors: Tensors) -> bool:
    if f"{HEAD}.weight" not in tensors:
        return f"{HEAD}.qweight" in tensors
    head, embedding = tensors.raw(f"{HEAD}.weight"), model.weight("text.embedding.weight", tensors.read)
    return head.element_size() == 1 or not torch.equal(head, embedding)


def _check_biases(model: Family, tensors: Tensors) -> None:
    """AutoGPTQ gives every layer a bias of zeros. Any other would be lost, as the text model has none."""
    matrices = (path for path, module in model.text.named_modules() if isinstance(module, Matrix))
    for name in (f"{stem}.bias" for path in matrices for stem in model.text.sources(path, model.TEXT_ROOT)):
        if name in tensors and tensors.read(name).any():
            raise StillframeError(f"{name} is not zero, and a text model's biases are not supported. Choose another.")


def _weights(model: Family, packing: Packing, tensors: Tensors, device: str) -> Iterator[tuple[str, Tensor]]:
    packed = tuple(f"text.{path}." for path in packing)
    for name, _ in model.named_parameters():
        try:
            if not name.startswith(packed):
                yield name, model.weight(name, tensors.read)
        except RuntimeError as error:  # Its parts do not join.
            raise _mismatch(name, str(error)) from None
    for path, schemes in packing.items():
        matrix, stems = model.text.get_submodule(path), model.text.sources(path, model.TEXT_ROOT)
        try:
            for name, tensor in pack_matrix(matrix, stems, schemes, tensors, device):
                yield f"text.{path}.{name}", tensor
        except RuntimeError as error:
            raise _mismatch(f"text.{path}", str(error)) from None


def _checked(model: Family, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        parameter = model.get_parameter(name)
        if tensor.shape != parameter.shape:
            raise _mismatch(name, f"it is {list(tensor.shape)}, not {list(parameter.shape)}")
        if parameter.is_floating_point():
            _check_range(name, tensor, parameter.dtype)
        yield name, tensor.to(parameter.dtype)


def _check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    peak = torch.stack(tensor.aminmax()).abs().max().float()
    if not peak.isfinite():
        raise StillframeError(f"The checkpoint's weights for {name} are not finite. Download or train it again.")
    if peak > torch.finfo(dtype).max:
        raise StillframeError(f"The weights for {name} reach {peak:.3g}, which overflows {dtype}. Use dtype=bfloat16.")


def _mismatch(name: str, cause: str) -> StillframeError:
    return StillframeError(
        f"The checkpoint's weights for {name} do not match its config.json: {cause}. Take both from the same save."
    )
