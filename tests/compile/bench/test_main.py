import shutil
import subprocess
import sys

import pytest

from compile.bench import baseline, engines
from compile.bench.summary import FIGURES
from tests.support import tiny


def test_one_run_gives_every_figure(bench, capsys):
    report = bench("--engines", "transformers,floor,stillframe", "--soak", "10")
    own, http, eager = (report["engines"][name] for name in ("stillframe", "http", "transformers"))
    assert not (report["notes"] or own["notes"] or http["notes"])
    assert (report["image"], report["image_tokens"], report["text_tokens"]) == ([512, 320], 160, 160)
    assert report["floor"]["ms"] == pytest.approx(1e3 * report["floor"]["tflop"])
    assert own["alone"]["stages_ms"].keys() == {"decode", "prepare", "device", "device.vision", "device.causal"}
    assert "device.prefix" not in own["reuse"]["fixed_instruction"]["stages_ms"]
    assert len(http["soak"]["host_mib"]) == 5 and http["memory"]["torch_imported"]

    summary, device = report["summary"], own["alone"]["stages_ms"]["device"]
    assert summary.keys() == {name for name in FIGURES if not any(x in name for x in ("gpu", "board", "compiled"))}
    assert summary["device_over_floor"] == pytest.approx(device / report["floor"]["ms"])
    assert summary["http_share_of_device"] == pytest.approx(http["sustained"]["qps"] / (1e3 / device))
    assert summary["http_over_transformers"] == pytest.approx(http["sustained"]["qps"] / eager["sustained"]["qps"])
    shown = capsys.readouterr().out
    assert report["hardware"] in shown and report["model"] in shown
    assert all(FIGURES[name][0] in shown for name in summary)


def test_an_engine_that_cannot_fit_is_skipped_with_a_note(bench, monkeypatch, capsys):
    monkeypatch.setattr(engines, "available_bytes", lambda: 10**9)
    report = bench("--engines", "compiled,floor")
    assert report["floor"] and not report["engines"]
    assert "Note: compiled was skipped. It needs about 2.50 GB of memory" in capsys.readouterr().out


def test_a_checkpoint_that_is_gone_costs_only_its_rows(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(baseline, "read_built_settings", lambda _: {"model": {"source": str(tmp_path / "gone")}})
    report = bench("--engines", "transformers,floor")
    assert report["floor"] and "There is no folder" in report["notes"][0]


def test_a_short_request_loses_only_the_instructions_rows(bench):
    own = bench("--engines", "stillframe", "--text-tokens", "64")["engines"]["stillframe"]
    assert own["reuse"].keys() == {"one_question", "four_questions"}
    assert "Use --text-tokens" in own["notes"][0]


def test_a_server_that_cannot_start_says_why(bench, qwen_package, tmp_path, capsys):
    damaged = shutil.copytree(qwen_package, tmp_path / "damaged")
    weights = next((damaged / "weights").iterdir())
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(SystemExit, match="Nothing could be measured"):
        bench("--engines", "http", package=damaged)
    assert "The server did not start: The package" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ("--engines", "vllm"),
        ("--duration", "0"),
        ("--duration", "nan"),
        ("--soak", "-1"),
        ("--clients", "0"),
        ("--new-tokens", "1"),
    ],
)
def test_a_wrong_flag_is_refused(bench, arguments):
    with pytest.raises(SystemExit) as refusal:
        bench(*arguments)
    assert refusal.value.code == 2


def test_a_score_package_refuses_a_length_of_reply(bench):
    with pytest.raises(SystemExit, match="Leave --new-tokens out"):
        bench("--new-tokens", "8")


def test_a_score_package_of_a_text_model_is_refused(bench, text_checkpoint, tmp_path):
    with pytest.raises(SystemExit, match=r"reads text alone.*workload=chat"):
        bench(package=tiny.build_inline(text_checkpoint, tmp_path / "package").folder)


def test_the_parent_and_stillframes_own_engine_import_no_torch():
    imports = "import sys, compile.bench.__main__, compile.bench.in_process, compile.bench.generation.in_process"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert not {{'torch', 'transformers'}} & {{*sys.modules}}"], check=True
    )
