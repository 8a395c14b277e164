"""What each rank's files hold, against the checkpoint cut by hand, and the splits that are refused."""

import pytest
import torch

from compile.config import hardware
from compile.config.overrides import read_settings
from compile.fit.options import read_options
from compile.graph.operators import Operators
from compile.models.families import build_model
from compile.planner import revise_plan
from compile.verify.reference import DequantizedWeights
from compile.weights.convert import convert_weights
from compile.weights.description import empty_model
from compile.weights.quantization import quantized_model
from compile.weights.tensor_parallel import check_split
from compile.weights.tensors import Tensors
from runtime.errors import StillframeError
from tests.support import tiny
from tests.support.quantized import (
    FP8,
    FP8_CHANNELS,
    GPTQ,
    WIDTHS,
    compressed_config,
    fp8,
    fp8_by_row,
    gptq,
    read_weights,
    write_copy,
    write_quantized,
)

# A head is a whole block of FP8. Four ranks' shares of the vocabulary are 384 rows, so the last holds padding alone.
GEOMETRY = tiny.TEXT | WIDTHS | {"head_dim": 128, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 1100}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_checkpoint(GEOMETRY, tmp_path_factory.mktemp("wide") / "text")


def held_by(plan, rank):
    """What each of a rank's matrices multiplies by, under the checkpoint's names."""
    model, stored, found = quantized_model(plan.blueprint), Tensors(plan.package, plan.weight_files(rank)), {}
    model.load_state_dict({name: stored.raw(name) for name in stored}, assign=True)
    for path in ("embedding", *(f"layer.0.{name}" for name in ("qkv", "proj", "gate_up", "down"))):
        matrix = model.text.get_submodule(path)
        parts = matrix.multiply(torch.eye(matrix.inputs), Operators()).T.split(matrix.parts)
        found |= dict(zip(model.text.sources(path, model.TEXT_ROOT), parts, strict=True))
    return found


def cut_in_four(stem, weight, rank):
    if "embed_tokens" in stem:
        return torch.nn.functional.pad(weight, (0, 0, 0, 4 * 384 - len(weight))).chunk(4)[rank]
    if stem.endswith(("k_proj", "v_proj")):
        return weight.chunk(2)[rank // 2]
    return weight.chunk(4, int(stem.endswith(("o_proj", "down_proj"))))[rank]


FORMATS = {
    "plain": (None, lambda *_: None),
    "gptq": (GPTQ | {"sym": False}, lambda stem, weight: None if "k_proj" in stem else gptq(weight, sym=False)),
    "fp8": (FP8, lambda _, weight: fp8(weight)),
    "fp8 by row": (compressed_config(FP8_CHANNELS, format="float-quantized"), lambda _, weight: fp8_by_row(weight)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_of_four_ranks_holds_its_own_share_of_every_matrix(wide, tmp_path, plan, name):
    source, dequantized = write_quantized(wide, tmp_path, *FORMATS[name])
    built, plain = convert_weights(revise_plan(plan(source, "tensor_parallel=4"))), read_weights(dequantized)
    for rank in range(4):
        found = held_by(built, rank)
        assert len(found) == 8
        for stem, weight in found.items():
            expected = cut_in_four(stem, plain[f"{stem}.weight"].float(), rank)
            torch.testing.assert_close(weight, expected, rtol=1e-6, atol=0)


def test_quantize_rounds_a_split_model_as_it_does_a_whole_one_and_the_reference_joins_the_shares(wide, plan):
    whole, split = (convert_weights(plan(wide, "quantize=int4", f"tensor_parallel={n}")) for n in (1, 4))
    expected, reference = held_by(whole, 0), DequantizedWeights(split)
    for stem, weight in held_by(split, 2).items():
        assert torch.equal(weight, cut_in_four(stem, expected[stem], 2))
        assert torch.equal(reference.read(f"{stem}.weight"), expected[stem])


def test_a_checkpoint_that_is_larger_than_its_config_is_not_cut_to_fit(wide, tmp_path, plan):
    source = write_copy(wide, tmp_path / "narrower", intermediate_size=256)
    with pytest.raises(StillframeError, match=r"gate_proj.weight do not match its config.json: it is \[512, 128\]"):
        convert_weights(plan(source, "tensor_parallel=2"))


@pytest.mark.parametrize(
    ("config", "keys", "cause", "working"),
    [
        ({}, ["tensor_parallel=3"], "4 attention heads do not divide by 3", "1, 2, 4"),
        ({"num_attention_heads": 6}, ["tensor_parallel=3"], "2 KV heads can be neither", "1, 2"),
        ({"intermediate_size": 510}, ["tensor_parallel=4"], "width of 510", "1, 2"),
        ({"intermediate_size": 256, "quantization_config": GPTQ}, ["tensor_parallel=4"], "64 inputs of .*down", "1, 2"),
        ({"intermediate_size": 256, "quantization_config": FP8}, ["tensor_parallel=4"], "64 outputs of .*gate", "1, 2"),
        ({"intermediate_size": 128}, ["tensor_parallel=4", "quantize=int4"], "in groups of 64", "1, 2"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, ["tensor_parallel=2"], "desc_act", "1"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_from_the_config_with_the_values_that_work(
    wide, tmp_path, plan, config, keys, cause, working
):
    with pytest.raises(
        StillframeError, match=f"{keys[0]} cannot split .*{cause}.* The values that work are: {working}\\.$"
    ):
        plan(write_copy(wide, tmp_path / "changed", {}, **config), *keys)


@pytest.mark.slow
def test_an_order_that_only_the_weights_show_is_refused_once_they_are_read(wide, tmp_path, plan):
    source, _ = write_quantized(wide, tmp_path, GPTQ, lambda stem, w: gptq(w, order=1) if "down" in stem else None)
    with pytest.raises(StillframeError, match="desc_act"):
        revise_plan(plan(source, "tensor_parallel=2"))


def test_the_32b_splits_over_up_to_as_many_gpus_as_there_are():
    config = empty_model(read_settings(["model=qwen3-vl-32b"]).model.geometry).config.to_dict()
    model = build_model(config, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 1}, "float16")
    check_split(model, {}, 8, gpus=8)
    with pytest.raises(StillframeError, match=r"each rank needs a GPU, .* there are 6\. .* are: 1, 2, 4\.$"):
        check_split(model, {}, 8, gpus=6)


@pytest.mark.slow
def test_ranks_on_a_cpu_must_all_fit_its_memory(wide, plan, monkeypatch):
    monkeypatch.setattr(hardware, "available_bytes", lambda: 2 * hardware.SERVING_BYTES)
    plan(wide, "tensor_parallel=2")
    with pytest.raises(StillframeError, match=r"This build needs 3\.6\d GB of memory"):
        plan(wide, "tensor_parallel=4")


def test_the_key_takes_a_count_names_the_output_and_is_refused_by_fit(tmp_path):
    assert read_settings(["tensor_parallel=2"]).output == "artifacts/qwen3-vl-2b-tp2"
    with pytest.raises(StillframeError, match="tensor_parallel has a wrong value"):
        read_settings(["tensor_parallel=0"])
    with pytest.raises(StillframeError, match="Leave tensor_parallel out"):
        read_options(["qps=2", "tensor_parallel=2"], tmp_path)
