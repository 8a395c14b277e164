import pytest
import torch

from compile.bench.baseline import Baseline, decode, find_checkpoint
from compile.bench.generation import Generation
from compile.bench.requests import Chat, Frame, draw_jpeg
from compile.weights.random import write_description
from runtime import Engine
from runtime.package.folder import Package
from tests.support import tiny


@pytest.mark.parametrize("geometry", [tiny.QWEN, tiny.SMOLVLM], ids=["qwen", "smolvlm"])
def test_transformers_gets_the_same_random_weights_and_the_same_request(geometry, tmp_path):
    write_description(geometry, tmp_path / "source")
    folder = tiny.build_inline(tmp_path / "source", tmp_path / "package", "model.weights=random").folder
    package = Package.open(folder)
    baseline = Baseline(package, find_checkpoint(package, tmp_path / "again"), compiled=False)
    chat = Chat(Frame(draw_jpeg((800, 600))), "Is it on?")  # Over the pixel budget.
    with Engine.load(folder) as engine:
        reply = engine.chat(chat.messages({"type": "image", "image": chat.frame.jpeg()}))
    assert baseline.next_token(baseline.prepare(chat, decode(chat))) == reply.tokens[0].id
    assert baseline.score(chat).prompt_tokens == reply.usage.prompt_tokens


def test_the_compiled_baseline_compiles_the_blocks_of_both_towers(qwen_package, qwen_checkpoint, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(type(module).__name__))
    Baseline(Package.open(qwen_package), qwen_checkpoint, compiled=True)
    assert sorted(compiled) == ["Qwen3VLTextDecoderLayer"] * 4 + ["Qwen3VLVisionBlock"] * 4


def generating(folder, checkpoint, compiled=False, **sampling):
    package = Package.open(folder)
    package.manifest.model.sampling.update(sampling)
    return Baseline(package, checkpoint, compiled).generate, Generation.plan(package, (512, 320), None, 1, 8).prompts


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({}, set()),
        ({"temperature": 0.7}, {"Temperature"}),
        ({"temperature": 0.6, "top_k": 20.0, "top_p": 0.95}, {"Temperature", "TopK", "TopP"}),
    ],
)
def test_transformers_samples_as_the_package_does(text_package, text_checkpoint, monkeypatch, sampling, warpers):
    used = set()
    monkeypatch.setattr(
        "transformers.LogitsProcessorList.__call__",
        lambda steps, ids, scores: used.update(type(step).__name__ for step in steps) or scores,
    )
    generate, prompts = generating(text_package, text_checkpoint, **sampling)
    assert len(generate([prompts.chat(0)], 8)[0].times) == 8
    assert used == {f"{name}LogitsWarper" for name in warpers}


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_compiled_baseline_compiles_once_and_reuses_its_cache(chat_package, qwen_checkpoint, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    generate, prompts = generating(chat_package, qwen_checkpoint, compiled=True)
    assert [len(generate([prompts.chat(n)], 8)[0].times) for n in range(2)] == [8, 8]
    assert len(compiled) == 1
