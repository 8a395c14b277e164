"""A run of fit from top to bottom: one temporary build, on which every candidate is asked and timed."""

import functools
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from compile.assemble import workspace
from compile.fit.options import Options
from compile.fit.search import (
    SHORT_RUN,
    Candidate,
    Findings,
    Meter,
    Rate,
    Search,
    camera_jpegs,
    search,
    with_key_frames,
)
from compile.pipeline import build
from compile.progress import Progress
from compile.steps import Children, Step
from runtime.errors import StillframeError
from runtime.frontend.frontend import Frontend
from runtime.frontend.results import Answer

_plan_trial = Step("fit.planning", "plan_trial")


def fit(options: Options, progress: Progress) -> Findings:
    with _scratch(Path(options.settings.output)) as work:
        with progress.step("Choosing the budgets to try"):
            candidates, settings = Children(work / "planning.log").alone(_plan_trial, options, work)
        if len(candidates) > 1 or options.times:
            progress.note(f"One temporary build serves them all: {', '.join(each.name for each in candidates)}")
        else:
            progress.note(
                "There is nothing to compare: the model has no smaller picture than this camera's, so fit can only "
                "measure that one. To compare it with key frames, stop now with Ctrl-C, and add clip=FILE."
            )
        built = build(settings, progress)
        # Only now may this process import torch, and hold the model.
        with progress.step("Loading"):
            frontend = Frontend(built.folder)
        with closing(frontend):
            platform = f"{built.manifest.dtype}, {' and '.join(dict.fromkeys(built.backends.values()))}"
            meter = Meter(frontend, options.prompt, camera_jpegs(options.camera, options.frames), clip=options.times)
            return _compare(options, frontend.name, f"{platform}, on {built.hardware}", meter, candidates, progress)


def _compare(
    options: Options, model: str, platform: str, meter: Meter, candidates: list[Candidate], progress: Progress
) -> Findings:
    answers: dict[Candidate, dict[Path, Answer]] = {}
    slowest: dict[Candidate, float] = {}

    def answer(candidate: Candidate) -> None:
        answers[candidate] = {}
        with progress.step(f"Asking about the frames at {candidate.name}", len(options.frames)) as advance:
            if options.times:
                meter.warm_up(candidate)
            for frame in options.frames:
                start = time.perf_counter()
                answers[candidate][frame] = meter.ask(candidate, frame, options.times.get(frame, 0))[0]
                slowest[candidate] = max(slowest.get(candidate, 0), time.perf_counter() - start)
                advance()

    @functools.cache
    def measure(candidate: Candidate, seconds: float) -> Rate:
        with progress.step(f"{'Confirming' if seconds == options.duration else 'Timing'} {candidate.name}"):
            return meter.rate(candidate, seconds)

    # The answers come first, which also warms the board up for the timed runs.
    for candidate in candidates if options.frames else ():
        answer(candidate)
    if options.times:
        short = options.duration * SHORT_RUN
        candidates = with_key_frames(candidates, lambda candidate: measure(candidate, short).qps >= options.needed)
        for candidate in (candidate for candidate in candidates if candidate.keyed):
            answer(candidate)
    answered = Findings(options, model, platform, Search({}, {}, None), answers, slowest)

    def rank(candidate: Candidate) -> tuple[float, ...]:
        """Pictures alone go by their size. Key frames lose other answers than a smaller picture does."""
        return (-answered.agreement(candidate), answered.shift(candidate)) if options.times else ()

    return replace(answered, search=search(candidates, measure, options.needed, options.duration, rank))


@contextmanager
def _scratch(output: Path) -> Iterator[Path]:
    """A temporary folder on the output's disk, as /tmp may be memory. A log that an error names outlives it."""
    parent = next(folder for folder in output.expanduser().resolve().parents if folder.is_dir())
    with workspace(parent / "fit") as work:
        try:
            yield work
        except StillframeError as error:
            for log in work.glob("*.log"):
                if str(log) in str(error):
                    kept = log.replace(parent / "fit.build.log")
                    raise StillframeError(str(error).replace(str(log), str(kept))) from None
            raise
