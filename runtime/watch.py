"""Asks a package questions about the frames of cameras, a video or a folder, and writes a line of JSON for each."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from PIL import Image

from runtime.camera.addresses import hide_password
from runtime.camera.answering import FramePipeline, FrameResult
from runtime.camera.console import Progress, graceful_shutdown
from runtime.camera.frames import Damage, iso_time
from runtime.camera.reconnecting import Owner
from runtime.camera.sources import open_source
from runtime.core.protocol import Camera
from runtime.errors import InputError
from runtime.frontend.choices import Question
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import picture_messages
from runtime.frontend.results import Answer
from runtime.package.folder import Package
from runtime.platform.memory import reduce_overhead
from runtime.platform.process import command

_YES_OR_NO = ["yes", "no"]


@command
def main(arguments: Sequence[str]) -> None:
    """Runs until the source ends, or until it is stopped. Only the answers go to standard output."""
    asked = _parse(arguments)
    reduce_overhead()
    (_watch_source if asked.cameras is None else _watch_site)(asked, Progress())


def _watch_site(asked: argparse.Namespace, progress: Progress) -> None:
    from runtime.camera.site import Site  # Its libraries take memory.

    with graceful_shutdown() as stop, contextlib.ExitStack() as stack:
        site = stack.enter_context(contextlib.closing(Site(asked.cameras, progress.log, stop)))
        site.check_package(package := Package.open(asked.folder))
        frontend = Frontend(package)
        stack.callback(frontend.core.close, abort=True)
        progress.log(f"Watching {', '.join(site.monitors)} with {frontend.name}.")
        progress.start(not any(monitor.source.live for monitor in site.monitors.values()), None)
        stack.callback(progress.finish)
        last: dict[str, object] = {}
        for result in stack.enter_context(contextlib.closing(site.results(frontend))):
            progress.answered += 1
            choices = [answer.choice for answer in result.answers.values()]
            if not asked.changes or result.events or choices != last.get(result.camera):
                fields = {"camera": result.camera, **_fields(result), "alerts": result.alerts, "events": result.events}
                _write_line(fields | {"model": frontend.name}, progress)
            last[result.camera] = choices
            progress.advance()
    if damaged := [name for name, monitor in site.monitors.items() if monitor.incomplete]:
        raise InputError(f"Not all of {', '.join(damaged)} could be read. See what is reported above.")


def _watch_source(asked: argparse.Namespace, progress: Progress) -> None:
    with graceful_shutdown() as stop, contextlib.ExitStack() as stack:
        # A mistake in the questions or the source is reported before the model loads.
        source = open_source(asked.source, asked.live, asked.size, Owner(stop, progress.log))
        pipeline = stack.enter_context(contextlib.closing(FramePipeline(source, stop)))
        frontend = stack.enter_context(contextlib.closing(Frontend(asked.folder)))
        if not frontend.prompter.processor.placeholders:
            raise InputError(f"{frontend.name} reads text alone. Build a vision model to watch with.")
        progress.log(f"Watching with {frontend.name}.")
        progress.start(not source.live, source.total)
        stack.callback(progress.finish)
        questions = [Question(text, choices, not asked.no_list_choices) for text, choices in asked.questions.items()]

        def ask(picture: Image.Image, camera: Camera | None = None) -> dict[str, Answer]:
            messages = picture_messages(picture, asked.instruction)
            return dict(zip(asked.questions, frontend.decide(messages, questions, camera=camera)[0], strict=True))

        keyed = bool(frontend.manifest.limits.cameras) and not asked.exact
        results = stack.enter_context(contextlib.closing(pipeline.results(ask, keyed)))
        stack.callback(frontend.core.close, abort=True)  # Or a stop would wait for answers that nobody reads.
        _write(results, frontend.name, asked.changes, progress)
    if progress.damaged and not source.live:
        raise InputError(f"Not all of the source could be read. See the {progress.damaged:,} reported above.")


def _write(results: Iterable[FrameResult | Damage], model: str, changes: bool, progress: Progress) -> None:
    last = None
    for result in results:
        if isinstance(result, Damage):
            progress.damaged += 1
            progress.log(f"warning: {result.message}")
            progress.advance(result.frames)
            continue
        choices = [answer.choice for answer in result.answers.values()]
        progress.answered += 1  # First, as a reader may stop the command the moment that it has its line.
        if not changes or choices != last:
            _write_line(_fields(result) | {"model": model}, progress)
        last = choices
        progress.advance()


def _write_line(fields: dict[str, Any], progress: Progress) -> None:
    with progress.paused():
        sys.stdout.write(json.dumps(fields) + "\n")
        sys.stdout.flush()


def _fields(result: FrameResult) -> dict[str, Any]:
    return {
        "time": iso_time(result.time),
        "frame": result.number,
        **result.location,
        "latency": round(result.latency, 4),
        "answers": {question: dataclasses.asdict(answer) for question, answer in result.answers.items()},
    }


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Hides passwords, as argparse repeats the arguments that it refuses."""
        super().error(re.sub(r"\w+://.*", lambda url: hide_password(url[0]), message, flags=re.DOTALL))


