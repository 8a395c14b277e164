"""A build from top to bottom, and its summary. Heavy steps run in child processes, so this one never imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compile import steps
from compile.assemble import Assembler, check_output, publish, workspace
from compile.backends.selection import Selection
from compile.cache.kernels import KernelCache
from compile.config.plan import KERNELS, WEIGHTS, Plan
from compile.config.settings import Settings
from compile.progress import Progress
from compile.steps import Children, Step, StepError
from compile.verify.probes import list_frames, spread
from compile.verify.verdict import Divergence, EmbeddingCost, ReferenceOutputs, Verdict
from runtime.device.arena import key_frame_bytes, kv_cache_bytes, working_bytes
from runtime.errors import OutOfMemoryError, PackageError, StillframeError
from runtime.media import processor_of
from runtime.package.manifest import Manifest
from runtime.package.ranks import rank_manifest
from runtime.platform.memory import gigabytes


@dataclass(frozen=True)
class Built:
    folder: Path
    manifest: Manifest
    hardware: str
    backends: dict[str, str]
    reasons: dict[str, list[str]]
    """For each stage, why it has its backend."""
    verdict: Verdict
    frames: int
    """How many frames the user's folder holds. Verification may cover fewer."""


def build(settings: Settings, progress: Progress, reuse: bool = False) -> Built:
    """With `reuse`, kernels come from the cache where it has them, and new ones go there."""
    output = Path(settings.output).expanduser().resolve()
    check_output(output)
    found = list_frames(settings.frames) if settings.frames else []
    frames = spread(found, settings.max_frames)
    children = Children(output.with_name(f"{output.name}.build.log"))
    source = _fetch(children, steps.fetch_description, settings.model.source) if settings.needs_checkpoint else None
    with workspace(output) as work, _fresh(children.log):
        with children.pool() as pool:
            with progress.step("Reading the model and this machine"):
                plan: Plan = children.run(pool, steps.make_plan, settings, source, work)
            progress.note(f"{plan.model.title} in {plan.dtype}, for {plan.hardware}")
            with progress.step("Comparing token ids and pixels with transformers'"):
                Assembler(plan).write({})
                children.run(pool, steps.check_inputs, plan)
            if frames:
                with progress.step(f"Reading {len(frames)} of {len(found)} frames, for transformers to answer in FP32"):
                    children.run(pool, steps.dry_run, plan, frames)
            if not settings.random:
                _fetch(children, steps.fetch_weights, plan.settings.model.base or settings.model.source, plan.download)
            if plan.lineage:
                with progress.step(
                    f"Comparing the adapter, merged into {plan.settings.model.base}, with PEFT's layers"
                ):
                    children.run(pool, steps.check_adapter, plan)
            with progress.step("Converting the weights"):
                if settings.random:
                    children.run(pool, steps.write_random_weights, plan.checkpoint)
                plan = children.run(pool, steps.revise_plan, plan)
                plan = children.run(pool, steps.convert_weights, plan)
                assembler = Assembler(plan)
                assembler.write({})
            with progress.step("Running transformers, as the reference"):
                expected = children.run(pool, steps.run_reference, plan, frames)
                children.run(pool, steps.release_weights, plan)

        cache = KernelCache(plan) if reuse else None
        selection = Selection(plan, children, progress, cache.fetch() if cache else {})
        if selection.reused:
            progress.note(f"Reusing an earlier build's kernels for {' and '.join(selection.reused)}")
        verdict = None
        while verdict is None:
            choices = selection.choices()
            assembler.write(choices)
            with progress.step("Verifying"):
                verdict = _verify(selection, expected)

        if cache:
            cache.keep({stage: choice for stage, choice in choices.items() if stage not in selection.reused})
        manifest = assembler.finish(choices, verdict)
        publish(plan.package, output)
    backends = {stage: choice.backend for stage, choice in choices.items()}
    reasons = {stage: choice.reasons for stage, choice in choices.items()}
    if not any(str(children.log) in reason for listed in reasons.values() for reason in listed):
        children.log.unlink(missing_ok=True)
    return Built(output, manifest, plan.hardware, backends, reasons, verdict, len(found))


def _fetch(children: Children, step: Step, source: str, *arguments: int) -> Path:
    """Downloads in a process that then ends, as the hub's client keeps its buffers. Its progress bars stay in view."""
    if Path(source).is_dir():
        return Path(source)
    with children.pool(logged=False) as pool:
        folder: Path = children.run(pool, step, source, *arguments)
    return folder


@contextmanager
def _fresh(log: Path) -> Iterator[None]:
    """Deletes an earlier build's log, and this one's if it fails with an error that does not refer to it."""
    log.unlink(missing_ok=True)
    try:
        yield
    except StillframeError as error:
        if str(log) not in str(error):
            log.unlink(missing_ok=True)
        raise


