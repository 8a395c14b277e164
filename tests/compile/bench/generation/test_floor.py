import pytest
from transformers import AutoModelForImageTextToText

from compile.bench.generation import floor
from compile.bench.generation.floor import read_rates, weight_bytes_read
from runtime.package.folder import Package
from tests.support import tiny


def assert_reads_the_text_layers_and_the_head_once(folder, checkpoint):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint)
    text = getattr(model.model, "text_model", None) or model.model.language_model
    read = [*text.layers.parameters(), model.lm_head.weight]
    # A package also has the last norm, and repeats those of queries and keys for each head.
    assert weight_bytes_read(Package.open(folder)) == pytest.approx(4 * sum(w.numel() for w in read), rel=0.01)


def test_a_tied_embedding_is_read_as_the_head(qwen_package, qwen_checkpoint):
    assert_reads_the_text_layers_and_the_head_once(qwen_package, qwen_checkpoint)


def test_an_untied_embedding_is_not_read(tmp_path):
    checkpoint = tiny.write_checkpoint(tiny.SMOLVLM, tmp_path / "checkpoint")
    assert_reads_the_text_layers_and_the_head_once(tiny.build_inline(checkpoint, tmp_path / "out").folder, checkpoint)


def test_every_method_gives_a_rate(monkeypatch):
    monkeypatch.setattr(floor, "_SECONDS", 0)
    rates = read_rates("cpu", 16 << 20)
    assert len(rates) > 1 and min(rates.values()) > 0
