"""Reads a PEFT LoRA adapter, and merges it into its base model's weights as each tensor is read.

The result is the model that PEFT runs with the adapter unmerged. So a tied head whose embedding alone was trained is
untied here, where `merge_and_unload` would change both.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from compile.config.plan import Lineage, Plan
from compile.models.families import family_of
from compile.weights.description import describe, empty_model, overlay, read_config
from compile.weights.formats import declared_scheme
from compile.weights.source import ADAPTER_CONFIG, read_json
from compile.weights.tensors import FLOATS, HEAD, Tensors
from runtime.errors import StillframeError
from runtime.package.manifest import Spec

# The second holds a vision tower that ms-swift's `lora_llm` trained whole.
FILES = ("adapter_model.safetensors", "vit.safetensors")
_PREFIX = "base_model.model."
_UPDATE = re.compile(
    r"(.+)\.(?:lora_(A|B)\.weight|lora_embedding_(A|B)|lora_(magnitude)_vector|token_adapter\.trainable_(tokens)_delta)"
)
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# These choose the layers, which the tensors' names give too, or concern training alone.
_IGNORED = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|task_type|peft_(type|version)|inference_mode|bias|fan_in_fan_out|"
    r"(target|exclude)_modules|layers_(pattern|to_transform)|(target_)?modules_to_tie|lora_dropout|init_lora_weights|"
    r"eva_config|corda_config|lora_ga_config|loftq_config|astra_config|megatron_core|qalora_group_size|"
    r"lora_dtype|lorap_.*|unsloth.*"
)
# The others, such as PiSSA, take their first values out of the base model's weights.
_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE = "Merge it with PEFT's merge_and_unload(), and set model.source to the saved model."

_Rank = Annotated[int, Meta(ge=1)]
_Ids = list[Annotated[int, Meta(ge=0)]]


class _Config(Struct, frozen=True):
    """The fields of PEFT's `LoraConfig` that bear on the merged weights."""

    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: _Ids | dict[str, _Ids] = []
    ensure_weight_tying: bool = False


def _read_config(folder: Path) -> _Config:
    fields = {key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if value is not None}
    if (kind := fields.get("peft_type", "of no peft_type")) != "LORA":
        raise StillframeError(f"The adapter in {folder} is {kind}, and only PEFT's LORA is supported. {_MERGE}")
    unknown = [key for key in fields.keys() - _Config.__struct_fields__ if fields[key] and not _IGNORED.fullmatch(key)]
    for key in sorted(unknown) + ["init_lora_weights"] * (fields.get("init_lora_weights") not in _INITS):
        raise StillframeError(f"The adapter in {folder} has {key}={fields[key]!r}, which is not supported. {_MERGE}")
    try:
        config = msgspec.convert(fields, _Config)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise StillframeError(f"{folder / ADAPTER_CONFIG} has a wrong value: {error}. Save it again.") from None
    return config


