"""Whole builds, against transformers on the dequantized copy that the test wrote."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from compile.bench.__main__ import main as bench
from compile.bench.flops import count_weights, weight_shapes
from compile.config import hardware
from compile.config.buckets import generation_buckets
from compile.models.families import build_model
from compile.verify.reference import _TEXT
from compile.weights.formats import gptq as reader
from runtime import Engine
from runtime.errors import PackageError, StillframeError
from runtime.package.folder import Package
from tests.support import tiny
from tests.support.quantized import FP8, GPTQ, MIXED, fp8, gptq, mixed, read_weights, write_copy, write_quantized
from tests.support.reference import TextTransformers, Transformers, frame, reply_error, reply_ids, user
from tests.support.stepping import Stepper

SMALL = ("shapes.images=[256x256]",)
CHAT = ("workload=chat", "shapes.context=320", "shapes.batch=1", *SMALL)
QUESTION = user("Is the door open, or is it shut?")


def assert_generates_alike(built, reference, messages):
    # Left alone, a random model soon repeats one token.
    reply = Stepper(built.folder).reply(messages, 16, repetition_penalty=2.0)
    ids, rows = reference.generate(messages, 16, repetition_penalty=2.0)
    assert reply_ids(reply) == ids and reply_error(reply, rows) < 1e-4


def test_gptq_of_every_kind_at_once_generates_as_dequantized(original, tmp_path):
    source, dequantized = write_quantized(
        original, tmp_path, MIXED, mixed, head=lambda weight: mixed("lm_head", weight)
    )
    built = tiny.build_inline(source, tmp_path / "package", *CHAT)
    assert (built.manifest.quantized, built.manifest.activations) == (("GPTQ Int4", "GPTQ Int8"), "")
    assert_generates_alike(built, TextTransformers(dequantized), QUESTION)


def test_short_steps_get_blocks_of_their_own_on_a_gpu(original, plan, monkeypatch):
    def as_on_a_gpu(*arguments):
        return dataclasses.replace(generation_buckets(*arguments), some_rows=32, prefill_bounds=[32])

    def sizes(block):
        return [program.size for program in programs if any(call.kernel == block for call in program.calls)]

    monkeypatch.setattr("compile.planner.generation_buckets", as_on_a_gpu)
    programs = plan(original, "shapes.batch=40").programs
    assert (sizes("text_prefill_up_to_32"), sizes("text_decode_some"), sizes("text_decode_many")) == (
        [16, 32],
        [32],
        [40],
    )


def test_chats_language_stage_may_take_any_backend_and_throughputs_may_not(original, plan):
    assert plan(original).stages["language"].any_backend
    assert not plan(original, "workload=throughput", "shapes.cache_tokens=4096").stages["language"].any_backend


def test_fp8_declared_in_the_text_config_generates_about_a_picture_as_dequantized(vision_original, tmp_path):
    source, dequantized = write_quantized(
        vision_original, tmp_path, None, lambda _, weight: fp8(weight, torch.bfloat16)
    )
    text = json.loads((source / "config.json").read_text())["text_config"] | {"quantization_config": FP8}
    built = tiny.build_inline(write_copy(source, tmp_path / "nested", text_config=text), tmp_path / "package", *CHAT)
    assert built.manifest.quantized == ("FP8",)
    assert_generates_alike(built, Transformers(dequantized), user(frame(256, 256), "What is here?"))


@pytest.fixture(scope="module")
def folders(vision_original, tmp_path_factory):
    """A score package and its dequantized copy."""
    folder = tmp_path_factory.mktemp("score")
    source, dequantized = write_quantized(vision_original, folder, MIXED, mixed)
    return tiny.build_inline(source, folder / "package", *SMALL, "shapes.text_tokens=64").folder, dequantized


class TestAScorePackage:
    def test_scores_as_dequantized(self, folders):
        with Engine.load(folders[0]) as engine:
            assert Transformers(folders[1]).distance(engine, user(frame(256, 256), "Is it dark?")) < 1e-4

    def test_has_the_plain_models_arithmetic(self, folders, vision_original, plan):
        planned = plan(vision_original, "workload=score")
        plain = build_model(planned.config, planned.processor_config, "float32").named_parameters()
        found = weight_shapes(Package.open(folders[0]))
        assert {name: shape for name, shape in found.items() if not name.endswith(("scales", "order"))} == {
            name: parameter.shape for name, parameter in plain
        }

    def test_is_not_compared_with_transformers(self, folders, capsys):
        with tiny.inline_children(), pytest.raises(SystemExit, match="Nothing could be measured"):
            bench([str(folders[0]), "--engines", "transformers"])
        assert "was skipped. transformers needs other libraries to run GPTQ Int4 and" in capsys.readouterr().out


@pytest.fixture(scope="module")
def built(original, tmp_path_factory):
    return tiny.build_inline(original, tmp_path_factory.mktemp("rounded") / "package", *CHAT, "quantize=int4")


class TestQuantize:
    @pytest.fixture
    def dequantized(self, original, packaged, tmp_path):
        rounded = {name: x.contiguous() for name, x in packaged(original, "quantize=int4").matrices().items()}
        return TextTransformers(write_copy(original, tmp_path / "dequantized", read_weights(original) | rounded))

    def test_generates_as_dequantized(self, built, dequantized):
        assert built.manifest.quantized == ("Int4",)
        assert_generates_alike(built, dequantized, QUESTION)

    @torch.no_grad()
    def test_reports_its_cost(self, built, original, dequantized):
        ids = torch.tensor([dequantized.tokenizer.encode(_TEXT)[:512]])
        p, q = (each.model(ids).logits[0].log_softmax(-1) for each in (TextTransformers(original), dequantized))
        cost = json.loads((built.folder / "verification.json").read_text())["verdict"]["cost"]
        agreement = np.mean((p.argmax(1) == q.argmax(1)).numpy())
        assert cost["tokens"] == 512 and 0 < agreement < 1
        assert cost["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)
        assert cost["top1_agreement"] == pytest.approx(agreement)

    def test_is_compared_with_the_original_under_a_note(self, built, original, capsys):
        with tiny.inline_children():
            bench([str(built.folder), "--engines", "transformers", "--duration", "0.01", "--new-tokens", "2"])
        assert "Note: transformers ran the original weights in float32, not Int4 ones." in capsys.readouterr().out
        weights = sum(x.numel() for x in read_weights(original).values())
        assert count_weights(Package.open(built.folder)) == pytest.approx(weights, rel=0.03)


def test_the_cpus_int4_kernel_verifies_is_named_and_is_bound_to_its_instructions(int4, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_cpuinfo", str)
    built = tiny.build_inline(int4[0], tmp_path / "package", *CHAT, "dtype=auto", "quantize=int4")
    manifest = built.manifest
    assert (manifest.quantized, manifest.dtype, manifest.activations) == (("GPTQ Int4", "Int4"), "float32", "bfloat16")
    assert any(
        b"_weight_int4pack_mm_for_cpu" in (built.folder / k.file).read_bytes() for k in manifest.kernels.values()
    )
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "VSX")
    with pytest.raises(PackageError, match=r"vector instructions .*Rebuild it on this machine: python -m compile"):
        Engine.load(built.folder)


def test_zero_points_off_by_one_fail_verification_even_at_eight_bits_in_bf16(original, tmp_path, monkeypatch):
    source, _ = write_quantized(original, tmp_path, GPTQ | {"bits": 8}, lambda _, weight: gptq(weight, 8))
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda *given: (codes := read(*given))._replace(zeros=codes.zeros - 1))
    with pytest.raises(StillframeError, match="verification failed"):
        tiny.build_inline(source, tmp_path / "package", *CHAT, "dtype=bfloat16")
    assert not (tmp_path / "package").exists()
