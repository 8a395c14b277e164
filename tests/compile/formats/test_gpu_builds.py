"""Packed weights through Inductor on a GPU: a step of one row, of a few, and of more than the fused kernel takes."""

import pytest

from compile.backends import find
from runtime import Engine
from tests.support import tiny
from tests.support.quantized import FP8, MIXED, fp8, mixed, write_quantized
from tests.support.reference import TextTransformers, user

pytestmark = pytest.mark.gpu

KEYS = ("device=cuda", "backend=inductor", "dtype=float16", "workload=chat", "shapes.context=1024", "shapes.batch=20")


@pytest.fixture(autouse=True)
def _heads_in_slices(monkeypatch):
    if obstacle := find("inductor").obstacle("cuda"):
        pytest.skip(obstacle)
    monkeypatch.setattr("compile.backends.gpu_linears._MOST_EXPANDED", 2**17)
    monkeypatch.setattr("compile.formats.packed.SLICE", 2**16)


# FP8's prefill rounds activations too.
@pytest.mark.parametrize(
    ("declared", "write", "bound"), [(MIXED, mixed, 0.06), (FP8, lambda _, w: fp8(w), 0.6)], ids=["gptq", "fp8"]
)
def test_a_published_format_generates_as_its_twin_does(original, tmp_path, declared, write, bound):
    source, twin = write_quantized(original, tmp_path, declared, write, head=lambda weight: write("lm_head", weight))
    reference = TextTransformers(twin)
    with Engine.load(tiny.build_inline(source, tmp_path / "package", *KEYS).folder) as engine:
        for count in (1, 3, 20):
            conversations = [user(f"{n} of {count}?") for n in range(count)]
            replies = engine.chat_many(conversations, max_tokens=8, ignore_eos=True, top_logprobs=3)
            assert max(map(reference.error, conversations, replies)) < bound


@pytest.mark.parametrize(("bits", "most"), [("int8", 0.002), ("int4", 0.2)])
def test_quantize_verifies_with_a_packed_head_as_the_embedding(original, tmp_path, bits, most):
    verdict = tiny.build_inline(original, tmp_path / "package", *KEYS, f"quantize={bits}").verdict
    assert verdict.passed and 0 < verdict.cost.kl_divergence < most
