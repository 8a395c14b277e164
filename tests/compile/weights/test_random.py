import re

import pytest
import torch
import transformers

from compile.config.overrides import presets, read_settings
from compile.models.families import build_model, family_of
from compile.weights.description import plain
from compile.weights.tensors import Tensors
from tests.support import tiny

# The sums over the published checkpoints' tensors, with a tied head counted once.
PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-vl-2b": 2_127_532_032,
    "qwen3-vl-4b": 4_437_815_808,
    "qwen3-vl-8b": 8_767_123_696,
    "qwen3-vl-32b": 33_357_390_064,
    "smollm2-135m": 134_515_008,
    "smolvlm-256m": 256_484_928,
}


@pytest.mark.parametrize("preset", presets("model"))
def test_a_presets_architecture_is_the_released_models(preset):
    geometry = plain(read_settings([f"model={preset}"]).model.geometry)
    parameters = PARAMETERS[re.sub(r"-(fp8|thinking|gptq-int\d|embedding|reranker)\b", "", preset)]
    config = transformers.AutoConfig.for_model(**geometry)
    with torch.device("meta"):
        theirs = getattr(transformers, family_of(geometry).AUTO_CLASS).from_config(config)
    assert theirs.num_parameters() == parameters
    context = 262144 if preset.startswith("qwen3-vl") else 40960 if preset.startswith("qwen3") else 8192
    assert config.get_text_config().max_position_embeddings == (32768 if preset == "qwen3-embedding-0.6b" else context)
    # Ours folds the patch embedding's two frames into one, and has a norm's weights for each head.
    processor = family_of(geometry).STAND_IN.files.get("preprocessor_config.json", {})
    ours = build_model(config.to_dict(), processor, "float16")
    assert sum(weight.numel() for weight in ours.parameters()) == pytest.approx(parameters, rel=5e-4)


@pytest.mark.parametrize("geometry", [tiny.QWEN, tiny.SMOLVLM, tiny.TEXT], ids=["tied", "untied", "text"])
def test_transformers_loads_a_random_checkpoint_whole(geometry, tmp_path):
    tiny.write_checkpoint(geometry, tmp_path)
    _, report = getattr(transformers, family_of(geometry).AUTO_CLASS).from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert ("lm_head.weight" in Tensors(tmp_path)) != geometry["tie_word_embeddings"]


def test_random_weights_are_the_same_every_time(qwen_checkpoint, tmp_path):
    again = tiny.write_checkpoint(tiny.QWEN, tmp_path)
    assert (again / "000.safetensors").read_bytes() == (qwen_checkpoint / "000.safetensors").read_bytes()
