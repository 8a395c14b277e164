"""Asks a package one question, about a picture, a video or neither."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from runtime.engine import ChatOptions, Conversation, Engine
from runtime.errors import InputError
from runtime.frontend.choices import Question
from runtime.frontend.frontend import Frontend
from runtime.frontend.options import read_options
from runtime.media.pictures import open_picture
from runtime.media.regions import check_region, crop
from runtime.platform.process import command

_ALTERNATIVES = 5
_VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".asf", ".wmv", ".flv"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc"),
)


@command
def main(arguments: Sequence[str]) -> None:
    """Prints the answer. A choice or a single token has the first line, and the candidates' probabilities follow."""
    asked = _parse(arguments)
    # A mistake in the file, the choices or the options is reported before the slow load.
    media = None if asked.file is None else _open(asked.file)
    if asked.region and isinstance(media, Image.Image):
        media = crop(media, check_region(asked.region))
    if asked.choices:
        Question(asked.question, asked.choices)
    options = ChatOptions(max_tokens=asked.max_tokens, temperature=asked.temperature)
    if asked.no_thinking:
        options["chat_template_kwargs"] = {"enable_thinking": False}
    read_options(options, {})

    frontend = Frontend(asked.folder)
    with Engine(frontend) as engine:
        if not asked.choices and "video" in frontend.prompter.processor.placeholders and _is_moving_gif(asked.file):
            if asked.region:
                raise InputError("--region takes a picture, and this GIF is a video. Leave it out, or give one frame.")
            media = asked.file
        if asked.choices:
            fields, lines = _choose(engine, media, asked)
        elif not frontend.manifest.generates:
            fields, lines = _first_token(engine, _messages(media, asked), options)
        elif asked.json:
            fields, lines = _reply(engine, _messages(media, asked), options), []
        else:
            _stream(engine, _messages(media, asked), options)
            return
        print(json.dumps({**fields, "model": engine.name}) if asked.json else "\n".join(lines))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="stillframe-ask", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", help="the package")
    parser.add_argument("file", nargs="?", type=Path, help="a picture or a video")
    parser.add_argument("question")
    parser.add_argument("--choices", nargs="+", metavar="TEXT", help="the possible answers (default: a free reply)")
    parser.add_argument("--instruction", metavar="TEXT", help="text that goes ahead of the picture or video")
    parser.add_argument(
        "--region",
        nargs=4,
        type=float,
        metavar=("LEFT", "TOP", "RIGHT", "BOTTOM"),
        help="look at this part of the picture alone, given as shares from 0 to 1",
    )
    parser.add_argument("--no-list-choices", action="store_true", help="do not end the prompt with the choices")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply (default: all that fits)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the package's)")
    parser.add_argument("--no-thinking", action="store_true", help="have a thinking model answer at once")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    asked = parser.parse_intermixed_args(arguments)
    if asked.file is None and _names_a_file(asked.question):
        parser.error(f"{asked.question} names a file. Put a question after it.")
    if os.path.isfile(asked.question):  # noqa: PTH113
        parser.error(f"{asked.question} names a file, where the question belongs. Give one file, and a question.")
    if asked.choices and (asked.max_tokens is not None or asked.temperature is not None):
        parser.error("--max-tokens and --temperature shape a free reply. Leave them out, or --choices.")
    if asked.no_list_choices and not asked.choices:
        parser.error("--no-list-choices goes with --choices. Give those, or leave it out.")
    if asked.choices and asked.file and asked.file.suffix.lower() in _VIDEOS:
        parser.error("--choices takes a picture, not a video. Leave it out, or give one frame.")
    if asked.region and (asked.file is None or asked.file.suffix.lower() in _VIDEOS):
        parser.error("--region takes a picture. Give one, or leave it out.")
    return asked


def _names_a_file(text: str) -> bool:
    exists = os.path.isfile(text)  # noqa: PTH113  Path's raises on a long question.
    endings = "|".join((r"\.(jpe?g|png|webp|avif|hei[cf]|bmp|tiff?|gif)", *map(re.escape, _VIDEOS)))
    return exists or re.fullmatch(rf"\S+({endings})", text, re.IGNORECASE) is not None


def _open(path: Path) -> Image.Image | Path:
    """A decoded picture, or the path of a video, whose frames only the package can pick."""
    if path.suffix.lower() not in _VIDEOS:
        return open_picture(path)
    if not path.is_file():
        raise InputError(f"Cannot read {path}: No such file. Check the path.")
    return path


def _is_moving_gif(path: Path | None) -> bool:
    if path is None or path.suffix.lower() != ".gif":
        return False
    with Image.open(path) as picture:
        return bool(getattr(picture, "is_animated", False))


def _messages(media: Image.Image | Path | None, asked: argparse.Namespace) -> Conversation:
    content: list[dict[str, Any]] = []
    if asked.instruction:
        content.append({"type": "text", "text": asked.instruction + ("\n" if media is None else "")})
    if media is not None:
        kind = "video" if isinstance(media, Path) else "image"
        content.append({"type": kind, kind: media})
    return [{"role": "user", "content": [*content, {"type": "text", "text": asked.question}]}]


def _choose(
    engine: Engine, picture: Image.Image | Path | None, asked: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    answer = engine.choose(
        picture, asked.question, asked.choices, instruction=asked.instruction, list_choices=not asked.no_list_choices
    )
    mass = f"{engine.name} put {answer.mass:.1%} of its probability on these choices."
    fields = {"choice": answer.choice, "probabilities": answer.probabilities, "mass": answer.mass}
    return fields, [answer.choice, *_table(answer.probabilities.items()), mass]


def _first_token(engine: Engine, messages: Conversation, options: ChatOptions) -> tuple[dict[str, Any], list[str]]:
    options["top_logprobs"] = _ALTERNATIVES
    reply = engine.chat(messages, **options)
    top = reply.tokens[0].top_logprobs
    fields = {"text": reply.text, "top_logprobs": [{"token": token.text, "logprob": token.logprob} for token in top]}
    table = _table((repr(token.text), math.exp(token.logprob)) for token in top)
    return fields, [reply.text, *table, f"These are the likeliest first tokens of {engine.name}."]


def _reply(engine: Engine, messages: Conversation, options: ChatOptions) -> dict[str, Any]:
    reply = engine.chat(messages, **options)
    usage = dataclasses.asdict(reply.usage)
    return {"text": reply.text, "reasoning": reply.reasoning, "finish_reason": reply.finish_reason, "usage": usage}


def _stream(engine: Engine, messages: Conversation, options: ChatOptions) -> None:
    """Only the answer goes to standard output, so that it can be piped."""
    thinking = False
    # Closed first, or after Ctrl-C the engine would finish the reply before it closed.
    with contextlib.closing(engine.stream(messages, **options)) as deltas:
        for delta in deltas:
            thinking = thinking or bool(delta.reasoning)
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            if thinking and (delta.text or delta.finish_reason):
                thinking = False
                print("\n", file=sys.stderr, flush=True)
            print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
    cut = ""
    if delta.finish_reason == "length":
        limited = delta.usage.completion_tokens == options["max_tokens"]
        cut = f", and was cut off. {'Raise --max-tokens' if limited else 'Rebuild with a larger shapes.context'}"
    print(f"{engine.name} wrote {delta.usage.completion_tokens} tokens{cut}.", file=sys.stderr)


def _table(rows: Iterable[tuple[str, float]]) -> list[str]:
    return [f"  {probability:6.1%}  {text}" for text, probability in rows]


if __name__ == "__main__":
    main()
