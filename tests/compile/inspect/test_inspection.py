import json
import shutil
import sys

import msgspec
import pytest
from msgspec.structs import replace
from PIL import Image

from compile.inspect import Inspection
from compile.inspect.__main__ import main
from compile.inspect.inspection import Table
from runtime.package.folder import read_manifest, write_manifest
from runtime.package.manifest import Manifest
from tests.support import faults, tiny

VISION, TEXT = tiny.QWEN["vision_config"], tiny.QWEN["text_config"]


def by_name(table):
    return {next(iter(row.values())): row for row in table}


def test_a_programs_calls_and_buffers_follow_from_the_architecture(chat_package):
    seen = Inspection(chat_package)
    block, width, mlp = (
        by_name(seen.calls("vision"))["vision_block_at_160"],
        VISION["hidden_size"],
        VISION["intermediate_size"],
    )
    assert block["calls"] == VISION["depth"]
    assert block["weight_bytes"] == 4 * VISION["depth"] * (4 * width**2 + 2 * width * mlp + 9 * width + mlp)
    cache = by_name(seen.buffers("decode", 2))["cache.N"]
    assert (cache["count"], cache["shape"]) == (TEXT["num_hidden_layers"], "float32[1024, 2, 2, 32]")
    assert by_name(seen.programs())["decode"]["sizes"] == "1 2 4"


def test_a_profile_counts_a_blocks_arithmetic_and_shows_the_one_that_is_off(qwen_package, monkeypatch):
    faults.plant(monkeypatch, "vision_block", lambda run, inputs: [x * 1.01 for x in run(inputs)])
    profile = by_name(Inspection(qwen_package).profile())
    block, patches, width = profile.pop("vision_block_at_160"), 640, VISION["hidden_size"]
    products = patches * (4 * width**2 + 2 * width * VISION["intermediate_size"]) + 2 * patches**2 * width
    assert block["gflop"] == pytest.approx(2 * products * VISION["depth"] / 1e9)
    assert block["error"] == pytest.approx(0.01, rel=0.01) and all(row["error"] < 1e-5 for row in profile.values())


def test_the_command_prints_and_draws_a_profile_that_includes_decoding(text_package, tmp_path, capsys):
    main([str(text_package), "--profile", "--json"])
    assert by_name(json.loads(capsys.readouterr().out)["profile"])["text_decode_one"]["calls"] >= 3
    main([str(text_package), "--program", "prefill:16", "--plot", str(tmp_path / "graph.png")])
    assert "cache.N" in capsys.readouterr().out and len(Image.open(tmp_path / "graph.png").getcolors(2**24)) > 2


@pytest.mark.parametrize(
    ("flag", "remedy"),
    [("--program=vision", "Use prefill, decode"), ("--program=decode:3", "Use 1, 2, 4"), ("--kernel=a", "text_sample")],
)
def test_a_wrong_name_gets_the_right_ones(text_package, flag, remedy):
    with pytest.raises(SystemExit, match=remedy):
        main([str(text_package), flag])


def test_kernels_are_profiled_under_the_names_that_release_0_1_0_gave_them_on_a_gpu(text_package, tmp_path):
    folder = shutil.copytree(text_package, tmp_path / "package")
    text = msgspec.json.encode(read_manifest(folder)).decode()
    for now, then in {"text_prefill": "text_short_prefill", "text_head_few": "text_head_many"}.items():
        text = text.replace(f'"{now}"', f'"{then}"')
    write_manifest(folder, msgspec.json.decode(text, type=Manifest))
    profile = by_name(Inspection(folder).profile())
    assert profile["text_short_prefill"]["error"] < 1e-5 and profile["text_head_many"]["error"] < 1e-5


def test_a_package_for_another_machine_is_not_profiled(text_package, tmp_path):
    folder = shutil.copytree(text_package, tmp_path / "package")
    write_manifest(folder, replace(read_manifest(folder), bindings={"eager": {"torch": "1.0"}}))
    with pytest.raises(SystemExit, match="Rebuild it on this machine"):
        main([str(folder), "--profile"])


@pytest.mark.parametrize("flags", [["--profile"], ["--program=decode", "--plot=graph.png"]])
def test_without_the_compiler_a_figure_or_a_profile_names_the_extra(text_package, monkeypatch, flags):
    monkeypatch.setitem(sys.modules, "hydra", None)
    with pytest.raises(SystemExit, match="needs the compiler"):
        main([str(text_package), *flags])


def test_text_in_a_table_stays_text():
    table = Table([{"name": "<b>", "bytes": 1234}])
    assert "<b>" not in table._repr_html_() and str(table) == "name  bytes\n<b>   1,234"