class Adapter:
    """An adapter's tensors, sorted by the base model's weight that each changes. Values are keys of `tensors`."""

    def __init__(self, folder: Path) -> None:
        self.config = _read_config(folder)
        if not (folder / FILES[0]).exists():
            raise StillframeError(
                f"{folder} has no {FILES[0]}. Download it, or save the adapter as safetensors: pickled weights can run "
                "code, and are never loaded."
            )
        self.tensors = Tensors(folder, [name for name in FILES if (folder / name).exists()])
        if not list(self.tensors):
            raise StillframeError(f"{folder / FILES[0]} holds no tensor. Save the adapter again.")
        # An adapter that was trained on the model without its head, as for embeddings, has shorter names.
        whole = any(key.startswith((f"{_PREFIX}model.", f"{_PREFIX}lm_head.")) for key in self.tensors)
        self.root = "" if whole else "model."
        self.updates: dict[str, dict[str, str]] = defaultdict(dict)
        """`A`, `B`, DoRA's `magnitude`, and the trained rows of `tokens`."""
        self.copies: dict[str, str] = {}
        """Whole tensors of `modules_to_save`. These are trained as copies, so a tied weight does not follow them."""
        self.originals: dict[str, str] = {}
        """Whole tensors that take the base's place, such as a resized embedding."""
        for key in self.tensors:
            self._sort(key)

    def _sort(self, key: str) -> None:
        name = self.root + key.removeprefix(_PREFIX)
        if not key.startswith(_PREFIX) or self.tensors.spec(key).dtype not in FLOATS:
            raise _unsupported(key)
        if match := _UPDATE.fullmatch(name):
            self.updates[f"{match[1]}.weight"][match[match.lastindex or 0]] = key
        elif _COPY.search(key) and _COPY.sub("", key) in self.tensors:
            pass  # PEFT writes a copy twice, if it also saves the embeddings or the biases.
        elif not _WRAPPERS.search(name) and any(f"{module}." in name for module in self.config.modules_to_save):
            self.copies[name] = key
        else:
            self.originals[_WRAPPERS.sub("", name)] = key

    def rank(self, name: str) -> int:
        return int(self._matching(self.config.rank_pattern, name, self.config.r))

    def scale(self, name: str) -> float:
        alpha = self._matching(self.config.alpha_pattern, name, self.config.lora_alpha)
        return alpha / (math.sqrt(self.rank(name)) if self.config.use_rslora else self.rank(name))

    def _matching(self, patterns: dict[str, Any], name: str, default: float) -> float:
        module = name.removeprefix(self.root).removesuffix(".weight")
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)

    def token_ids(self, name: str) -> list[int]:
        """The rows that `tokens` replaces. A tied head has the embedding's, unless the config gives it its own."""
        if isinstance(ids := self.config.trainable_token_indices, list):
            return ids
        own = [ids[key] for key in ids if name.endswith(f"{key}.weight")]
        return next(iter(own or ids.values()), [])

    def is_embedding(self, name: str) -> bool:
        """PEFT stores an embedding's factors transposed."""
        return self.updates[name].get("A", "").endswith("embedding_A")

    def vocabulary(self, embedding: str, default: int) -> int:
        """How many rows the embedding had in training. `resize_token_embeddings` may have added or removed some."""
        for name in (embedding, HEAD):
            if key := self.copies.get(name) or self.originals.get(name) or self.updates.get(name, {}).get("B"):
                columns = "embedding_B" in key and self.updates[name].get("A")
                shape = self.tensors.spec(columns or key).shape
                return shape[-1 if columns else 0] if shape else default
        return max([default, *(n + 1 for n in self.token_ids(embedding))])

    def check_shapes(self, shapes: dict[str, tuple[int, ...]], base: str) -> None:
        """`shapes` are the base model's, at this adapter's vocabulary."""
        expected = {key: shapes.get(name) for name, key in [*self.copies.items(), *self.originals.items()]}
        for name, parts in self.updates.items():
            if len(shapes.get(name, ())) < 2:
                raise _unsupported(min(parts.values()), base)
            (outputs, *inputs), rank = shapes[name], self.rank(name)
            ones = (1,) * (len(inputs) - 1)  # A convolution's.
            own = {"A": (rank, *inputs), "B": (outputs, rank, *ones), "magnitude": (1,) * bool(ones) + (outputs, *ones)}
            if self.is_embedding(name):
                own = {"A": (rank, outputs), "B": (*inputs, rank), "magnitude": (*inputs,)}
            own["tokens"] = (len(self.token_ids(name)), *inputs)
            needed = {"tokens"} if "tokens" in parts else {"A", "B", *["magnitude"] * self.config.use_dora}
            if parts.keys() != needed or max(self.token_ids(name) if "tokens" in parts else [], default=0) >= outputs:
                raise StillframeError(f"The adapter's tensors for {name} do not match {ADAPTER_CONFIG}. Save it again.")
            expected |= {key: own[part] for part, key in parts.items()}
        for key, shape in expected.items():
            if shape is None:
                raise _unsupported(key, base)
            if (found := self.tensors.spec(key).shape) != shape:
                raise StillframeError(
                    f"The adapter's {key} is {list(found)}, where its config and the base model {base} call for "
                    f"{list(shape)}. Set model.base to the model that it was trained on."
                )


def _unsupported(key: str, base: str = "") -> StillframeError:
    other = f" If it was not trained on {base}, set model.base." * bool(base)
    return StillframeError(f"The adapter has {key}, which is not a LoRA tensor or a weight of its base model.{other}")


