"""Asks a question about labelled frames, and says how often the answer is right and where to set an alert."""

import argparse
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from compile.evaluate import report
from compile.evaluate.answering import answer_all
from compile.evaluate.findings import Findings
from compile.evaluate.labels import match_choice, read_labels
from compile.evaluate.statistics import Goal
from runtime.camera.console import Progress
from runtime.errors import InputError
from runtime.frontend.choices import Question, check_question_count
from runtime.media.regions import check_region
from runtime.package.building import check_compiler
from runtime.platform.process import command

_WHOLE = (0, 0, 1, 1)


@command
def main(arguments: Sequence[str]) -> None:
    """Only the report goes to standard output. Mistakes in the arguments or the labels show before the model loads."""
    asked, progress = _parse(arguments), Progress()
    if asked.plot is not None:
        check_compiler("--plot")
        from compile.fit.options import check_plot  # Only the plot needs the compile extra.

        asked.plot = check_plot(asked.plot)
    labels = read_labels(asked.frames.expanduser(), asked.choices, asked.questions, progress.log)
    regions = [None if (region := check_region(sides)) == _WHOLE else region for sides in asked.region or [_WHOLE]]
    variants = [
        Question(text, labels.choices, not asked.no_list_choices, region, max_pixels)
        for region in dict.fromkeys(regions)
        for max_pixels in dict.fromkeys(asked.max_pixels or [None])
        for text in dict.fromkeys(asked.questions)
    ]
    check_question_count(len(variants))
    if (alert_on := labels.choices[0] if asked.alert is None else match_choice(asked.alert, labels.choices)) is None:
        raise InputError(f"--alert takes one of the choices ({', '.join(labels.choices)}), not {asked.alert!r}.")

    answers = answer_all(asked.package, labels.frames, variants, asked.instruction, progress)
    findings = Findings(answers, variants, alert_on, _goal(asked))
    print(json.dumps(report.as_json(findings)) if asked.json else report.as_text(findings), flush=True)
    if asked.plot:
        from compile.evaluate.drawing import draw

        draw(findings, asked.plot)
    if answers.damaged:
        raise InputError(f"The figures leave out the frames that could not be read: {len(answers.damaged):,}, above.")


def _goal(asked: argparse.Namespace) -> Goal | None:
    if asked.precision:
        return Goal("precision", asked.precision)
    if asked.recall:
        return Goal("recall", asked.recall)
    return None if asked.alert is None else Goal()


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="stillframe-evaluate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("package", help="the package's folder")
    add("frames", type=Path, help="a folder with a subfolder for each choice, or a CSV of files and labels")
    add("questions", nargs="+", metavar="question", help="give several wordings to compare them")
    add("--choices", nargs="+", metavar="TEXT", help="the possible answers, in order (default: the labels)")
    add(
        "--region",
        nargs=4,
        type=_side,
        action="append",
        metavar=("LEFT", "TOP", "RIGHT", "BOTTOM"),
        help="a part of the frame, as shares from 0 to 1. Repeat it to compare: 0 0 1 1 is the whole",
    )
    add("--max-pixels", nargs="+", type=_pixels, action="extend", metavar="N|WxH", help="sizes to compare")
    add("--instruction", metavar="TEXT", help="text that goes ahead of each frame")
    add("--no-list-choices", action="store_true", help="do not end the prompt with the choices")
    add("--alert", metavar="CHOICE", help="the choice to find a threshold for (default: the first)")
    add("--precision", type=_share, metavar="SHARE", help="the share of alerts that must be true, such as 0.95")
    add("--recall", type=_share, metavar="SHARE", help="the share of true cases that must alert")
    add("--plot", metavar="FILE", help="draw the findings: .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object, which also has every answer")
    asked = parser.parse_intermixed_args(arguments)
    if asked.precision and asked.recall:
        parser.error("a threshold is set for --precision or for --recall, and gives the best of the other. Give one.")
    for text in filter(os.path.exists, asked.questions):
        parser.error(f"{text} names a file, where a question belongs. Give one folder or CSV, and then the question.")
    return asked


def _side(text: str) -> float:
    """Takes a region as the web page gives it too: [0.5, 0, 1, 0.5]."""
    try:
        return float(text.strip("[],"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes four numbers, and {text!r} is not one.") from None


def _pixels(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*)?", text):
        raise argparse.ArgumentTypeError(f"takes a count of pixels, or a size such as 640x360, not {text!r}.")
    return math.prod(map(int, text.split("x")))


def _share(text: str) -> float:
    number = re.fullmatch(r"([0-9]*\.?[0-9]+)(%?)", text)
    if not number or not 0 < (share := float(f"{number[1]}e-2" if number[2] else number[1])) <= 1:
        raise argparse.ArgumentTypeError(f"takes a share above 0 and up to 1, such as 0.95 or 95%, not {text!r}.")
    return share


if __name__ == "__main__":
    main()