class _InOrder(argparse.Action):
    """Keeps questions and choices in one list, whose order tells which question each set of choices belongs to."""

    def __call__(self, _: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        namespace.more = [*namespace.more, values]


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="stillframe-watch", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", help="the package")
    parser.add_argument("source", nargs="?", help="/dev/video0, a URL, a video, a folder, or - for standard input")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--cameras", metavar="FILE", help="a site's file, in place of a source and questions")
    add = functools.partial(parser.add_argument, action=_InOrder, dest="more", default=[], metavar="TEXT")
    add("--choices", nargs="+", help="the possible answers to the question before it (default: yes no)")
    add("--question", help="one more question, which may have its own --choices")
    parser.add_argument("--instruction", metavar="TEXT", help="text that goes ahead of each frame")
    parser.add_argument("--no-list-choices", action="store_true", help="do not end the prompt with the choices")
    parser.add_argument("--changes", action="store_true", help="write a line only when an answer changes")
    parser.add_argument("--exact", action="store_true", help="use no key frame, even if the package has room for one")
    parser.add_argument("--live", action="store_true", help="a camera feeds the pipe: always take its newest frame")
    parser.add_argument("--size", metavar="WxH", help="the size of a V4L2 device's frames (default: its current one)")
    asked = parser.parse_intermixed_args(arguments)
    if "://" in asked.folder or re.match(r"\w+://", asked.question or ""):
        parser.error("a URL is out of place. Give the package, then the source, then the question.")
    if asked.cameras is not None:
        given = {"the source": asked.source, "--question and --choices": asked.more, "--instruction": asked.instruction}
        given |= {"--no-list-choices": asked.no_list_choices, "--live": asked.live, "--size": asked.size}
        given |= {"--exact": asked.exact}
        if extra := [name for name, value in given.items() if value]:
            parser.error(f"with --cameras, the file describes each camera. Leave out {extra[0]}.")
        return asked
    if asked.source is None:
        parser.error("give a source and a question after the package, or a site's file with --cameras.")
    if asked.size and not re.fullmatch(r"[1-9]\d*x[1-9]\d*", asked.size):
        parser.error(f"--size takes a width and a height, such as 1280x720, not {asked.size}.")
    before, _, _ = "\0".join(arguments).partition("\0--question")
    if asked.question is not None and asked.question not in before:
        parser.error(f"put --question before {asked.question!r} too.")
    asked.questions = _questions(parser, asked.more if asked.question is None else [asked.question, *asked.more])
    return asked


def _questions(parser: _Parser, given: Sequence[str | list[str]]) -> dict[str, list[str]]:
    if not given or not isinstance(given[0], str):
        parser.error(
            'give a question after the source, and ahead of its choices: "Who is it?" --choices courier nobody'
        )
    questions: dict[str, list[str]] = {}
    for item in given:
        if isinstance(item, str):
            if os.path.exists(item):  # noqa: PTH110  Path's raises on a long question.
                parser.error(f"{item} names a file, where a question belongs. Give one source, such as a folder.")
            if item in questions:
                parser.error(f"the question {item!r} is given twice. Give each once.")
            questions[text := item] = _YES_OR_NO
        elif questions[text] is _YES_OR_NO:
            questions[text] = item
        else:
            parser.error(f"the question {text!r} has --choices twice. Start each further question with --question.")
    for text, choices in questions.items():
        Question(text, choices)
    return questions


if __name__ == "__main__":
    main()