class MergedTensors(Tensors):
    """The base model's weights with an adapter applied. Whatever it updates is read in FP32."""

    def __init__(self, lineage: Lineage, config: dict[str, Any]) -> None:
        self.base = base = Tensors(lineage.base)
        self._folder, self._files, self._entries = base._folder, base._files, base._entries
        self.adapter = adapter = Adapter(lineage.adapter)
        self._embedding, self._vocabulary = _embedding(config), config.get("text_config", config)["vocab_size"]
        self.tied = lineage.tied and not base.has_own_head(self._embedding)
        self._whole, self._updates = adapter.originals | adapter.copies, dict(adapter.updates)
        self._column_norms: dict[str, Tensor] = {}
        if self.tied:
            shared = adapter.originals.get(self._embedding) or adapter.originals.get(HEAD)
            if adapter.config.ensure_weight_tying:
                shared = adapter.copies.get(self._embedding, shared)
            self._whole = (dict.fromkeys([self._embedding, HEAD], shared) if shared else {}) | self._whole
            if "tokens" in self._updates.get(self._embedding, {}):
                self._updates.setdefault(HEAD, self._updates[self._embedding])
        for name in filter(self.__contains__, (self._embedding, HEAD)):  # An embedding model may have no head.
            trained = adapter.token_ids(name) if "tokens" in self._updates.get(name, {}) else []
            known = self._vocabulary if name in self._whole else base.spec(self._in_base(name)).shape[0]
            if not set(range(known, self._vocabulary)) <= set(trained):
                raise StillframeError(
                    f"The adapter was trained with {self._vocabulary} tokens, and does not hold the rows that were "
                    f"added to {name}. Save it with save_embedding_layers=True."
                )

    def changes(self, name: str) -> bool:
        return name in self._whole or name in self._updates

    def _in_base(self, name: str) -> str:
        return self._embedding if name == HEAD and self.tied else name

    def __contains__(self, name: str) -> bool:
        if name == HEAD and self.tied:
            return self.changes(HEAD) or self.changes(self._embedding)
        return name in self.base

    def spec(self, name: str) -> Spec:
        spec = self.base.spec(self._in_base(name))
        return Spec(spec.dtype, (self._vocabulary, *spec.shape[1:])) if name in (self._embedding, HEAD) else spec

    def raw(self, name: str, rows: slice | None = None) -> Tensor:
        rows = slice(*(rows or slice(None)).indices(self.spec(name).shape[0]))
        parts = self._updates.get(name, {})
        weight = self._updated(name, rows)
        if "magnitude" not in parts:
            return weight
        # DoRA: each output's weights have a trained length. An embedding's outputs are its columns.
        magnitude = self.adapter.tensors.raw(parts["magnitude"]).float().flatten()
        if not self.adapter.is_embedding(name):
            weight.flatten(1).mul_((magnitude[rows] / weight.flatten(1).norm(dim=1))[:, None])
            return weight
        if name not in self._column_norms:
            self._column_norms[name] = self._updated(name, slice(0, self.spec(name).shape[0])).norm(dim=0)
        return weight.mul_(magnitude / self._column_norms[name])

    def _updated(self, name: str, rows: slice) -> Tensor:
        own, parts = self.adapter.tensors, self._updates.get(name)
        stored = own.raw(self._whole[name], rows) if name in self._whole else self.base.raw(self._in_base(name), rows)
        if not parts:
            return stored
        weight = torch.empty(rows.stop - rows.start, *stored.shape[1:])
        weight[: len(stored)] = stored
        if "tokens" in parts:
            ids = torch.tensor(self.adapter.token_ids(name))
            within = (ids >= rows.start) & (ids < rows.stop)
            weight[ids[within] - rows.start] = own.raw(parts["tokens"])[within].float()
            return weight
        down, up = (own.raw(parts[part]).flatten(1) for part in "AB")  # [rank, inputs], [outputs, rank]
        if self.adapter.is_embedding(name):
            down, up = up.T, down.T
        weight.flatten(1).addmm_(
            up[rows].float().contiguous(), down.float().contiguous(), alpha=self.adapter.scale(name)
        )
        return weight

    def drop_page_cache(self) -> None:
        self.base.drop_page_cache()
        self.adapter.tensors.drop_page_cache()


def open_weights(plan: Plan) -> Tensors:
    """The weights that a build converts, and that its reference runs."""
    return MergedTensors(plan.lineage, plan.config) if plan.lineage else Tensors(plan.checkpoint)


def write_adapted(folder: Path, base: Path, base_name: str, target: Path) -> Lineage:
    """Writes the adapted model's small files to `target`, and checks the adapter. The base's weights are not needed."""
    adapter, config = Adapter(folder), read_config(base)
    if config.get("quantization_config") or declared_scheme(config):
        raise StillframeError(
            f"The adapter's base model, {base_name}, is quantized, and merging would quantize it again. Set model.base "
            "to its 16-bit original, and add quantize=int8 or int4."
        )
    overlay(base, folder, target)
    filled = describe(target)
    vocabulary = adapter.vocabulary(_embedding(config), filled.config.get("text_config", filled.config)["vocab_size"])
    if (last := max(filled.names, default=0)) >= vocabulary:
        raise StillframeError(
            f"The adapter's tokenizer has {filled.names[last]} as token {last}, and its embedding has {vocabulary} "
            "rows. Save it with save_embedding_layers=True, or with the embedding and the head in modules_to_save."
        )
    config.get("text_config", config)["vocab_size"] = vocabulary
    if "vocab_size" in config:  # SmolVLM has it twice.
        config["vocab_size"] = vocabulary
    (target / "config.json").write_text(json.dumps(config))
    parameters = empty_model(config).named_parameters(remove_duplicate=False)
    adapter.check_shapes({name: tuple(parameter.shape) for name, parameter in parameters}, base_name)
    return Lineage(folder, base, filled.config["tie_word_embeddings"])


def _embedding(config: dict[str, Any]) -> str:
    return f"{family_of(config).TEXT_ROOT}.embed_tokens.weight"
