"""Adapters that PEFT wrote, against the model that PEFT ran as it saved them."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from compile.backends import eager
from compile.cache.keys import package_key
from compile.config.overrides import read_settings
from compile.verify.adapter import check_adapter
from compile.weights import tensors
from compile.weights.adapter import Adapter, MergedTensors, write_adapted
from compile.weights.description import describe, empty_model, read_config
from compile.weights.source import fetch_base, fetch_description, find_base
from runtime import Engine
from runtime.errors import StillframeError
from tests.support import tiny
from tests.support.adapters import train
from tests.support.quantized import read_weights, write_copy
from tests.support.reference import TextTransformers, frame, user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")
WEIGHTS, VOCABULARY = "adapter_model.safetensors", 2048
EMBEDDING = "model.language_model.embed_tokens.weight"
ABOUT_A_PICTURE = user(frame(64, 64), "Who is it?")


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def planned(folder, base):
    """As much of a plan as merging needs."""
    lineage = write_adapted(folder, base, "the/base", target := folder.with_name("adapted"))
    return SimpleNamespace(lineage=lineage, checkpoint=target, config=read_config(target))


@torch.no_grad()
def assert_merges_alike(folder, base, reference):
    plan = planned(folder, base)
    merged, model = MergedTensors(plan.lineage, plan.config), empty_model(plan.config)
    model = type(model)(model.config).float().eval()
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        weight = torch.cat(list(merged.read_slices(name))) if len(merged.spec(name).shape) == 2 else merged.read(name)
        assert torch.allclose(weight, merged.read(name), atol=1e-6)
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, torch.nn.Parameter(weight.float()))
    inputs = dict(reference.inputs(user("Who is it?") if isinstance(reference, TextTransformers) else ABOUT_A_PICTURE))
    inputs.pop("token_type_ids", None)
    inputs["input_ids"][0, -3:] = torch.tensor([7, 9, model.lm_head.out_features - 1])
    torch.testing.assert_close(model(**inputs).logits, reference.model(**inputs).logits, atol=2e-4, rtol=0)
    check_adapter(plan)
    return merged


@pytest.fixture(autouse=True)
def _several_slices(monkeypatch):
    monkeypatch.setattr(tensors, "SLICE_VALUES", 50_000)


@pytest.fixture(scope="module")
def saved(qwen_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "door"
    return folder, train(qwen_checkpoint, folder, target_modules="all-linear", modules_to_save=["merger"])


@pytest.fixture
def adapter(saved, tmp_path):
    """A copy to change."""
    return shutil.copytree(saved[0], tmp_path / "door")


EVERY_KIND = ["q_proj", "down_proj", "qkv", "linear_fc1", "patch_embed.proj", "embed_tokens", "lm_head"]
BOTH = ["embed_tokens", "lm_head"]
KINDS = {
    "every kind of layer": ({"target_modules": EVERY_KIND}, True),
    "DoRA": ({"target_modules": EVERY_KIND, "use_dora": True}, True),
    "rsLoRA with patterns": (
        {
            "target_modules": r".*\.(1|2)\..*(q_proj|v_proj|qkv)",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2, r"^model\.visual\.blocks\.1\..*": 9},
            "alpha_pattern": {"layers.2.self_attn.v_proj": 1.5, "v_proj": 20, "kv": 99},
        },
        False,
    ),
    "biases and norms": ({"target_modules": ["qkv"], "bias": "all", "modules_to_save": ["merger", "q_norm"]}, False),
    "a copy of the embedding": ({"modules_to_save": ["embed_tokens"]}, True),
    "a copy of the head": ({"modules_to_save": ["lm_head"], "save": True}, True),
    "a tied copy": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "a tied update": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "more tokens in copies": ({"modules_to_save": BOTH, "vocabulary": VOCABULARY + 64, "save": True}, True),
    "more tokens under an update": ({"target_modules": ["embed_tokens"], "vocabulary": VOCABULARY + 3}, True),
    "fewer tokens": ({"target_modules": ["lm_head"], "vocabulary": VOCABULARY - 8, "save": False}, True),
    "trained tokens": ({"trainable_token_indices": [9, 7, VOCABULARY], "vocabulary": VOCABULARY + 1}, False),
    "trained tokens beside the rest": ({"trainable_token_indices": [7], "vocabulary": 2100, "save": True}, False),
    "trained tokens of each": ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 8]}}, True),
    "no head": ({"headless": True, "rank_pattern": {r"^language_model\.layers\.1\..*": 2}}, False),
}


@pytest.mark.parametrize(("config", "untied"), KINDS.values(), ids=KINDS)
def test_merged_weights_give_pefts_logits(qwen_checkpoint, tmp_path, config, untied):
    reference = train(qwen_checkpoint, tmp_path / "adapter", **config)
    assert assert_merges_alike(tmp_path / "adapter", qwen_checkpoint, reference).has_own_head(EMBEDDING) == untied


@pytest.mark.slow
@pytest.mark.parametrize("geometry", [tiny.SMOLVLM, tiny.TEXT], ids=["smolvlm", "text"])
def test_so_do_the_other_families(geometry, tmp_path):
    base = tiny.write_checkpoint(geometry, tmp_path / "base")
    targets = ["q_proj", "patch_embedding", "modality_projection.proj"]
    reference = train(base, tmp_path / "adapter", VOCABULARY + 5, True, target_modules=targets, use_dora=True)
    assert_merges_alike(tmp_path / "adapter", base, reference)


def test_ms_swifts_whole_vision_tower_and_added_tokens_are_taken_from_its_own_files(qwen_checkpoint, tmp_path):
    reference = train(qwen_checkpoint, folder := tmp_path / "adapter")
    tower = dict(reference.model.model.visual.named_parameters(prefix="base_model.model.model.visual"))
    save_file({name: weight.data.mul_(1.1) for name, weight in tower.items()}, folder / "vit.safetensors")
    edit(folder / "args.json", new_special_tokens=["<door>", "<|im_end|>", "<gate>"])
    assert_merges_alike(folder, qwen_checkpoint, reference)
    reference.tokenizer.add_special_tokens({"additional_special_tokens": ["<door>", "<|im_end|>", "<gate>"]})
    assert describe(tmp_path / "adapted").names == {
        n: t.content for n, t in reference.tokenizer.added_tokens_decoder.items()
    }


def test_a_build_answers_as_peft_does_with_the_kernels_of_its_base(qwen_checkpoint, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLFRAME_CACHE", str(tmp_path / "cache"))
    tiny.build_inline(qwen_checkpoint, tmp_path / "base", reuse=True)
    monkeypatch.setattr(eager, "lower", mock.Mock(side_effect=AssertionError))
    with Engine.load(tiny.build_inline(saved[0], tmp_path / "door", reuse=True).folder) as engine:
        assert saved[1].distance(engine, user(frame(256, 256), "Is it dark?")) < 1e-4


@pytest.mark.slow
def test_a_head_that_training_untied_is_packaged_and_quantize_rounds_the_merged_weights(original, tmp_path, packaged):
    reference = train(original, tmp_path / "adapter", modules_to_save=["embed_tokens"])
    model, found = reference.model.model, packaged(tmp_path / "adapter", "quantize=int8")
    assert torch.equal(found.stored["text.embedding.weight"], model.embed_tokens.weight)
    matrices, layer = found.matrices(), model.layers[1].self_attn.q_proj
    torch.testing.assert_close(matrices["lm_head.weight"], reference.model.lm_head.weight, atol=0.01, rtol=0)
    expected = layer(torch.eye(layer.in_features)).T
    torch.testing.assert_close(matrices["model.layers.1.self_attn.q_proj.weight"], expected, atol=0.01, rtol=0)


def test_an_embedding_model_with_no_head_takes_an_adapter(original, tmp_path):
    layer = train(original, tmp_path / "adapter", headless=True).model.model.layers[1].self_attn.q_proj
    stored = {name.removeprefix("model."): x for name, x in read_weights(original).items()}
    base = write_copy(original, tmp_path / "base", stored, tie_word_embeddings=False)
    plan = planned(tmp_path / "adapter", base)
    check_adapter(plan)
    merged = MergedTensors(plan.lineage, plan.config).read("model.layers.1.self_attn.q_proj.weight")
    torch.testing.assert_close(merged, layer(torch.eye(layer.in_features)).T)


def test_a_fault_in_the_merge_ends_the_build(adapter, tmp_path, monkeypatch):
    scale = Adapter.scale
    monkeypatch.setattr(Adapter, "scale", lambda *given: 1.01 * scale(*given))
    with pytest.raises(StillframeError, match=r"blocks\.0\.attn\.qkv differs from PEFT's"):
        tiny.build_inline(adapter, tmp_path / "package")


def test_the_tokenizer_template_and_processor_saved_with_an_adapter_are_its_own(checkpoint, adapter, tmp_path):
    image = json.loads((checkpoint / "preprocessor_config.json").read_text())
    edit(checkpoint / "processor_config.json", image_processor=image)
    edit(adapter / "preprocessor_config.json", **image | {"max_pixels": 100_000})
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens(["<door>"])
    tokenizer.save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    edit(adapter / "chat_template.json", chat_template=f"Tuned. {tokenizer.chat_template}")
    edit(adapter / "config.json", quantization_config={"load_in_4bit": True})
    found = describe(planned(adapter, checkpoint).checkpoint)
    assert found.names[len(tokenizer) - 1] == "<door>" and found.template.startswith("Tuned.")
    assert found.processor_config["max_pixels"] == 100_000 and "quantization_config" not in found.config


class TestTheBase:
    @pytest.mark.parametrize(
        ("config", "arguments", "base"),
        [
            ({"base_model_name_or_path": "Qwen/Qwen3-0.6B"}, {}, "Qwen/Qwen3-0.6B"),
            ({"base_model_name_or_path": "org/model", "revision": "v2"}, {}, "org/model@v2"),
            ({"base_model_name_or_path": "unsloth/qwen3-0.6b-unsloth-bnb-4bit"}, {}, "unsloth/qwen3-0.6b"),
            ({"base_model_name_or_path": "unsloth/Qwen3-0.6B-bnb-4bit", "revision": "v2"}, {}, "unsloth/Qwen3-0.6B"),
            ({"base_model_name_or_path": "/gone/Qwen/Qwen3-0___6B"}, {"model": "Qwen/Qwen3-0.6B"}, "Qwen/Qwen3-0.6B"),
        ],
    )
    def test_is_the_one_that_training_named_unless_one_is_given(self, tmp_path, config, arguments, base):
        edit(tmp_path / "adapter_config.json", **config)
        edit(tmp_path / "args.json", **arguments)
        assert (find_base(tmp_path, None), find_base(tmp_path, "other/model")) == (base, "other/model")

    @pytest.mark.parametrize(("named", "cause"), [("/gone/model", "not on this machine"), (None, "does not name")])
    def test_must_be_given_if_that_cannot_be_found(self, adapter, plan, named, cause):
        edit(adapter / "adapter_config.json", base_model_name_or_path=named)
        with pytest.raises(StillframeError, match=rf"{cause}.*Set model\.base"):
            plan(adapter)

    def test_is_the_model_beside_the_adapter(self, checkpoint, saved, packaged):
        shutil.copytree(saved[0], checkpoint, dirs_exist_ok=True)
        edit(checkpoint / "adapter_config.json", base_model_name_or_path="/gone/model")
        torch.testing.assert_close(packaged(checkpoint).stored, packaged(saved[0]).stored, atol=0, rtol=0)
        with pytest.raises(StillframeError, match="holds an adapter too"):
            fetch_base(str(checkpoint), saved[0])

    def test_is_refused_for_a_whole_model(self, qwen_checkpoint, plan):
        with pytest.raises(StillframeError, match=r"model\.base is for an adapter, and .* has no adapter_config"):
            plan(qwen_checkpoint, f"model.base={qwen_checkpoint}")
        with pytest.raises(StillframeError, match=r"Set model\.source to the adapter"):
            read_settings(["model.base=org/model"])

    def test_must_fit_and_not_be_quantized(self, adapter, qwen_checkpoint, vision_original, original, plan, tmp_path):
        quantized = write_copy(qwen_checkpoint, tmp_path / "bnb", quantization_config={"load_in_4bit": True})
        for base, cause in [
            (vision_original, "layers.2.mlp"),
            (original, "not trained on"),
            (quantized, "16-bit orig"),
        ]:
            with pytest.raises(StillframeError, match=cause) as raised:
                plan(adapter, f"model.base={base}")
            assert "model.base" in str(raised.value)

    def test_of_a_hub_adapter_is_fetched_at_its_revision_and_its_weights_last(self, adapter, qwen_checkpoint):
        edit(adapter / "adapter_config.json", base_model_name_or_path="org/base", revision="v2")
        folders = {"org/door": adapter, "org/base": qwen_checkpoint}
        with (
            mock.patch("huggingface_hub.model_info"),
            mock.patch("huggingface_hub.snapshot_download", side_effect=lambda name, **_: folders[name]) as download,
        ):
            assert fetch_base(find_base(fetch_description("org/door"), None), adapter) == qwen_checkpoint
        calls = [(*c.args, c.kwargs["revision"], c.kwargs["allow_patterns"][0]) for c in download.call_args_list]
        assert calls == [
            ("org/door", None, "*.json"),
            ("org/door", None, "*.safetensors"),
            ("org/base", "v2", "*.json"),
        ]


def test_a_packages_key_follows_the_content_of_the_adapter_and_of_its_base(adapter, checkpoint):
    def key(*overrides):
        return package_key(read_settings([f"model.source={adapter}", *overrides]))

    given = f"model.base={checkpoint}"
    found = [key()]
    assert key(given) == found[0]
    for path in (checkpoint / "000.safetensors", adapter / WEIGHTS):
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        found.append(key(given))
    edit(adapter / "adapter_config.json", lora_alpha=7)
    assert len({*found, key(given)}) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "is IA3, and only PEFT's LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"layer_replication": [[0, 2]]}, "layer_replication="),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens="),
        ({"use_next_years_variant": True}, "use_next_years_variant="),
        ({"r": "four"}, r"wrong value.*\$\.r"),
        ({"rank_pattern": {"(": 2}}, "wrong value"),
        ({"r": 5}, r"is \[4, 96\], where its config .* call for \[5, 96\]"),
        ({"use_dora": True}, "do not match adapter_config.json"),
        ({"target_modules": ["qkv"]}, "differs from PEFT's"),
        ({"target_modules": ["qkv", "patch_embed.proj"]}, "targets model.visual.patch_embed.proj, and"),
        ({"target_modules": ["nothing"]}, "PEFT cannot load the adapter"),
    ],
)
def test_any_other_config_is_refused_by_name(adapter, qwen_checkpoint, fields, message):
    edit(adapter / "adapter_config.json", **fields)
    with pytest.raises(StillframeError, match=message):
        check_adapter(planned(adapter, qwen_checkpoint))


UP = "base_model.model.model.visual.blocks.0.attn.qkv.lora_B.weight"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"base_model.model.score.weight": torch.ones(2, 64)}, "has base_model.model.score.weight, which is not"),
        ({"v_head.summary.weight": torch.ones(1, 64)}, "has v_head.summary.weight, which is not"),
        ({UP.replace("lora_B", "lora_E"): torch.ones(4, 1)}, "lora_E.weight, which is not"),
        ({UP: None}, "do not match adapter_config.json"),
        ({UP: torch.full((96, 4), torch.nan)}, "not finite"),
    ],
)
def test_so_is_any_other_tensor(adapter, qwen_checkpoint, changed, message):
    stored = {name: x.clone() for name, x in (load_file(adapter / WEIGHTS) | changed).items() if x is not None}
    save_file(stored, adapter / WEIGHTS)
    with pytest.raises(StillframeError, match=message):
        check_adapter(planned(adapter, qwen_checkpoint))


def test_pickled_weights_are_never_loaded(adapter, plan):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(StillframeError, match="save the adapter as safetensors"):
        plan(adapter)


def test_added_tokens_whose_rows_were_not_saved_are_refused(qwen_checkpoint, adapter, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(qwen_checkpoint / "tokenizer.json"))
    tokenizer.add_tokens([f"<{n}>" for n in range(100)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    with pytest.raises(StillframeError, match=r"has <99> as token \d+, and its embedding has 2048 rows"):
        planned(adapter, qwen_checkpoint)
    train(qwen_checkpoint, folder := tmp_path / "other/adapter", 2100, False, modules_to_save=["embed_tokens"])
    with pytest.raises(StillframeError, match=r"rows that were added to lm_head\.weight"):
        check_adapter(planned(folder, qwen_checkpoint))
