"""Compares merged weights with PEFT's own layers, which apply the adapter unmerged.

The reference model reads the merged weights, so it cannot see a fault in the merge. PEFT loads the adapter into a model
with no weights, and each layer gets its base's only while it runs.
"""

import copy
import dataclasses

import peft
import torch
from torch import Tensor, nn
from torch.func import functional_call

from compile.config.plan import Plan
from compile.weights.adapter import MergedTensors
from compile.weights.description import empty_model, read_config
from compile.weights.source import ADAPTER_CONFIG, read_json
from runtime.errors import StillframeError

# Of the difference's norm, over the output's. Both sides are in FP32.
_BOUND = 1e-4
_ROWS, _TOKENS = 4, 1024


@torch.no_grad()
def check_adapter(plan: Plan) -> None:
    """Raises unless every layer that either side changes gives the same output on both."""
    assert plan.lineage
    merged = MergedTensors(plan.lineage, plan.config)
    adapter, model = merged.adapter, empty_model(read_config(plan.checkpoint))
    embedding, head = model.get_input_embeddings(), model.lm_head
    head.weight = embedding.weight if merged.tied else copy.deepcopy(head.weight)
    model.config.tie_word_embeddings = merged.tied
    layers = {path: layer for path, layer in model.named_modules() if list(layer.parameters(recurse=False))}
    plain, paths = copy.deepcopy(layers), {layer: path for path, layer in layers.items()}

    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    fields = {key: value for key, value in read_json(plan.lineage.adapter / ADAPTER_CONFIG).items() if key in known}
    fields.update(init_lora_weights=True, inference_mode=True)
    try:
        config = peft.LoraConfig(**fields)
        loaded = peft.PeftModel(model.model if adapter.root else model, config, low_cpu_mem_usage=True).eval()
        _load(loaded, {key: adapter.tensors.raw(key) for key in adapter.tensors})
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise StillframeError(f"PEFT cannot load the adapter: {error}. Save it again, or upgrade peft.") from None
    if merged.tied and embedding.weight.is_meta != head.weight.is_meta:  # Loading one of them has untied the two.
        embedding.weight = head.weight = head.weight if embedding.weight.is_meta else embedding.weight

    def values(module: nn.Module, path: str) -> dict[str, Tensor]:
        """PEFT's layer's parameters, with the base's in place of those that the adapter lacks."""
        found = {}
        for name, parameter in module.named_parameters():
            inner, _, kind = name.rpartition(".")
            owner = module.get_submodule(inner)
            if not parameter.is_meta:
                found[name] = parameter.float()
            elif owner in paths:
                stored = merged.base.read(f"{paths[embedding if merged.tied and owner is head else owner]}.{kind}")
                found[name] = torch.zeros(parameter.shape)  # The vocabulary may have changed.
                found[name][: len(stored)] = stored[: len(parameter)]
            else:
                raise StillframeError(
                    f"{ADAPTER_CONFIG} targets {path}, and the adapter has no weights for it. Take both from one save."
                )
        return found

    for path, layer in plain.items():
        names = {kind: f"{path}.{kind}" for kind, _ in layer.named_parameters()}
        theirs = model.get_submodule(path)
        untouched = theirs is layers[path] and all(parameter.is_meta for parameter in theirs.parameters())
        if untouched and not any(map(merged.changes, names.values())):
            continue
        x = _input(layer, adapter.token_ids(names["weight"]))
        expected = functional_call(theirs, values(theirs, path), x)
        found = functional_call(layer, {kind: merged.read(name).float() for kind, name in names.items()}, x)
        if not expected.isfinite().all():
            raise StillframeError(f"The adapter's weights for {path} are not finite. Train it again.")
        if not (distance := float((found - expected).norm() / expected.norm().clamp(min=1e-30))) <= _BOUND:
            raise StillframeError(
                f"With the adapter merged, {path} differs from PEFT's by {distance:.2g} of its output, so no package "
                f"was written. Check that {ADAPTER_CONFIG} targets the layers that the adapter has weights for."
            )


def _load(model: nn.Module, state: dict[str, Tensor]) -> None:
    """PEFT renames the tensors. It would then move them to the base's device, which here would drop their values."""
    renamed: dict[str, Tensor] = {}

    def intercept(_: nn.Module, given: dict[str, Tensor], *__: object) -> None:
        renamed.update(given)
        given.clear()

    with model.register_load_state_dict_pre_hook(intercept):
        peft.set_peft_model_state_dict(model, state, low_cpu_mem_usage=True)
    model.load_state_dict(renamed, strict=False, assign=True)


def _input(layer: nn.Module, trained_ids: list[int]) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if isinstance(layer, nn.Embedding):
        ids = torch.linspace(0, layer.num_embeddings - 1, _TOKENS).long()
        return torch.cat([ids, torch.tensor([n for n in trained_ids if n < layer.num_embeddings]).long()])
    shape = layer.get_parameter("weight").shape
    return torch.randn(_ROWS, *shape[1:] or shape, generator=generator)
