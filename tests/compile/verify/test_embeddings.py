"""Builds of `workload=embed`, and what their verification notices."""

import pytest
import torch

from compile.inspect import Inspection
from runtime import Engine, StillframeError
from tests.support import embedding, faults, tiny
from tests.support.embedding import FRAME, OTHER, SMALL, TEXTS


@pytest.mark.parametrize("block", [pytest.param("text_pool.", marks=pytest.mark.slow), "text_layer-2"])
def test_the_build_notices_a_wrong_kernel(text_embed, tmp_path, monkeypatch, block):
    """One that is a little off, and a tree's layer that lets an input see its neighbours."""

    def wrong(run, inputs):
        if block == "text_pool.":
            return [run(inputs)[0] * 1.01]
        return run([*inputs[:3], torch.full_like(inputs[3], len(inputs[3])), *inputs[4:]])

    faults.plant(monkeypatch, block, wrong)
    with pytest.raises(StillframeError, match=f"(?s)embeddings at .* first block to diverge is {block.rstrip('.')}"):
        tiny.build_inline(text_embed.checkpoint, tmp_path / "package", *embedding.SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "least"), [("backend=inductor", 0.99999), ("dtype=bfloat16", 0.995), ("quantize=int8", 0.995)]
)
def test_other_builds_verify_and_agree(vision_embed, tmp_path, keys, least):
    result = tiny.build_inline(vision_embed.checkpoint, tmp_path / "package", *embedding.SHAPES, keys)
    inputs = [FRAME, SMALL, OTHER, *TEXTS]
    with Engine.load(result.folder) as engine:
        assert (engine.embed(inputs) * vision_embed.engine.embed(inputs)).sum(1).min() > least
    assert "quantize" not in keys or least < result.verdict.cost.cosine < 1


@pytest.mark.slow
def test_a_package_has_no_head_and_can_be_inspected(text_embed):
    seen = Inspection(text_embed.package)
    assert {row["kernel"].partition("-")[0] for row in seen.kernels()} == {"text_embed", "text_layer", "text_pool"}
    assert all(row["ms"] > 0 and row["error"] < 1e-5 for row in seen.profile())
