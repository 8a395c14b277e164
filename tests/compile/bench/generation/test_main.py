import pytest

from compile.bench.generation import load
from compile.bench.generation.summary import FIGURES


@pytest.fixture(autouse=True)
def _several_rounds(monkeypatch):
    """A tiny model's reply is so short that one pause of the machine keeps a round's replies from overlapping."""
    monkeypatch.setattr(load, "_during", lambda *_: range(3))


def test_one_run_gives_every_figure(bench, chat_package, capsys):
    report = bench("--engines", "stillframe,http,floor,transformers", "--new-tokens", "48", package=chat_package)
    own, http, eager = (report["engines"][name] for name in ("stillframe", "http", "transformers"))
    assert not (report["notes"] or own["notes"] or http["notes"])
    assert (report["image"], report["image_tokens"], report["text_tokens"]) == ([512, 320], 160, 160)
    assert [[pace["batch"] for pace in engine["batches"]] for engine in (own, http, eager)] == [[1, 2, 4], [1, 4], []]
    assert [engine["alone"]["new_tokens"] for engine in (own, http, eager)] == [48, 48, 32]
    assert own["first_token"]["device_ms"].keys() == {"vision", "prefill"}
    assert all(pace["device_ms"].keys() == {"decode"} for pace in (own["alone"], *own["batches"]))
    for engine in (own, http):
        assert (engine["first_token"]["prompt_tokens"], engine["first_token"]["cached_tokens"]) == (320, 0)
        assert engine["follow_up"]["cached_tokens"] == 320
        assert {pace["first_token"]["prompt_tokens"] for pace in engine["batches"]} == {report["batch_text_tokens"]}

    floor, summary = report["floor"], report["summary"]
    # Four layers of keys and values, with two heads of 32 floats, half way through the reply.
    assert floor["cache_bytes"] == (320 + 24) * 4 * 2 * 2 * 32 * 4
    assert floor["ms"] == pytest.approx((floor["weight_bytes"] + floor["cache_bytes"]) / 1e6)
    assert summary.keys() == {name for name in FIGURES if not any(x in name for x in ("gpu", "board", "compiled"))}
    assert summary["ms_above_floor"] == pytest.approx(own["alone"]["ms_per_token"] - floor["ms"])
    one, _, four = (pace["ms_per_token"] for pace in own["batches"])
    assert summary["batch_over_one"] == pytest.approx(4 * one / four)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("greedy", "160 tokens of text alone", *(FIGURES[n][0] for n in summary)))


def test_a_text_model_is_measured_on_text_and_batched_on_the_same(bench, text_package):
    report = bench("--engines", "stillframe,transformers", "--new-tokens", "48", package=text_package)
    own, eager = report["engines"].values()
    assert report["image"] is report["batch_text_tokens"] is None
    assert own["batches"][0] == own["alone"]
    assert own["first_token"]["prompt_tokens"] == eager["first_token"]["prompt_tokens"] == 160


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("--new-tokens", "900"), "Lower --new-tokens"),
        (("--text-tokens", "800"), "to 736 tokens of text"),
        (("--text-tokens", "3"), "Give --text-tokens"),
        (("--soak", "10"), "for a score package"),
        (("--clients", "2"), "for a score package"),
    ],
)
def test_what_the_package_cannot_do_is_refused(bench, chat_package, arguments, remedy):
    with pytest.raises(SystemExit, match=remedy):
        bench(*arguments, package=chat_package)
