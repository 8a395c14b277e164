"""Finds the family of a checkpoint."""

from typing import Any

import torch

from compile.models.family import Family
from compile.models.qwen3_vl import Qwen3VL
from compile.models.smolvlm import SmolVLM
from compile.models.text_only import TextOnly
from runtime.errors import StillframeError

FAMILIES: dict[str, type[Family]] = {
    "qwen3_vl": Qwen3VL,
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen3": TextOnly,
    "llama": TextOnly,
}


def family_of(config: dict[str, Any]) -> type[Family]:
    if config.get("model_type") not in FAMILIES:
        name = (config.get("architectures") or [config.get("model_type")])[0]
        raise StillframeError(
            f"The architecture {name} is not supported. "
            "Set model.source to a dense Qwen3-VL or Qwen3, a SmolVLM or a SmolLM2 checkpoint."
        )
    return FAMILIES[config["model_type"]]


def build_model(config: dict[str, Any], processor: dict[str, Any], dtype: str, vision_dtype: str = "") -> Family:
    """The model with no weights: its parameters have only shapes and types."""
    with torch.device("meta"):
        model = family_of(config)(config, processor).to(getattr(torch, vision_dtype or dtype))
    model.text.to(getattr(torch, dtype))
    return model.requires_grad_(False)
