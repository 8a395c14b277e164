import pytest
import torch

from compile.bench.generation.baseline import Generating
from compile.bench.generation.trial import plan_trial
from runtime.package.folder import Package


def generating(folder, checkpoint, compiled=False, **sampling):
    package = Package.open(folder)
    package.manifest.model.sampling.update(sampling)
    trial = plan_trial(package, (512, 320), 1, None, 8)
    return Generating(trial, checkpoint, compiled), trial.reference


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
    assert len(generate([prompts.new()], 8)[0].times) == 8
    assert used == {f"{name}LogitsWarper" for name in warpers}


def test_the_compiled_baseline_compiles_once_and_reuses_its_cache(chat_package, qwen_checkpoint, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    generate, prompts = generating(chat_package, qwen_checkpoint, compiled=True)
    assert [len(generate([prompts.new()], 8)[0].times) for _ in range(2)] == [8, 8]
    assert len(compiled) == 1
