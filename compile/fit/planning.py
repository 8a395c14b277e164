"""Plans the one build that serves every rung. It imports torch, so a child process runs it."""

from pathlib import Path

from msgspec.structs import replace
from PIL import Image

from compile.assemble import Assembler
from compile.checkpoints.description import describe
from compile.checkpoints.source import fetch_description
from compile.fit.ladder import Rung, Size, make_ladder
from compile.fit.options import Options
from compile.frames import ask_about, score_nothing
from compile.models.families import build_model
from compile.models.family import VisionFamily
from compile.settings import Prompt, Settings, Shapes
from compile.survey import survey
from compile.tracing.buckets import STEP
from runtime.answers.deciding import decide
from runtime.errors import StillframeError
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.scoring.job import Job, Scores

# A tree's buckets lie this far apart. A multiple of it gives each rung the buckets of a package with more text.
_TEXT_STEP = 2 * STEP
_ANY_LENGTH = 2**20


def plan_trial(options: Options, work: Path) -> tuple[list[Rung], Settings]:
    """The rungs, and the settings of a package in `work` that has an exact vision graph for each."""
    settings, camera, shapes = options.settings, options.camera, options.settings.shapes
    source = fetch_description(settings.model.source) if settings.needs_checkpoint else None
    plan = survey(settings, source, work)
    model, names = build_model(plan.config, plan.processor, plan.dtype), describe(plan.checkpoint).names
    if not isinstance(model, VisionFamily) or shapes.context:
        raise StillframeError("fit sizes a model that reads pictures, under workload=score. Choose such a one.")
    rungs = make_ladder(lambda most: model.layout(names, Shapes((camera,), most)), camera, shapes.max_pixels)

    Assembler(replace(plan, settings=replace(settings, shapes=replace(shapes, text_tokens=_ANY_LENGTH)))).write({})
    prompter = Prompter(Package.open(plan.package))
    if (text := _count_text(prompter, camera, options.prompt)[0]) > shapes.text_tokens:
        raise StillframeError(
            f"The prompt has {text} text tokens, and shapes.text_tokens is {shapes.text_tokens}. "
            f"Shorten it, or use shapes.text_tokens={_round_up(text)}."
        )
    # A frame may have any shape. A square has the most tiles, and so the most markup.
    text = min(_round_up(sum(_count_text(prompter, (512, 512), options.prompt))), shapes.text_tokens)
    images = tuple(dict.fromkeys(rung.declared for rung in rungs))
    # Verifying the frames would take transformers in FP32 through each. The final build does that.
    trial = replace(settings, shapes=Shapes(images, shapes.max_pixels, text), frames=None, output=str(work / "trial"))
    return rungs, trial


def _count_text(prompter: Prompter, size: Size, prompt: Prompt) -> tuple[int, int]:
    """The prompt's tokens beside a picture of this size, and those that its choices add."""
    jobs: list[Job] = []

    def record(job: Job) -> Scores:
        jobs.append(job)
        return score_nothing(job)

    _, usage = decide(prompter, record, *ask_about(Image.new("RGB", size), prompt))
    return usage.prompt_tokens - sum(prompter.layout.tile_tokens(*size)), len(jobs[0].queries) - 1


def _round_up(tokens: int) -> int:
    return -(-tokens // _TEXT_STEP) * _TEXT_STEP
