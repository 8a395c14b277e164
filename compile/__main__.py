"""Compiles a vision-language model into a package that `python -m runtime.serve` serves."""

import re
import shlex
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from compile.pipeline import Built, build
from compile.progress import Progress
from compile.publish import KERNELS, WEIGHTS, note_last_built
from compile.settings import presets, read_settings
from runtime.command import command
from runtime.memory import gigabytes


@command
def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(usage())
        return
    built = build(read_settings(arguments), Progress())
    note_last_built(built.folder)
    print(report(built))


def usage() -> str:
    keys = [
        ("model=qwen3-vl-2b", f"a preset: {', '.join(presets('model'))}"),
        ("model.source=", "a hub id or a folder, in place of the preset's; its own files give its family and geometry"),
        ("model.weights=pretrained", "or random: the true geometry with no download, to size a board"),
        ("workload=score", "one token and no KV cache; or chat: whole replies; or throughput: chat at a large batch"),
    ]
    for file in ("config.yaml", "workload/score.yaml", "workload/chat.yaml"):
        section, owner = "", f"{Path(file).stem}: " if "/" in file else ""
        for line in files("conf").joinpath(file).read_text().splitlines():
            if match := re.fullmatch(r"(\w+):", line):
                section = f"{match[1]}."
            elif match := re.fullmatch(r"( *)(\w+): (.*) # (.*)", line):
                default = re.sub(r'null|[" ]', "", match[3])
                keys.append((f"{section if match[1] else ''}{match[2]}={default}", owner + match[4]))
    table = "\n".join(f"  {key:<27}{meaning}" for key, meaning in keys)
    return f"usage: python -m compile [key=value ...]\n\n{__doc__}\n\nkeys, with their defaults:\n{table}"


def report(built: Built) -> str:
    manifest, verdict = built.manifest, built.verdict
    folder = built.folder.relative_to(Path.cwd()) if built.folder.is_relative_to(Path.cwd()) else built.folder

    def size(part: str) -> str:
        return gigabytes(sum(file.size for name, file in manifest.files.items() if name.startswith(part)))

    picture, limits = manifest.model.layout.max_tokens, manifest.limits
    if limits.context:
        takes = f"{limits.context} tokens in a conversation" + f", and up to {picture} for each picture" * bool(picture)
    else:
        takes = f"{picture} tokens of picture, and {limits.text_tokens} of text"
    lines = [
        f"\nBuilt {folder}: {manifest.model.title} in {manifest.dtype}, for {built.hardware}",
        f"  size      {size('')}: weights {size(WEIGHTS)}, {len(manifest.kernels)} kernels {size(KERNELS)}",
        f"  takes     {takes}",
    ]
    for stage, backend in built.backends.items():
        lines += [f"  {stage:<10}{backend}", *(f"{'':12}{reason}" for reason in built.reasons[stage])]
    if manifest.packed:
        rounds = f"; their kernels may round activations to {manifest.activations}" * bool(manifest.activations)
        lines.append(f"  packed    {' and '.join(manifest.packed)} weights{rounds}")
    if manifest.cache:
        lines.append(f"  cache     keys and values are rounded to {manifest.cache}")
    if cost := verdict.cost:
        lines.append(
            f"  cost      KL divergence {cost.kl_divergence:.2g} from the original, and the same likeliest token at "
            f"{cost.top1_agreement:.1%} of {cost.tokens} positions"
        )
    lines.append(f"  verified  passed: {verdict.summary}")
    if verdict.frames:
        lines.append(
            f"  frames    {len(verdict.changed)} of {verdict.frames} answers differ from transformers' in FP32"
        )
        lines += [f"{'':12}{change}" for change in verdict.changed]
    if verdict.frames < built.frames:
        lines.append(f"{'':12}those are spread over {built.frames} frames: max_frames={built.frames} checks them all")
    return "\n".join([*lines, f"\nServe it:\n  python -m runtime.serve {shlex.quote(str(folder))}"])


if __name__ == "__main__":
    main()