def _verify(selection: Selection, expected: ReferenceOutputs) -> Verdict | None:
    """Returns a verdict that passes. Otherwise rejects the backend at fault, which raises if it was the last."""
    plan, children = selection.plan, selection.children
    try:
        verdict: Verdict = children.alone(steps.check, plan, expected)
        if verdict.passed:
            return verdict
        symptom = verdict.summary
    except (StepError, PackageError) as error:
        symptom = f"it does not run: {error}"
    doubt = "no single block diverges"
    try:
        found: Divergence | None = children.alone(steps.diagnose, plan, expected)
    except (StepError, PackageError, OutOfMemoryError) as error:  # The search needs more memory than the check did.
        found, doubt = None, f"the search for the block at fault failed too: {error}"
    if found and found.overflow:
        wider, dtype = plan.wider_dtype(plan.stage_of(found.block)), plan.placement_of(found.block).dtype
        remedy = f"Use dtype={wider}." if wider else "Download or train it again."
        raise StillframeError(f"The model overflows {dtype} in {found.place}, so no package was written. {remedy}")
    if found:
        why = f"verification failed ({symptom}). The first block to diverge is {found.place}: {found.cause}"
        stage = plan.stage_of(found.block)
        selection.reject(stage, selection.backend(stage), why)
        return None
    # No single block is to blame. Drop cached kernels first, or else the backend of the stage with the most left to
    # try.
    stage = max(plan.stages, key=lambda name: (name in selection.reused, len(selection.left(name))))
    selection.reject(stage, selection.backend(stage), f"verification failed ({symptom}), and {doubt}")
    return None


def report(built: Built) -> str:
    manifest, verdict = built.manifest, built.verdict

    def size(part: str) -> str:
        return gigabytes(sum(file.size for name, file in manifest.files.items() if name.startswith(part)))

    picture, limits = processor_of(manifest.model).max_tokens, manifest.limits
    if manifest.generates:
        takes = f"a context of {limits.context} tokens" + f", with up to {picture} for each picture" * bool(picture)
    elif manifest.embeds:
        takes = (
            f"{picture + limits.text_tokens} tokens in an input"
            + f", with up to {picture} for each picture" * bool(picture)
        )
    else:
        takes = f"{picture} image tokens and {limits.text_tokens} text tokens"
    lines = [
        f"\nBuilt {short(built.folder)}: {manifest.model.title} in {manifest.dtype}, for {built.hardware}",
        f"  size      {size('')}: weights {size(WEIGHTS)}, {len(manifest.kernels)} kernels {size(KERNELS)}",
        f"  limits    {takes}",
    ]
    for stage, backend in built.backends.items():
        lines += [f"  {stage:<10}{backend}", *(f"{'':12}{reason}" for reason in built.reasons[stage])]
    if manifest.ranks > 1:
        lines += (_describe_rank(manifest, rank) for rank in range(manifest.ranks))
    if manifest.quantized:
        rounds = f"; their kernels may round activations to {manifest.activations}" * bool(manifest.activations)
        lines.append(f"  quantized {' and '.join(manifest.quantized)} weights{rounds}")
    if limits.cameras:
        each = key_frame_bytes(manifest.programs) / limits.cameras / 2**20
        lines.append(f"  cameras   room for {limits.cameras}, whose key frames take {each:,.1f} MiB each")
    if manifest.cache:
        lines.append(f"  cache     the KV cache is quantized to {manifest.cache}")
    if isinstance(cost := verdict.cost, EmbeddingCost):
        lines.append(f"  cost      mean cosine {cost.cosine:.4f} with the original's embeddings of {cost.texts} texts")
    elif cost:
        lines.append(
            f"  cost      KL divergence {cost.kl_divergence:.2g} from the original, and the same top token at "
            f"{cost.top1_agreement:.1%} of {cost.tokens} positions"
        )
    lines.append(f"  verified  passed: {verdict.summary}")
    if verdict.peak:
        lines.append(f"  range     {verdict.peak.summary}")
    if verdict.frames:
        lines.append(
            f"  frames    {len(verdict.changed)} of {verdict.frames} answers differ from transformers' in FP32"
        )
        lines += [f"{'':12}{change}" for change in verdict.changed]
    if verdict.frames < built.frames:
        lines.append(f"{'':12}those are spread over {built.frames} frames: max_frames={built.frames} checks them all")
    return "\n".join(lines)


def _describe_rank(manifest: Manifest, rank: int) -> str:
    own = rank_manifest(manifest, rank)
    weights, cache = sum(own.files[name].size for name in own.weights), kv_cache_bytes(own.programs)
    parts = {"weights": weights, "KV cache": cache, "buffers": working_bytes(own.programs) - cache}
    listed = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size)
    return f"  {f'rank {rank}':<10}{gigabytes(sum(parts.values()))}: {listed}"


def short(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
