"""Turns `key=value` arguments into checked settings. Hydra is used here and nowhere else."""

import difflib
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import msgspec
import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from compile.config.settings import MAX_PIXELS, Settings, source_name
from runtime.device.backends import BUILT_IN
from runtime.errors import StillframeError
from runtime.frontend.choices import Question
from runtime.media import pictures

# Found by path, not imported: a conf.py in the working folder would shadow it.
CONF = Path(__file__).absolute().parents[2] / "conf"
GROUPS = ("model", "workload")
# These hold a user's own text, in which Hydra's grammar would trip over `?`, `,` and `${`.
PATH_KEYS = ("model.source", "model.base", "output", "frames")
TEXT_KEYS = (*PATH_KEYS, "prompt.question", "prompt.instruction", "prompt.choices")
VALUES = {
    "model.weights": ("pretrained", "random"),
    "dtype": ("auto", "float16", "bfloat16", "float32"),
    "quantize": ("none", "int8", "int4"),
    "cache_dtype": ("auto", "fp8"),
}
# Any other value of these keys is part of the default output's name.
_USUAL = ("none", "score", "pretrained")
_CHOICE = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*,""")


def presets(group: str) -> list[str]:
    names = (entry.name for entry in (CONF / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def describe_keys() -> str:
    """The table of keys for `--help`, from the comments in conf/."""
    keys = [
        ("model=qwen3-vl-2b", f"a preset: {', '.join(presets('model'))}"),
        ("model.source=", "a hub id or a folder, in place of the preset's: a whole model, or a LoRA adapter"),
        ("model.weights=pretrained", "or random: the real architecture with no download, to size a board"),
        (
            "workload=score",
            "one token and no KV cache; chat: whole replies; throughput: at a large batch; embed: vectors",
        ),
    ]
    for file in ("config.yaml", "workload/score.yaml", "workload/chat.yaml"):
        section, owner = "", f"{Path(file).stem}: " if "/" in file else ""
        for line in (CONF / file).read_text().splitlines():
            if match := re.fullmatch(r"(\w+):", line):
                section = f"{match[1]}."
            elif match := re.fullmatch(r"( *)(\w+): (.*) # (.*)", line):
                default = re.sub(r'null|[" ]', "", match[3])
                keys.append((f"{section if match[1] else ''}{match[2]}={default}", owner + match[4]))
    table = "\n".join(f"  {key:<27}{meaning}" for key, meaning in keys)
    return f"keys, with their defaults:\n{table}"


def read_settings(arguments: Sequence[str]) -> Settings:
    given = dict(map(_split, arguments))
    for group in GROUPS:
        if group in given and given[group] not in presets(group):
            hint = " For any other checkpoint, use model.source=." if group == "model" else ""
            raise StillframeError(f"There is no {group} {given[group]!r}. Use {', '.join(presets(group))}.{hint}")
    with initialize_config_dir(str(CONF), version_base=None):
        preset = [f"model={given['model']}"] if "model" in given else []
        implied = _compose(preset)["model"].get("implies", {}) if preset else {}
        chosen = given.get("workload", implied.get("workload", "score"))
        known = [*GROUPS, *_keys(_compose([*preset, f"workload={chosen}"]))]
        given = {key: str(value) for key, value in implied.items() if key in known} | given
        for key in given.keys() - set(known):
            if owners := [name for name in presets("workload") if key in _keys(_compose([f"workload={name}"]))]:
                named = " or ".join(f"workload={name}" for name in owners)
                raise StillframeError(f"{key} belongs to {named}. --help lists each workload's keys.")
            near = difflib.get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
            hint = f"Did you mean {near[0]}? " if near else ""
            raise StillframeError(f"There is no key {key!r}. {hint}--help lists them all.")
        fields = _compose([f"{key}={value}" for key, value in given.items() if key not in TEXT_KEYS])
    for key in given.keys() & TEXT_KEYS:
        section, _, name = key.rpartition(".")
        (fields[section] if section else fields)[name] = _text(key, given[key])
    _complete(fields, given)
    try:
        settings = msgspec.convert(fields | {"command": shlex.join(["python", "-m", "compile", *arguments])}, Settings)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        raise StillframeError(f"{key.rstrip('`') or 'A key'} has a wrong value. {cause}. See --help.") from None
    _check_backends(settings)
    for device in (settings.device, *settings.devices.values()):
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
            raise StillframeError(f"A device cannot be {device!r}. Use auto, cpu, cuda, or one such as cuda:1.")
    if settings.shapes.cache_tokens < settings.shapes.context:
        raise StillframeError(
            "The cache must hold one full context. Raise shapes.cache_tokens, or lower shapes.context."
        )
    if settings.embeds and (settings.frames or settings.prompt.question):
        raise StillframeError("workload=embed answers no questions. Leave frames and prompt.question out.")
    if settings.frames and not settings.prompt.question:
        raise StillframeError("frames needs a question to ask about them: prompt.question='Is the door open?'")
    if settings.prompt.question:
        Question(settings.prompt.question, settings.prompt.choices)
    return settings


def _split(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not equals:
        raise StillframeError(f"{argument!r} is not key=value, such as model=smolvlm-256m. --help lists the keys.")
    if not value:
        raise StillframeError(f"{key} has no value. Give it one, or leave it out.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise StillframeError(f"{key} holds bytes that are not text. Write it in UTF-8.") from None
    return key.lstrip("+"), value


def _compose(overrides: list[str]) -> dict[str, Any]:
    try:
        fields: Any = OmegaConf.to_container(compose("config", overrides), resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).partition("\n")[0]
        raise StillframeError(
            f"{shlex.join(overrides)} cannot be read: {cause}. "
            "Write a list as [1280x720,640x480], in quotes if your shell needs them."
        ) from None
    return dict(fields)


def _keys(fields: dict[str, Any], path: str = "") -> Iterator[str]:
    for name, value in fields.items():
        if name not in ("geometry", "implies"):
            yield from _keys(value, f"{path}{name}.") if isinstance(value, dict) else [path + name]


def _text(key: str, value: str) -> str | list[str] | None:
    if key == "prompt.choices":
        items = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return ["".join(groups) for groups in _CHOICE.findall(f"{items},")]
    if re.fullmatch(r"'[^']*'|\"[^\"]*\"", value):
        value = value[1:-1]
    elif value == "null":
        return None
    if key in PATH_KEYS:
        try:
            Path(value).expanduser()
        except RuntimeError:
            raise StillframeError(f"{key}={value} is in the home of no user. Did you mean ~/{value[1:]}?") from None
    return value


def _complete(fields: dict[str, Any], given: dict[str, str]) -> None:
    """Checks the keys that have a few values, reads sizes, and fills in what follows from other keys."""
    model, shapes = fields["model"], fields["shapes"]
    for key, values in VALUES.items():
        if key in given and given[key].strip("'\"") not in values:
            raise StillframeError(f"{key} cannot be {given[key]!r}. Use {', '.join(values)}.")
    images = shapes["images"] if isinstance(shapes["images"], list) else [shapes["images"]]
    shapes["images"] = [_size("shapes.images", size) for size in images]
    for key in ("max_pixels", "video_pixels"):
        if isinstance(shapes.get(key), str):
            shapes[key] = math.prod(_size(f"shapes.{key}", shapes[key]))
    shapes["given"] = [key for key in ("video_fps", "video_frames") if f"shapes.{key}" in given]
    if "context" in shapes and shapes["cache_tokens"] is None:
        shapes["cache_tokens"] = shapes["context"]
    if any(width * height > pictures.MAX_PIXELS for width, height in shapes["images"]):
        raise StillframeError(f"shapes.images takes sizes of up to {pictures.MAX_PIXELS // 10**6} megapixels.")
    if shapes["max_pixels"] is None and any(width * height > MAX_PIXELS for width, height in shapes["images"]):
        raise StillframeError(
            "A model sees 4096x4096 pixels at most. Set a budget, such as shapes.max_pixels=1920x1080."
        )

    name = given.get("model", yaml.safe_load((CONF / "config.yaml").read_text())["defaults"][0]["model"])
    if "model.source" in given:
        folder = Path(str(model["source"])).expanduser()
        model.update(geometry=None, source=str(folder.absolute()) if folder.exists() else model["source"])
        name = source_name(str(model["source"])).lower()
    if model["base"]:
        if "model.source" not in given:
            raise StillframeError("model.base is for an adapter. Set model.source to the adapter.")
        folder = Path(model["base"]).expanduser()
        model["base"] = str(folder.absolute()) if folder.exists() else model["base"]
    usual = (*_USUAL, model.pop("implies", {}).get("workload"))
    marks = [mark for mark in (fields["quantize"], fields["workload"], model["weights"]) if mark not in usual]
    marks += ["fp8-cache"] * (fields.get("cache_dtype") == "fp8")
    marks += [f"tp{fields['tensor_parallel']}"] * (fields["tensor_parallel"] != 1)
    fields["output"] = fields["output"] or "-".join([f"artifacts/{name}", *marks])


def _check_backends(settings: Settings) -> None:
    """Checks only the names. Whether a backend is installed is left to a child process, as that imports torch."""
    known = dict.fromkeys(["auto", *BUILT_IN, *sorted(entry_points(group="stillframe.lower").names)])
    for name in (settings.backend, *settings.backends.values()):
        if name not in known:
            raise StillframeError(f"There is no backend {name!r}. Use {', '.join(known)}.")


def _size(key: str, value: object) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", str(value))):
        raise StillframeError(f"{key} has {value!r}, which is not a size. Write width x height, as 1280x720.")
    return int(match[1]), int(match[2])
