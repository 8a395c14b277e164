"""Measures a package's rate, latency and memory, beside transformers and the hardware's floor."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console

from compile.bench.engines import ENGINES, run_engines, step
from compile.bench.generation.trial import NEW_TOKENS, plan_trial
from compile.bench.generation.trial import Trial as GenerationTrial
from compile.bench.requests import TEXT_TOKENS, make_requests
from compile.bench.trial import Trial, read_built_settings
from compile.progress import Progress
from runtime import memory
from runtime.command import command
from runtime.errors import StillframeError
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package, last_built

_MOST_CLIENTS = 8


@command
def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    package = Package.open(last_built() if options.folder is None else options.folder)
    width, height = read_built_settings(package)["shapes"]["images"][0]
    trial = (_generation if package.manifest.limits.context else _scoring)(package, (width, height), options)
    memory.trim()  # The tokenizer's memory, which a small board's engines need.
    for report in run_engines(trial, options.engines, Progress()):
        if options.json:  # After each engine, so that a run that is cut short keeps what it has.
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    step(trial, "tables", "show")(report, Console(markup=False, highlight=False, soft_wrap=True))
    if not (report.engines or report.floor):
        raise StillframeError("Nothing could be measured. The notes above say why.")


def _scoring(package: Package, size: tuple[int, int], options: argparse.Namespace) -> Trial:
    if not package.manifest.model.layout.max_tokens:
        raise StillframeError(
            "A score package is measured on camera frames, and this one reads text alone. "
            "Rebuild it with workload=chat, and measure that."
        )
    if options.new_tokens:
        raise StillframeError("A score package gives one token. Leave --new-tokens out, or rebuild with workload=chat.")
    requests = make_requests(Prompter(package), size, options.text_tokens)
    # A CPU that runs the model has no cores to spare for more than the next frame.
    clients = 2 if package.manifest.device == "cpu" else min(_MOST_CLIENTS, len(os.sched_getaffinity(0)) + 2)
    return Trial(package, requests, options.duration, options.clients or clients, options.soak)


def _generation(package: Package, size: tuple[int, int], options: argparse.Namespace) -> GenerationTrial:
    if options.clients or options.soak:
        raise StillframeError(
            "--clients and --soak are for a score package. Leave them out: this one is measured at each of its batches."
        )
    return plan_trial(package, size, options.duration, options.text_tokens, options.new_tokens or NEW_TOKENS)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="stillframe-bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", nargs="?", help="the package (default: the one built last)")
    add("--engines", default=",".join(ENGINES), metavar="A,B", help="which to run (default: %(default)s)")
    add("--duration", type=float, default=20, metavar="SECONDS", help="of each sustained run (default: %(default)s)")
    add("--text-tokens", type=int, metavar="N", help=f"in a request, with the template (default: {TEXT_TOKENS})")
    add("--new-tokens", type=int, metavar="N", help=f"in a reply, if the package generates (default: {NEW_TOKENS})")
    add("--clients", type=int, metavar="N", help=f"at once (default: up to {_MOST_CLIENTS} on a GPU, 2 on a CPU)")
    add("--soak", type=int, default=0, metavar="N", help="also measure the server's growth over N varied requests")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args(arguments)
    options.engines = [name.strip() for name in options.engines.split(",")] + ["http"] * bool(options.soak)
    if unknown := [name for name in options.engines if name not in ENGINES]:
        parser.error(f"there is no engine {unknown[0]!r}. Use {', '.join(ENGINES)}.")
    if not 0 < options.duration < math.inf:
        parser.error("--duration takes a number of seconds above 0.")
    if options.soak < 0 or (options.clients is not None and options.clients < 1):
        parser.error("--soak and --clients take a number above 0.")
    if options.new_tokens is not None and options.new_tokens < 2:
        parser.error("--new-tokens takes 2 or more, as time is measured between tokens.")
    return options


if __name__ == "__main__":
    main()
