"""Reads a site's YAML file. Every mistake is named with its line and key, and never with a password."""

import contextlib
import dataclasses
import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

import xxhash
import yaml
from PIL import Image

from runtime.camera.addresses import ESCAPES, is_address, quoted
from runtime.camera.alerts import Rule
from runtime.camera.sources import SCHEME, STANDARD_INPUT, is_pipe
from runtime.errors import InputError
from runtime.frontend.choices import Question, check_question_count, decide, group_by_view
from runtime.frontend.messages import picture_messages
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package, last_built_file

MAX_BYTES = 2**20
MAX_CAMERAS = 256
_FOLDER_MB = 1024
_HYSTERESIS = 0.2
# A name goes into MQTT topics and URL paths as it is.
_NAME = re.compile(r"(?!\.+$)[^/+#@]{1,64}")
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_]\w*)\})?")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class QuestionConfig:
    question: Question
    rule: Rule | None
    place: str


@dataclass(frozen=True)
class CameraConfig:
    name: str
    source: str = field(repr=False)
    live: bool
    """Whether the source is a pipe that a camera feeds."""
    size: str | None
    rate: float | None
    instruction: str | None
    questions: dict[str, QuestionConfig]
    place: str
    """Of the source."""


@dataclass(frozen=True)
class EventsConfig:
    folder: Path
    max_bytes: int
    webhook: str | None = field(repr=False)
    mqtt: str | None = field(repr=False)
    place: str
    """Of the folder."""


@dataclass(frozen=True)
class SiteConfig:
    name: str
    cameras: dict[str, CameraConfig]
    events: EventsConfig

    def check_package(self, package: Package) -> None:
        """Refuses what this package could never answer, without loading its weights."""
        prompter, blank = Prompter(package), Image.new("RGB", (64, 64))
        if not prompter.processor.placeholders:
            raise InputError(f"{package.manifest.model.title} reads text alone. Build a vision model to watch with.")
        for camera in self.cameras.values():
            for asked in camera.questions.values():
                whole = dataclasses.replace(asked.question, region=None)  # The frames' size is not known yet.
                with placed(asked.place), contextlib.suppress(_Prepared):
                    decide(prompter, _stop_before_scoring, picture_messages(blank, camera.instruction), [whole])


class _Prepared(Exception):
    pass


def _stop_before_scoring(_: object) -> NoReturn:
    raise _Prepared


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    """Puts a place in the file ahead of an error's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def read_site(given: str) -> SiteConfig:
    """Paths in the file are relative to its own folder."""
    path = Path(given).expanduser()
    keys = _Value(_compose(path), path).fields(["cameras"], ["name", "events"])
    if len(listed := keys["cameras"].named()) > MAX_CAMERAS:
        raise keys["cameras"].mistake(f"A site takes {MAX_CAMERAS} cameras, not {len(listed)}.")
    cameras: dict[str, CameraConfig] = {}
    for name, value in listed.items():
        camera = _read_camera(name, value)
        if camera.source.startswith("/dev/video") or is_pipe(camera.source):
            for other in (other for other in cameras.values() if other.source == camera.source):
                raise InputError(f"{camera.place}: {other.name} reads it too. Put all its questions in one camera.")
        cameras[name] = camera
    name = keys["name"].check_name(keys["name"].setting()) if "name" in keys else re.sub(r"[+#]", "_", path.stem)
    return SiteConfig(name, cameras, _read_events(keys.get("events"), path))


def _compose(path: Path) -> yaml.Node:
    """Nodes keep their lines, and leave every scalar as text: `no` is a word, and `010` is not 8."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {quoted(str(path))}: {error.strerror}. Give --cameras a YAML file.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Give --cameras a site's YAML file.")
    try:
        node: yaml.Node | None = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a password.
        mark, cause = error.problem_mark, re.sub(r"(alias|handle) .*", r"\1", error.problem or "")
        assert mark
        remedy = "Indent with spaces, and put quotes round text that has a colon, a comma or a bracket."
        place = f"{path}, line {mark.line + 1}, column {mark.column + 1}"
        raise InputError(f"{place}: This is not YAML: {cause}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: This is not text. Save the file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Give --cameras a site's YAML file.") from None
    if node is None:
        raise InputError(f"{path} is empty. List the site's cameras under the key cameras.")
    return node


