import dataclasses

import pytest

from compile.fit import report
from compile.fit.options import read_options
from compile.fit.search import Findings, Rate, Search
from runtime.frontend.results import Answer
from runtime.platform.sensors import Sensors


def answer(yes):
    return Answer("yes" if yes > 0.5 else "no", {"yes": yes, "no": 1 - yes}, 1)


@pytest.fixture
def findings(candidates, frames, tmp_path):
    options = read_options(["qps=2", f"frames={frames}", "prompt.question=Open?", "model.weights=random"], tmp_path)
    cool, hot = Sensors("25W", 20, 55), Sensors("25W", 20, 81)
    short = {candidate: Rate(requests, 10, cool) for candidate, requests in zip(candidates, (15, 24, 32), strict=True)}
    search = Search(short, {candidates[1]: Rate(126, 60, hot), candidates[2]: Rate(180, 60, hot)}, candidates[2])
    shares = [(0.9, 0.6, 0.2), (0.9, 0.7, 0.1), (0.8, 0.3, 0.4)]
    answers = {
        candidate: dict(zip(options.frames, map(answer, row), strict=True))
        for candidate, row in zip(candidates, shares, strict=True)
    }
    return Findings(options, "tiny (random weights)", "float16, tensorrt, on Orin", search, answers)


def test_the_table_gives_each_budgets_rate_heat_and_cost_in_answers(findings):
    lines = [" ".join(line.split()) for line in report.table(findings).splitlines()]
    assert {"needed 2.35 QPS: 2, with 15% headroom for heat", "power 25W"} <= set(lines)
    assert lines[-7:] == [
        "budget tokens QPS over heat same answer probability moved",
        "full 880 1.5 10 s 55 °C 3/3 100% 0.000",
        "1152x648 720 2.1 60 s 81 °C 3/3 100% 0.067 fell from 2.4 QPS in the long run",
        "1024x576 576 3 60 s 81 °C 2/3 67% 0.200 chosen",
        "",
        "Changed at 1024x576:",
        "b.jpg: yes (60%) became no (70%)",
    ]


def test_only_the_chosen_budgets_changed_frames_are_all_listed(findings, candidates, frames):
    answers = {
        candidate: {frames / f"{n}.jpg": answer(candidate is candidates[0]) for n in range(25)}
        for candidate in candidates
    }
    text = report.table(dataclasses.replace(findings, answers=answers))
    assert text.count("became") == 10 + 25 and text.count("and 15 more") == 1


def test_the_plot_shows_the_tables_figures(findings):
    speed, answers = report.plot(findings).axes
    assert list(speed.lines[0].get_ydata()) == [1.5, 2.1, 3]
    assert list(answers.lines[0].get_ydata()) == pytest.approx([1, 1, 2 / 3])
    assert list(answers.lines[1].get_ydata()) == pytest.approx([0, 0.2 / 3, 0.2])


def test_every_output_says_that_the_weights_are_random(findings, candidates):
    texts = [report.table(findings), report.recommendation(findings, candidates[2]), report.shortfall(findings)]
    assert all("random weights" in text for text in [*texts, report.plot(findings).get_suptitle()])
