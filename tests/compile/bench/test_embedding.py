"""The benchmark of an `embed` package."""

import pytest

from compile.bench.baseline import Baseline
from compile.bench.embedding import Embedding
from runtime.package.folder import Package
from tests.support.embedding import same, vectors
from tests.support.serving import connected


def test_the_benchmarks_baseline_embeds_what_the_package_does(any_embed):
    plan = Embedding.plan(Package.open(any_embed.package), (512, 320), None, 1, 1)
    baseline = Baseline(plan.package, any_embed.checkpoint, compiled=False)
    with connected(any_embed.frontend) as raw:
        for kind in ("texts", "frames") if plan.prompts.size else ("texts",):
            batch = plan._batch(kind, 0, 3)
            theirs, tokens = baseline.embeddings(batch)
            assert tokens == 3 * (plan.frame_tokens if batch.frames else plan.shared_tokens + 32)
            response = raw.post("/v1/embeddings", content=batch.body().replace(b'"base64"', b'"float"'))
            assert vectors(response) == same(theirs.numpy())


@pytest.mark.parametrize(
    "engines", ["stillframe,floor", pytest.param("stillframe,http,floor,transformers", marks=pytest.mark.slow)]
)
def test_the_benchmark_sets_texts_and_frames_beside_their_floors(vision_embed, engines, bench, capsys):
    report = bench("--engines", engines, package=vision_embed.package)
    layers = vision_embed.reference.model.language_model.layers
    weights = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
    assert report["floor"]["ms"]["texts"] == pytest.approx(1e-9 * (2 * 32 * weights + 2 * 32**2 * 128 * len(layers)))
    assert not report["notes"] and report["engines"].keys() == set(engines.split(",")) - {"floor"}
    for kind, rate in report["engines"]["stillframe"]["rates"].items():
        assert report["summary"][f"{kind}_over_floor"] == pytest.approx(
            1e3 / rate["per_second"] / report["floor"]["ms"][kind]
        )
    assert "Frames a second" in capsys.readouterr().out
