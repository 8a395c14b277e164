"""A build, from settings to a published package. The heavy steps run in child processes, in turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compile import steps
from compile.assemble import Assembler
from compile.cache.kernels import KernelCache
from compile.checkpoints.source import fetch_description, fetch_weights
from compile.children import Children, StepError
from compile.frames import list_frames, spread
from compile.plan import Plan
from compile.progress import Progress
from compile.publish import check_output, publish, workspace
from compile.selection import Selection
from compile.settings import Settings
from compile.verify.verdict import Divergence, Expectation, Verdict
from runtime.errors import PackageError, StillframeError
from runtime.package.manifest import Manifest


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
    """How many the user's folder holds. The verdict may cover fewer."""


def build(settings: Settings, progress: Progress, reuse: bool = False) -> Built:
    """With `reuse`, kernels come from the cache where it has them, and new ones go there."""
    output = Path(settings.output).expanduser().resolve()
    check_output(output)
    found = list_frames(settings.frames) if settings.frames else []
    frames = spread(found, settings.max_frames)
    source = fetch_description(settings.model.source) if settings.needs_checkpoint else None
    children = Children(output.with_name(f"{output.name}.build.log"))
    with workspace(output) as work, _fresh(children.log):
        with children.pool() as pool:
            with progress.step("Reading the model and this machine"):
                plan: Plan = children.run(pool, steps.survey, settings, source, work)
            progress.note(f"{plan.model.title} in {plan.dtype}, for {plan.hardware}")
            if frames:
                with progress.step(f"Reading {len(frames)} of {len(found)} frames, for transformers to answer in FP32"):
                    Assembler(plan).write({})
                    children.run(pool, steps.rehearse, plan, frames)
            if not settings.random:
                fetch_weights(settings.model.source, plan.download)
            with progress.step("Packing the weights"):
                plan = children.run(pool, steps.pack, plan)
                assembler = Assembler(plan)
                assembler.write({})
            with progress.step("Running transformers, as the reference"):
                expected = children.run(pool, steps.expect, plan, frames)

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


@contextmanager
def _fresh(log: Path) -> Iterator[None]:
    """Drops an earlier build's log, and a failed one's if its error has no use for it."""
    log.unlink(missing_ok=True)
    try:
        yield
    except StillframeError as error:
        if str(log) not in str(error):
            log.unlink(missing_ok=True)
        raise


def _verify(selection: Selection, expected: Expectation) -> Verdict | None:
    """A verdict that passes. Otherwise rejects the backend at fault, which ends the build if it was the last."""
    plan, children = selection.plan, selection.children
    try:
        verdict: Verdict = children.alone(steps.check, plan, expected)
        if verdict.passed:
            return verdict
        symptom = verdict.summary
    except (StepError, PackageError) as error:
        symptom = f"it does not run: {error}"
    doubt = "no one block diverges"
    try:
        found: Divergence | None = children.alone(steps.diagnose, plan, expected)
    except (StepError, PackageError) as error:
        found, doubt = None, f"the search for the block at fault failed too: {error}"
    if found and found.overflow:
        wider, dtype = plan.wider_dtype(plan.stage_of(found.block)), plan.site_of(found.block).dtype
        remedy = f"Use dtype={wider}." if wider else "Download or train it again."
        raise StillframeError(f"The model overflows {dtype} in {found.place}, so nothing was published. {remedy}")
    if found:
        why = f"verification failed ({symptom}). The first block to diverge is {found.place}: {found.cause}"
        stage = plan.stage_of(found.block)
        selection.reject(stage, selection.backend(stage), why)
        return None
    # No one block is to blame, so a stage that was reused moves on, or else the one with the most backends left.
    stage = max(plan.stages, key=lambda name: (name in selection.reused, len(selection.left(name))))
    selection.reject(stage, selection.backend(stage), f"verification failed ({symptom}), and {doubt}")
    return None
