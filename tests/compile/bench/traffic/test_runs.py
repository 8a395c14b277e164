"""The whole load mode, against the real server."""

import contextlib
import json
import time

import httpx
import pytest

from compile.bench.__main__ import main
from compile.bench.traffic import runs
from compile.bench.traffic.bodies import make_bodies
from compile.bench.traffic.client import send
from compile.bench.traffic.figures import find_fault
from compile.bench.traffic.trial import plan_offers
from runtime.package.folder import Package
from runtime.responder import Responder
from tests.support.serving import serving


def test_one_server_takes_every_rate_and_its_end_loses_no_figures(chat_package, tmp_path, capsys, monkeypatch):
    file, launch, saved = tmp_path / "report.json", runs._Driver._launch, []

    def launch_or_kill(driver, offer, *rest):
        saved.append(len(json.loads(file.read_text())["runs"]))
        if offer.rate == 5:
            driver._meter._process.kill()
        return launch(driver, offer, *rest)

    monkeypatch.setattr(runs._Driver, "_launch", launch_or_kill)
    monkeypatch.setenv("STILLFRAME_API_KEY", "for-the-owners-own-server")
    rates = ["--rates", "4,320x256@12:0.25,320x256@5,320x256@4", "--image", "256x256", "--duration", "0.5"]
    tokens = ["--text-tokens", "47", "--new-tokens", "3"]
    main([str(chat_package), *rates, *tokens, "--clients", "2", "--max-wait", "600", "--json", str(file)])
    report, shown = json.loads(file.read_text()), capsys.readouterr().out
    counts = [[run[key] for key in ("image", "offered", "accepted", "refused", "failed")] for run in report["runs"]]
    assert counts == [[[256, 256], 2, 2, 0, 0], [[320, 256], 3, 3, 0, 0], [[320, 256], 3, 0, 0, 3]]
    assert saved == [0, 0, 1, 1, 2]  # Each size has a warm-up.
    first = report["runs"][0]
    assert first["image_tokens"] == 64 and len(first["memory"]) == 3
    assert 0 < first["first_token"]["median"] <= first["whole_reply"]["median"]
    inside = first["inside"]
    assert None not in [
        inside[key] for key in ("peak_queue", "peak_queue_mib", "peak_batch", "peak_cache", "preemptions")
    ]
    assert inside["stages"].keys() >= {"prepare", "queue", "device", "engine", "http"}
    assert "Note: The server stopped" in shown and "3 failed. The connection failed" in shown


@pytest.mark.parametrize(("name", "tokens"), [("qwen_package", 1), ("text_package", 3)])
def test_score_and_text_packages_answer_the_same_requests(name, tokens, request):
    folder = request.getfixturevalue(name)
    (offer,) = plan_offers(Package.open(folder), [((256, 256), 1, 3)], 47, tokens)
    with contextlib.closing(Responder(folder)) as responder, serving(responder) as url:
        address, now = (httpx.URL(url).host, httpx.URL(url).port), time.monotonic()
        sent = send(address, make_bodies(offer.prompts, tokens), [(n, now) for n in range(3)], now + 600)
    assert [(e.status, find_fault(e, offer, tokens)) for e in sent.exchanges] == [(200, None)] * 3


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--rates fast", "Write one as 30"),
        ("--rates 720p@30", "Write one as 1280x720"),
        ("--rates 1 --image 60000x60000", "Write one as 1280x720"),
        ("--rates 64x64@1 --image 64x64", "Leave --image out"),
        ("--rates 1 --soak 5", "Leave out --engines and --soak"),
        ("--rates 1 --max-wait 0", "above 0"),
        ("--image 64x64", "Give --rates too"),
        ("--rates 5:", "Write one as 30"),
        ("--rates 5:0", "Change --rates or --duration"),
        ("--rates 0", "Change --rates or --duration"),
        ("--rates 99999999", "Change --rates or --duration"),
        ("--rates 64x64@1", "reads text alone"),
        ("--rates 1 --new-tokens 5000", "Lower --new-tokens"),
    ],
)
def test_a_wrong_flag_is_refused_before_a_server_starts(text_package, arguments, remedy, capsys):
    with pytest.raises(SystemExit) as refusal:
        main([str(text_package), *arguments.split()])
    shown = capsys.readouterr()
    assert remedy in f"{refusal.value} {shown.err}" and not shown.out
