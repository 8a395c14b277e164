"""Builds the frozen packages and records their answers: `python -m tests.release.freeze`.

It is run once, at a release's commit, and uses that commit's private names. Never run it to make a test pass.
A later release gets a folder of its own.
"""

import itertools
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from msgspec.structs import replace

from compile.config.overrides import read_settings
from compile.inspect import Inspection
from compile.pipeline import build
from compile.progress import Progress
from runtime import Engine
from tests.release.calls import CALLS, FROZEN, plain, tables
from tests.support import embedding, quantized, tiny

# About a hundred times what another processor's rounding moves a log-probability.
MIN_MARGIN = 5e-4
TEXT = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 448}
VISION = {"hidden_size": 8, "intermediate_size": 16, "num_heads": 1}
QWEN = tiny.QWEN | {
    "text_config": tiny.QWEN["text_config"] | TEXT,
    "vision_config": tiny.QWEN["vision_config"]
    | VISION
    | {"depth": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
}
AWQ = tiny.TEXT | TEXT | {"num_hidden_layers": 1, "intermediate_size": 64}

# FP32 keeps Int4 out of the layout of the CPU's kernel, which is bound to the instruction set.
PORTABLE = ("backend=eager", "device=cpu", "dtype=float32", "shapes.images=[128x96]", "shapes.max_pixels=256x256")
CHAT = ("workload=chat", "shapes.batch=2")
PACKAGES = {
    "cameras": (QWEN, ["shapes.cameras=1"]),
    "embed": (QWEN, ["workload=embed", "shapes.text_tokens=128", "shapes.batch=4"]),
    "awq": (AWQ, [*CHAT, "shapes.context=512", "quantize=int8"]),
    "split": (QWEN, [*CHAT, "shapes.context=320", "shapes.video_pixels=128x96", "tensor_parallel=2"]),
}


def build_package(name):
    """In the working folder, by relative paths: a package records them."""
    geometry, overrides = PACKAGES[name]
    source = (embedding if name == "embed" else tiny).write_checkpoint(geometry, Path(f"tiny-{name}"))
    if name == "awq":
        declared = quantized.AWQ | {"group_size": 32}
        written, _ = quantized.write_quantized(source, Path("written"), declared, lambda _, x: quantized.awq(x, 32))
        source = written.rename("tiny-awq-int4")
    settings = read_settings([f"model.source={source}", f"output={name}", *PORTABLE, *overrides])
    with tiny.inline_children():
        return build(replace(settings, model=replace(settings.model, source=str(source))), Progress(quiet=True))


def archive(name):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        member.mode = 0o755 if member.isdir() else 0o644
        return member

    with tarfile.open(FROZEN / f"{name}.tar.xz", "w:xz", preset=9) as tar:
        tar.add(name, filter=anonymous)


def margins(value):
    """The gaps between neighbours in each `top_logprobs`."""
    if isinstance(value, dict):
        yield from (a["logprob"] - b["logprob"] for a, b in itertools.pairwise(value.get("top_logprobs", [])))
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from margins(item)


def main():
    FROZEN.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or PACKAGES:
            assert not build_package(name).manifest.bindings["eager"], f"{name} would not open on another machine"
            with Engine.load(name) as engine:
                answers = {call: plain(ask(engine)) for call, ask in CALLS[name].items()}
            assert min(margins(answers), default=1) > MIN_MARGIN, f"{name} has tokens that may change places"
            rows = answers | {"tables": tables(Inspection(name))}
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
            (FROZEN / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
            archive(name)


if __name__ == "__main__":
    main()
