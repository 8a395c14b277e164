"""Reads frames and their true answers, from a subfolder for each choice or from a spreadsheet's CSV."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runtime.errors import InputError
from runtime.media.listing import SUFFIXES, list_pictures

Log = Callable[[str], None]
Row = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""

_LAYOUT = "Give a folder with a subfolder of pictures for each choice, or a CSV of files and labels."
_HEADINGS = ("label", "answer", "choice", "class", "truth")
# A spreadsheet writes a tick box as TRUE or FALSE.
_SYNONYMS = dict.fromkeys(("yes", "y", "true", "1"), "yes") | dict.fromkeys(("no", "n", "false", "0"), "no")


class Frame(NamedTuple):
    name: str
    """As the folder or the CSV names it."""
    path: Path
    label: str


@dataclass(frozen=True)
class Labels:
    choices: list[str]
    frames: list[Frame]
    """Each label is one of the choices."""


def read_labels(source: Path, choices: Sequence[str] | None, questions: Sequence[str], log: Log) -> Labels:
    """Without `choices`, they are the labels that it finds. A CSV's column may be headed by one of the `questions`."""
    if source.is_dir():
        frames, unused = _read_folder(source, log)
    elif source.is_file():
        frames, unused = _read_table(source, questions, log), []
    else:
        raise InputError(f"There is no {source}. {_LAYOUT}")
    if not frames:
        raise InputError(f"{source} has no labelled pictures. {_LAYOUT}")
    choices = list(choices or _infer_choices([frame.label for frame in frames] + unused))
    unique: dict[Path, Frame] = {}
    for frame in frames:
        if (choice := match_choice(frame.label, choices)) is None:
            raise InputError(
                f"{frame.name} is labelled {frame.label!r}, and the choices are {', '.join(choices)}. "
                "Correct the label, or add it to --choices."
            )
        first = unique.setdefault(frame.path.resolve(), frame._replace(label=choice))
        if first.label != choice:
            raise InputError(f"{frame.name} is labelled both {first.label!r} and {choice!r}. Keep one.")
    if repeats := len(frames) - len(unique):
        log(f"Counting each file once, though {repeats:,} of the labels repeat another.")
    return Labels(choices, list(unique.values()))


def match_choice(label: str, choices: Sequence[str]) -> str | None:
    """The choice that a label stands for, whatever its case and spacing."""
    folded, key = {_fold(choice): choice for choice in choices}, _fold(label)
    return label if label in choices else folded.get(key) or folded.get(_SYNONYMS.get(key, ""))


def _tidy(text: str) -> str:
    """What looks alike is alike: a pasted cell may have no-break spaces, and a Mac's folder decomposed accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _fold(text: str) -> str:
    return _tidy(text).casefold()


def _infer_choices(labels: Sequence[str]) -> list[str]:
    spellings = {_fold(label): _tidy(label) for label in reversed(labels)}
    if spellings.keys() <= _SYNONYMS.keys():
        return ["yes", "no"]
    if len(spellings) == 1:
        raise InputError(f"Every frame is labelled {labels[0]!r}. Add frames of another answer, or give --choices.")
    return [spellings[key] for key in sorted(spellings)]


def _read_folder(root: Path, log: Log) -> tuple[list[Frame], list[str]]:
    """Its frames, and the names of its empty subfolders, which are choices that no frame has."""
    frames, empty, left_out = [], [], []
    for folder in sorted(path for path in root.iterdir() if not path.name.startswith(".")):
        if not folder.is_dir():
            left_out.append(folder.name)
            continue
        pictures, others, unread = list_pictures(folder)
        if unread:
            raise InputError(unread[0])
        frames += [Frame(f"{folder.name}/{name}", folder / name, folder.name) for name in pictures]
        left_out += [f"{folder.name}/{name}" for name in others]
        if not os.listdir(folder):  # noqa: PTH208
            empty.append(folder.name)
    if frames and left_out:
        log(f"Leaving out what is not a picture in a subfolder: {len(left_out):,} of the files, such as {left_out[0]}.")
    return frames, empty


def _read_table(path: Path, questions: Sequence[str], log: Log) -> list[Frame]:
    rows = _read_rows(path)
    columns = range(len(rows[0][1]) if rows else 0)
    counts = [sum(_names_picture(cells[column]) for _, cells in rows) for column in columns]
    if not any(counts):
        raise InputError(f"No column of {path} names pictures, as frames/1.jpg does. {_LAYOUT}")
    files = counts.index(max(counts))
    start = next(n for n, (_, cells) in enumerate(rows) if _names_picture(cells[files]))
    headings, rows = [(n, _fold(cell)) for _, cells in rows[:start] for n, cell in enumerate(cells)], rows[start:]
    filled = [column for column in columns if column != files and any(cells[column] for _, cells in rows)]
    wanted = [_fold(name) for name in (*questions, *_HEADINGS)]
    named = [n for name in wanted for n, heading in headings if heading == name and n != files]
    if not named and len(filled) != 1:
        raise InputError(
            f"{path} has {len(filled)} columns beside its files. Put the answers in one that is headed 'label'."
        )
    answers = (named or filled)[0]

    frames, unlabelled = [], []
    for number, cells in rows:
        name, label = cells[files], cells[answers]
        if not label:
            unlabelled.append(number)
            continue
        file = path.parent / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111  Path's raises on ~1.jpg.
        if not os.path.isfile(file):  # noqa: PTH113  Path's raises on a long name.
            raise InputError(f"{path}, row {number}: there is no file {name!r}. Paths are from the CSV's own folder.")
        frames.append(Frame(name, file, label))
    if frames and unlabelled:
        log(f"Leaving out what has no label: {len(unlabelled):,} of the rows, such as row {unlabelled[0]}.")
    return frames


def _read_rows(path: Path) -> list[Row]:
    """The rows that are not blank, all of one length."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. In the spreadsheet, save it as "CSV UTF-8".') from None
    delimiters = ",;\t"
    if hint := re.match(r"sep=(.)\n", text):  # For Excel, which does not show this line.
        delimiters, text = hint[1], text[hint.end() :]

    def split(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in cells] for cells in reader]

    def labelled(table: list[list[str]]) -> int:
        return sum(len(cells) > 1 and any(map(_names_picture, cells)) for cells in table)

    try:
        table = max(map(split, delimiters), key=labelled)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV: {error}. {_LAYOUT}") from None
    width = max(map(len, table), default=0)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in enumerate(table, 1) if any(cells)]


def _names_picture(cell: str) -> bool:
    return cell.lower().endswith(tuple(SUFFIXES))