def _read_camera(name: str, value: "_Value") -> CameraConfig:
    keys = value.fields(["source", "questions"], ["rate", "instruction", "size", "live"])
    source = keys["source"].setting()
    if source in STANDARD_INPUT:
        source = "-"
    elif not SCHEME.match(source):
        source = str(keys["source"].path())
    if "live" in keys and not is_pipe(source):
        raise keys["live"].mistake("This is for a pipe, and the source is not one. Leave it out.")
    size = keys["size"].setting() if "size" in keys else None
    if size and not source.startswith("/dev/"):
        raise keys["size"].mistake("This is for a V4L2 device, such as /dev/video0. Leave it out.")
    if size and not re.fullmatch(r"[1-9]\d*x[1-9]\d*", size):
        raise keys["size"].refuse("a width and a height, such as 1280x720")
    questions = {name: _read_question(value) for name, value in keys["questions"].named().items()}
    with placed(keys["questions"].place):
        check_question_count(len(questions))
        group_by_view([asked.question for asked in questions.values()])
    return CameraConfig(
        name,
        source,
        keys["live"].switch() if "live" in keys else is_pipe(source),
        size,
        keys["rate"].number("frames a second", 1e-5) if "rate" in keys else None,
        keys["instruction"].text() if "instruction" in keys else None,
        questions,
        keys["source"].place,
    )


