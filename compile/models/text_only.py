"""Models that read text alone: dense Qwen3, and Llama as SmolLM2 has it."""

from collections.abc import Mapping
from typing import Any

from compile.models.family import Family, StandIn
from compile.models.text import TextModel
from compile.settings import Shapes
from runtime.inputs.layouts.text import TextLayout


class TextOnly(Family):
    TEXT_ROOT = "model"
    AUTO_CLASS = "AutoModelForCausalLM"
    STAND_IN = StandIn(markup=["<think>", "</think>"])

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        self.text = TextModel(config, config["tie_word_embeddings"], qk_norm=config["model_type"] == "qwen3")

    def layout(self, names: Mapping[int, str], shapes: Shapes) -> TextLayout:
        return TextLayout()
