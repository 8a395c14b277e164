import pytest

from runtime.errors import StillframeError
from tests.support.quantized import AUTO_ROUND, AWQ, auto_round, awq, gptq, read_weights, write_copy, write_quantized

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def checkpoints(original, tmp_path_factory):
    """One layer is left out, and one has a single group."""

    def write(stem, weight):
        return None if "1.self_attn.o" in stem else awq(weight, 0 if "down" in stem else 64)

    return write_quantized(original, tmp_path_factory.mktemp("awq"), AWQ | {"version": "GEMM"}, write)


def test_the_package_holds_the_checkpoints_own_codes(checkpoints, packaged):
    found = packaged(checkpoints[0])
    found.assert_holds(checkpoints[1], 13)
    assert {scheme.title for scheme in found.plan.schemes} == {"AWQ Int4"}


@pytest.mark.parametrize(("part", "change"), [("qweight", lambda x: x.T), ("scales", lambda x: x[:1])])
def test_tensors_of_another_layout_are_named(checkpoints, packaged, tmp_path, part, change):
    tensors = read_weights(checkpoints[0])
    tensors[f"{UP}.{part}"] = change(tensors[f"{UP}.{part}"]).contiguous()
    with pytest.raises(StillframeError, match=f"AWQ tensors of {UP} do not match"):
        packaged(write_copy(checkpoints[0], tmp_path / "damaged", tensors))


@pytest.mark.parametrize(
    ("packing", "write"),
    [
        ("auto_round:auto_gptq", lambda stem, weight: auto_round(weight, 8 if "v_proj" in stem else 4)),
        ("auto_round:auto_awq", lambda _, weight: awq(weight)),
        ("auto_round", lambda _, weight: gptq(weight, sym=False, layout="gptq_v2", g_idx=False)),
    ],
)
def test_auto_round_is_read_as_the_layout_that_it_packs(original, packaged, tmp_path, packing, write):
    declared = AUTO_ROUND | {"packing_format": packing, "extra_config": {"lm_head": {"bits": 16, "data_type": "fp"}}}
    source, dequantized = write_quantized(original, tmp_path, declared, write)
    packaged(source).assert_holds(dequantized)


def test_formats_with_the_same_bits_and_groups_share_cached_kernels(original, int4, packaged, tmp_path):
    source, _ = write_quantized(original, tmp_path, AWQ, lambda _, weight: awq(weight))
    assert packaged(source).plan.stages == packaged(int4[0]).plan.stages