def _read_question(value: "_Value") -> QuestionConfig:
    keys = value.fields(["ask"], ["choices", "list_choices", "region", "max_pixels", "alert"])
    text = keys["ask"].text()
    choices = [item.text() for item in keys["choices"].items("[yes, no]")] if "choices" in keys else ["yes", "no"]
    options: dict[str, object] = {}
    if "list_choices" in keys:
        options["list_choices"] = keys["list_choices"].switch()
    if "region" in keys:
        options["region"] = [side.number("a share of the frame", 0, 1) for side in keys["region"].items("[0, 0, 1, 1]")]
    if "max_pixels" in keys:
        if not (size := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", keys["max_pixels"].setting())):
            raise keys["max_pixels"].refuse("a count of pixels, such as 262144 or 512x512")
        options["max_pixels"] = int(size[1]) * int(size[2] or 1)
    try:
        question = Question(text, choices, **options)  # type: ignore[arg-type]
    except InputError as error:
        raise keys.get(error.param or "", value).mistake(str(error)) from None
    return QuestionConfig(question, _read_rule(keys["alert"], choices) if "alert" in keys else None, value.place)


def _read_rule(value: "_Value", choices: Sequence[str]) -> Rule:
    keys = value.fields(["choice"], ["above", "below", "for", "end_after"])
    if (choice := keys["choice"].text()) not in choices:
        raise keys["choice"].refuse(f"one of the question's choices ({', '.join(choices)})")
    above = keys["above"].number("a probability", 0, 1) if "above" in keys else 0.5
    below = round(max(above - _HYSTERESIS, above / 2), 12)
    if "below" in keys:
        below = keys["below"].number("a probability no higher than the alert's above", 0, above)
    start_after = keys["for"].number("seconds", 0) if "for" in keys else 0.0
    end_after = keys["end_after"].number("seconds", 0) if "end_after" in keys else start_after
    return Rule(choice, above, below, start_after, end_after)


def _read_events(value: "_Value | None", file: Path) -> EventsConfig:
    keys = value.fields([], ["folder", "max_mb", "webhook", "mqtt"]) if value else {}
    mqtt = keys["mqtt"].url("mqtt") if "mqtt" in keys else None
    if mqtt and not re.fullmatch(r"\w+://[^/?#]*/?", mqtt):
        raise keys["mqtt"].mistake(f"A broker's URL ends with its host and port. Leave the path out, or {ESCAPES}.")
    own = last_built_file().with_name("events") / f"{file.stem}-{xxhash.xxh32_hexdigest(bytes(file.resolve()))}"
    return EventsConfig(
        keys["folder"].path() if "folder" in keys else own,
        int(2**20 * (keys["max_mb"].number("MiB", 0.001, 2**30) if "max_mb" in keys else _FOLDER_MB)),
        keys["webhook"].url("http") if "webhook" in keys else None,
        mqtt,
        keys["folder"].place if "folder" in keys else f"{file}, events.folder",
    )


@dataclass(frozen=True)
class _Value:
    """A node of the file, which knows its place."""

    node: yaml.Node
    file: Path
    key: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line + 1}" + (f", {self.key}" if self.key else "")

    def mistake(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def refuse(self, wanted: str) -> InputError:
        """It quotes what was written, and never what a variable holds."""
        if isinstance(self.node, yaml.ScalarNode):
            given = quoted(self.node.value) if self.node.value.strip() else "nothing"
        else:
            given = "a list" if isinstance(self.node, yaml.SequenceNode) else "keys and values"
        return self.mistake(f"Give {wanted}, not {given}.")

    def fields(self, required: Sequence[str], optional: Sequence[str]) -> dict[str, "_Value"]:
        known = [*required, *optional]
        found = self._entries(f"keys and values ({', '.join(known)})")
        for key, value in found.items():
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                remedy = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(known)}."
                # A URL with a comma, or with no space ahead of it, falls into a key.
                shown = repr(key) if re.fullmatch(r"[\w -]+", key) else "like this one"
                raise dataclasses.replace(self, line=value.line).mistake(f"There is no key {shown}. {remedy}")
        if missing := [key for key in required if key not in found]:
            raise self.mistake(f"The key {missing[0]} is missing.")
        return found

    def named(self) -> dict[str, "_Value"]:
        """Cameras or questions, by the names that the user gave them."""
        if not (found := self._entries("a name for each, with its keys indented under it")):
            raise self.mistake("Give at least one.")
        return {dataclasses.replace(self, line=value.line).check_name(name): value for name, value in found.items()}

    def check_name(self, name: str) -> str:
        if not (_NAME.fullmatch(name) and name.isprintable()):
            raise self.mistake("A name has 1 to 64 characters, and none of / + # @. Choose another.")
        return name

    def items(self, example: str) -> list["_Value"]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.refuse(f"a list such as {example}")
        return [dataclasses.replace(self, node=node, line=node.start_mark.line) for node in self.node.value]

    def text(self) -> str:
        """As it is written. What the model reads is also shown, so no variable is filled in."""
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.refuse("some text")
        return str(self.node.value).strip()

    def setting(self, wanted: str = "some text") -> str:
        """With each ${NAME} filled in from the environment."""
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.refuse(wanted)
        if not (filled := _VARIABLE.sub(self._fill, self.text()).strip()):
            raise self.mistake("Its variable is empty. Give it a value.")
        if "\0" in filled:
            raise self.refuse(wanted)
        return filled

    def number(self, meaning: str, least: float, most: float = math.inf) -> float:
        wanted = f"{meaning}: a number from {least:g}" + (f" to {most:g}" if most < math.inf else "")
        text = self.setting(wanted)
        with contextlib.suppress(ValueError):
            if least <= (number := float(text)) <= most and math.isfinite(number):
                return number
        raise self.refuse(wanted)

    def switch(self) -> bool:
        if (word := self.setting("true or false").lower()) not in _SWITCHES:
            raise self.refuse("true or false")
        return _SWITCHES[word]

    def path(self) -> Path:
        if re.search(r":.*@|\?.*=", text := self.setting()) and not os.path.exists(self.file.parent / text):  # noqa: PTH110
            raise self.mistake("This is neither a path nor a URL. Start a URL with its scheme, such as rtsp://.")
        return self.file.parent / os.path.expanduser(text)  # noqa: PTH111  Path's raises for an unknown user.

    def url(self, scheme: str) -> str:
        url = self.setting()
        with contextlib.suppress(ValueError):
            address = urlsplit(url)
            if is_address(url) and address.scheme in (scheme, f"{scheme}s") and (address.hostname or "").encode("idna"):
                return url
        raise self.mistake(f"Give a URL that starts with {scheme}:// or {scheme}s:// and names a host, and {ESCAPES}.")

    def _fill(self, variable: re.Match[str]) -> str:
        if not (name := variable[1]):
            raise self.mistake("A variable is written ${NAME}, with letters, digits and _ alone.")
        if (value := os.environ.get(name)) is None:
            raise self.mistake(f"The variable {name} is not set. Set it in the environment of this command.")
        before, after = variable.string[: variable.start()], variable.string[variable.end() :]
        in_login = re.fullmatch(r"\w+://[^/]*", before) and re.match(r"[^/]*@", after)
        if in_login or re.fullmatch(r"\w+://.*\?.*=", before):
            return re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", quote(os.fsencode(value.strip("\r\n")), safe=":%"))
        return value

    def _entries(self, wanted: str, merging: tuple[yaml.Node, ...] = ()) -> dict[str, "_Value"]:
        """A key that is written here overrides one that `<<` merges in."""
        if not isinstance(self.node, yaml.MappingNode) or self.node in merging:
            raise self.refuse(wanted)
        merged: Mapping[str, _Value] = {}
        own: dict[str, _Value] = {}
        for key, node in self.node.value:
            name = (at_key := dataclasses.replace(self, node=key, line=key.start_mark.line)).text()
            if name == "<<":
                for part in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    merged = {
                        **dataclasses.replace(at_key, node=part)._entries(wanted, (*merging, self.node)),
                        **merged,
                    }
            elif name in own:
                raise at_key.mistake(f"{quoted(name)} is also on line {own[name].line + 1}. Give it once.")
            else:
                own[name] = _Value(node, self.file, f"{self.key}.{name}" if self.key else name, at_key.line)
        return {**merged, **own}
