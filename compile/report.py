"""What a build tells its user at the end."""

from pathlib import Path

from compile.pipeline import Built
from compile.publish import KERNELS, WEIGHTS
from runtime.memory import gigabytes


def report(built: Built) -> str:
    manifest, verdict = built.manifest, built.verdict

    def size(part: str) -> str:
        return gigabytes(sum(file.size for name, file in manifest.files.items() if name.startswith(part)))

    picture, limits = manifest.model.layout.max_tokens, manifest.limits
    if limits.context:
        takes = f"{limits.context} tokens in a conversation" + f", and up to {picture} for each picture" * bool(picture)
    else:
        takes = f"{picture} tokens of picture, and {limits.text_tokens} of text"
    lines = [
        f"\nBuilt {short(built.folder)}: {manifest.model.title} in {manifest.dtype}, for {built.hardware}",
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
    return "\n".join(lines)


def short(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
