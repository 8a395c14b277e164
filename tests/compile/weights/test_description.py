import codecs
import json

import pytest
import tokenizers
import torch

from compile.models.families import build_model
from compile.weights.description import describe
from runtime.errors import StillframeError
from tests.support import tiny

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 11422654\n"


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json. Set model.source"),
        ("config.json", b'{"model_type": "qwe', "config.json is not valid JSON"),
        ("config.json", b"[]", "it is not an object"),
        ("tokenizer.json", None, "no usable tokenizer.json. Download it again"),
        ("tokenizer.json", POINTER, "Run git lfs pull"),
        ("preprocessor_config.json", None, "no usable preprocessor_config.json. Download it again"),
        ("preprocessor_config.json", b'{"image_mean": [0], "image_std": [1]}', "no usable preprocessor_config.json"),
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", b"{% for %}", "cannot be used"),
        ("chat_template.jinja", b"\xff\xfe{", "cannot be used"),
        ("chat_template.jinja", b"{{ 'user: ' + messages[0].content }}", "cannot be used"),
        ("chat_template.jinja", b"{{ messages[0].role }}", "no place for a picture"),
    ],
)
def test_a_missing_or_damaged_file_is_named(checkpoint, file, content, message):
    (checkpoint / file).unlink()
    if content:
        (checkpoint / file).write_bytes(content)
    with pytest.raises(StillframeError) as raised:
        describe(checkpoint)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model_type": "llava", "architectures": ["Llava"]},
            "Llava is not supported.*Qwen3-VL or Qwen3, a SmolVLM or a SmolLM2",
        ),
        ({"model_type": "qwen3_vl_moe"}, "not supported.*dense"),
        ({"image_token_id": 5}, "tokenizer has no image token"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(checkpoint, fields, message):
    edit(checkpoint / "config.json", **fields)
    with pytest.raises(StillframeError, match=message):
        describe(checkpoint)


def test_a_token_that_the_tokenizers_settings_call_special_is_special(checkpoint):
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    edit(checkpoint / "tokenizer_config.json", additional_special_tokens=["<b>"])
    assert [token["special"] for token in describe(checkpoint).tokenizer["added_tokens"][-2:]] == [False, True]


@pytest.mark.parametrize("file", ["chat_template.json", "tokenizer_config.json"])
@pytest.mark.parametrize("named", [False, True])
def test_the_template_is_found_wherever_it_lives(checkpoint, file, named):
    template = (checkpoint / "chat_template.jinja").read_text()
    other = f"other {template}"
    edit(checkpoint / "tokenizer_config.json", chat_template="a text model's")
    listed = [{"name": "tools", "template": "tools"}, {"name": "default", "template": other}]
    edit(checkpoint / file, chat_template=listed if named else other)
    assert describe(checkpoint).template == template
    (checkpoint / "chat_template.jinja").unlink()
    assert describe(checkpoint).template == other


def test_the_image_processor_may_live_inside_the_processors_config(checkpoint):
    before, own = describe(checkpoint), checkpoint / "preprocessor_config.json"
    edit(checkpoint / "processor_config.json", image_processor=json.loads(own.read_text()))
    own.unlink()
    assert describe(checkpoint) == before


def test_a_vocabulary_and_merges_serve_for_a_tokenizer(checkpoint):
    before = describe(checkpoint).tokenizer
    tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json")).model.save(str(checkpoint))
    (checkpoint / "tokenizer.json").unlink()
    added = {token.pop("id"): token for token in before["added_tokens"]}
    edit(checkpoint / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added)
    found = describe(checkpoint)
    assert found.tokenizer["model"]["merges"] == before["model"]["merges"]
    assert found.names[found.config["image_token_id"]] == "<|image_pad|>"


def test_files_may_begin_with_a_byte_order_mark(checkpoint):
    before = describe(checkpoint)
    for path in [*checkpoint.glob("*.json"), checkpoint / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert describe(checkpoint) == before


def test_both_spellings_of_the_rotary_settings_give_one_model(checkpoint):
    path = checkpoint / "config.json"
    text = {key: value for key, value in json.loads(path.read_text())["text_config"].items() if "rope" not in key}
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}

    def tables(**fields):
        edit(path, text_config=text | fields)
        found = describe(checkpoint)
        rotary = build_model(found.config, found.processor_config, "float32").text.rotary
        return torch.cat([part.constant.flatten() for part in rotary.modules() if hasattr(part, "constant")])

    published = tables(rope_scaling=rope, rope_theta=777)
    assert torch.equal(tables(rope_parameters=rope | {"rope_theta": 777}), published)
    assert not torch.equal(tables(rope_parameters=rope | {"rope_theta": 778}), published)


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": None}, {"temperature": 1}),
        ({"do_sample": True, "temperature": 0.6, "min_p": 0.1}, {"temperature": 0.6, "min_p": 0.1}),
    ],
)
def test_a_checkpoint_is_greedy_unless_it_asks_to_sample(checkpoint, fields, sampling):
    edit(checkpoint / "generation_config.json", **fields)
    assert describe(checkpoint).sampling == sampling


@pytest.mark.parametrize(
    ("module", "fields", "named"),
    [
        ("1_Pooling", {"pooling_mode": "mean"}, "mean pooling"),
        ("1_Pooling", {"pooling_mode_cls_token": True, "pooling_mode_lasttoken": False}, "cls_token pooling"),
        ("2_Dense", {"in_features": 64}, "the layer 2_Dense"),
    ],
)
def test_a_checkpoint_that_embeds_in_another_way_is_refused(checkpoint, tmp_path, module, fields, named):
    (checkpoint / module).mkdir()
    edit(checkpoint / module / "config.json", **fields)
    with pytest.raises(StillframeError, match=f"embeds with {named}"):
        tiny.build_inline(checkpoint, tmp_path / "package", "workload=embed")
