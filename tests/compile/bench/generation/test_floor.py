import pytest
from transformers import AutoModelForImageTextToText

from compile.bench.generation import floor
from compile.bench.generation.floor import read_rates, weight_bytes_read
from runtime.package.folder import Package
from tests.support import tiny


@pytest.mark.parametrize("geometry", [tiny.QWEN, tiny.SMOLVLM], ids=["tied", "untied"])
def test_a_token_reads_the_text_layers_and_the_head_once(geometry, tmp_path):
    checkpoint = tiny.write_checkpoint(geometry, tmp_path / "checkpoint")
    package = Package.open(tiny.build_inline(checkpoint, tmp_path / "package", *tiny.CHAT).folder)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint)
    read = [*model.get_decoder().layers.parameters(), model.lm_head.weight]
    # A package repeats the norms of queries and keys for each head.
    assert weight_bytes_read(package) == pytest.approx(4 * sum(weight.numel() for weight in read), rel=0.01)


def test_every_method_gives_a_rate(monkeypatch):
    monkeypatch.setattr(floor, "_SECONDS", 0)
    rates = read_rates("cpu", 16 << 20)
    assert len(rates) > 1 and min(rates.values()) > 0
