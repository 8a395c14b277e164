"""Quantized weights and adapters on a GPU: steps of one row, a few, some dozens and many."""

import json
import math
import subprocess
import sys

import pytest
import torch

from runtime import Engine
from runtime.frontend.reranking import SYSTEM
from tests.support import quantized, tiny
from tests.support.adapters import train
from tests.support.gpu import require_backends, skip_autotuning
from tests.support.quantized import FP8, MIXED, fp8, fp8_by_row, mixed, write_quantized
from tests.support.reference import TextTransformers, user

FP8_KINDS = [(FP8, lambda _, w: fp8(w)), (FP8 | {"weight_block_size": None}, lambda _, w: fp8_by_row(w))]
pytestmark = pytest.mark.gpu

KEYS = ("device=cuda", "dtype=float16", "workload=chat", "shapes.context=1024", "shapes.batch=20")


@pytest.fixture(params=["inductor", "triton"])
def keys(request):
    require_backends(request.param)
    return (*KEYS, f"backend={request.param}")


@pytest.fixture(autouse=True)
def _heads_in_slices(monkeypatch):
    monkeypatch.setattr("compile.backends.linear_layers._MAX_DEQUANTIZED", 2**16)
    monkeypatch.setattr("compile.weights.matrices.SLICE", 2**16)


@pytest.mark.parametrize(("declared", "write"), [(MIXED, mixed), *FP8_KINDS], ids=["gptq", "fp8", "fp8 by row"])
def test_a_quantized_checkpoint_generates_as_dequantized(original, keys, tmp_path, monkeypatch, declared, write):
    monkeypatch.setattr(
        "compile.weights.quantization._activations", lambda *_: ""
    )  # As on a GPU with no FP8 arithmetic.
    # Timing every tiling for each of these matrices takes minutes, and test_linear.py checks them all.
    skip_autotuning(monkeypatch, 0)
    source, dequantized = write_quantized(
        original, tmp_path, declared, write, head=lambda weight: write("lm_head", weight)
    )
    reference = TextTransformers(dequantized)
    with Engine.load(tiny.build_inline(source, tmp_path / "package", *keys).folder) as engine:
        for count, words in ((1, 0), (3, 0), (20, 0), (1, 200)):
            conversations = [user(f"{n} of {count}?" + " and" * words) for n in range(count)]
            replies = engine.chat_many(conversations, max_tokens=8, ignore_eos=True, top_logprobs=3)
            assert max(map(reference.error, conversations, replies)) < 0.06


@pytest.mark.parametrize(("declared", "write"), FP8_KINDS, ids=["by block", "by row"])
def test_fp8_tensor_cores_round_no_worse_than_a_reference_that_rounds_at_the_same_points(
    original, keys, tmp_path, declared, write
):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no FP8 arithmetic.")
    source, _ = write_quantized(original, tmp_path, declared, write)
    built = tiny.build_inline(source, tmp_path / "package", *keys)
    assert built.manifest.activations == "float8_e4m3fn" and built.verdict.passed


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_quantize_verifies_with_a_quantized_head_as_the_embedding_at_its_cost_on_a_cpu(original, keys, tmp_path, bits):
    verdict = tiny.build_inline(original, tmp_path / "package", *keys, f"quantize={bits}").verdict
    on_cpu = tiny.build_inline(original, tmp_path / "cpu", *keys, f"quantize={bits}", *tiny.DEFAULTS).verdict
    assert verdict.passed and verdict.cost.kl_divergence == pytest.approx(on_cpu.cost.kl_divergence, rel=0.05)


@pytest.fixture
def build_scorer(tmp_path, monkeypatch):
    """Builds a `score` package on `triton`, with cached kernels where there are any, and no tiling timed."""
    require_backends("triton")
    skip_autotuning(monkeypatch, -1)
    keys = ("device=cuda", "dtype=float16", "backend=triton", "shapes.text_tokens=384")
    return lambda source: tiny.build_inline(source, tmp_path / "package", *keys, reuse=True).folder


def reordered(_, weight):
    """Layers that read the same inputs get the same order, as calibration gives them."""
    torch.default_generator.manual_seed(1)
    return quantized.compressed(weight, group=128, sym=False, order=True)


FORMATS = {
    "compressed-tensors": (
        quantized.compressed_config({"symmetric": False, "actorder": "group", "group_size": 128}),
        reordered,
    ),
    # These two share their kernels.
    "awq": (quantized.AWQ, lambda _, weight: quantized.awq(weight)),
    "auto-round": (quantized.AUTO_ROUND, lambda _, weight: quantized.auto_round(weight)),
}


@pytest.mark.parametrize(("declared", "write"), FORMATS.values(), ids=FORMATS)
def test_a_published_format_scores_as_dequantized(original, build_scorer, tmp_path, declared, write):
    source, dequantized = write_quantized(original, tmp_path, declared, write)
    reference = TextTransformers(dequantized)
    with Engine.load(build_scorer(source)) as engine:
        assert max(reference.distance(engine, user("Is it?" + " and" * words)) for words in (0, 60)) < 0.06


RERANK = """
import contextlib, json, sys
from runtime.frontend.frontend import Frontend
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.reranking import rerank

with contextlib.closing(Frontend(sys.argv[1])) as frontend:
    scores, _ = rerank(frontend, ("A cat?",), [(text,) for text in sys.argv[2:]], "Find it", Lifecycle())
print(json.dumps([scores, "torch" in sys.modules]))
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reranker_with_an_adapter_gives_pefts_odds_without_torch(original, build_scorer, tmp_path):
    reference = train(original, tmp_path / "adapter", target_modules=["v_proj", "down_proj"], use_dora=True)
    documents = ["A cat sits.", "A dog", "It rains. " * 5]
    command = [sys.executable, "-c", RERANK, build_scorer(tmp_path / "adapter"), *documents]
    scores, imported_torch = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def log_odds(document):
        pair = user(f"<Instruct>: Find it\n<Query>: A cat?\n<Document>: {document}")
        yes, no = (reference.probability([{"role": "system", "content": SYSTEM}, *pair], w) for w in ("yes", "no"))
        return math.log(yes / no)

    reference.tokenizer.chat_template = "{% set enable_thinking = false %}" + reference.tokenizer.chat_template
    assert [math.log(p / (1 - p)) for p in scores] == pytest.approx([*map(log_odds, documents)], abs=0.06)
    assert not imported_torch
