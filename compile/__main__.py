"""Compiles a vision-language model into a package that `python -m runtime.serve` serves."""

import compile.prerequisites  # noqa: F401

# isort: split
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from compile.overrides import CONF, presets, read_settings
from compile.pipeline import build
from compile.progress import Progress
from compile.publish import note_last_built
from compile.report import report, short
from runtime.command import command


@command
def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(usage())
        return
    built = build(read_settings(arguments), Progress(), reuse=True)
    note_last_built(built.folder)
    serve = "stillframe-serve" if Path("runtime.py").exists() else "python -m runtime.serve"
    print(f"{report(built)}\n\nServe it:\n  {serve} {shlex.quote(str(short(built.folder)))}")


def usage() -> str:
    keys = [
        ("model=qwen3-vl-2b", f"a preset: {', '.join(presets('model'))}"),
        ("model.source=", "a hub id or a folder, in place of the preset's; its own files give its family and geometry"),
        ("model.weights=pretrained", "or random: the true geometry with no download, to size a board"),
        ("workload=score", "one token and no KV cache; or chat: whole replies; or throughput: chat at a large batch"),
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
    return f"usage: python -m compile [key=value ...]\n\n{__doc__}\n\nkeys, with their defaults:\n{table}"


if __name__ == "__main__":
    main()
