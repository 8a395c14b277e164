"""Measures a package's rate, latency and memory, beside transformers and the hardware's floor, or under load."""

import compile.prerequisites  # noqa: F401

# isort: split
import argparse
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console

from compile.assemble import read_built_settings
from compile.bench.engines import ENGINES, run_engines, step
from compile.bench.generation.trial import NEW_TOKENS, plan_trial
from compile.bench.generation.trial import Trial as GenerationTrial
from compile.bench.requests import TEXT_TOKENS, make_requests
from compile.bench.traffic import tables as traffic_tables
from compile.bench.traffic.runs import run_rates
from compile.bench.traffic.trial import Size, plan_offers
from compile.bench.traffic.trial import Trial as TrafficTrial
from compile.bench.trial import Trial
from compile.progress import Progress
from runtime import memory
from runtime.command import command
from runtime.errors import StillframeError
from runtime.inputs.layouts.text import TextLayout
from runtime.inputs.pictures import MAX_PIXELS
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package, last_built

_MOST_CLIENTS = 8
_CORES_A_PROCESS = 4
_NUMBER = r"\d+\.?\d*|\.\d+"


@command
def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    package = Package.open(last_built() if options.folder is None else options.folder)
    width, height = read_built_settings(package)["shapes"]["images"][0]
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if package.manifest.ordinal or package.manifest.vision:
        raise StillframeError(
            "The benchmark measures one device: the CPU or the first GPU. Rebuild both stages with device=cpu or "
            "device=cuda, and choose a GPU with CUDA_VISIBLE_DEVICES."
        )
    if options.new_tokens and not package.manifest.limits.context:
        raise StillframeError("A score package gives one token. Leave --new-tokens out, or rebuild with workload=chat.")
    if options.rates:
        _offer_rates(_traffic(package, (width, height), options), options.json, console)
        return
    trial = (_generation if package.manifest.limits.context else _scoring)(package, (width, height), options)
    memory.trim()  # The tokenizer's memory, which a small board's engines need.
    for report in run_engines(trial, options.engines, Progress()):
        _save(report, options.json)
    step(trial, "tables", "show")(report, console)
    if not (report.engines or report.floor):
        raise StillframeError("Nothing could be measured. The notes above say why.")


def _offer_rates(trial: TrafficTrial, file: Path | None, console: Console) -> None:
    memory.trim()
    for report in run_rates(trial, Progress()):
        _save(report, file)
    traffic_tables.show(report, console)
    if not report.runs:
        raise StillframeError("Nothing could be measured. The notes above say why.")


def _save(report: msgspec.Struct, file: Path | None) -> None:
    """After each engine or rate, so that a run that is cut short keeps what it has."""
    if file:
        file.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


def _traffic(package: Package, camera: Size, options: argparse.Namespace) -> TrafficTrial:
    given = [(size, rate, options.duration if seconds is None else seconds) for size, rate, seconds in options.rates]
    named = [(size, rate, seconds) for size, rate, seconds in given if size]
    if (options.image or named) and isinstance(package.manifest.model.layout, TextLayout):
        raise StillframeError("This package reads text alone. Leave out --image, and the sizes in --rates.")
    rates = [(size, rate, seconds) for size in options.image or [camera] for own, rate, seconds in given if not own]
    new_tokens = (options.new_tokens or NEW_TOKENS) if package.manifest.limits.context else 1
    clients = options.clients or min(_MOST_CLIENTS, max(1, len(os.sched_getaffinity(0)) // _CORES_A_PROCESS))
    offers = plan_offers(package, rates + named, options.text_tokens, new_tokens)
    return TrafficTrial(package, offers, options.duration, new_tokens, options.max_wait, clients)


def _scoring(package: Package, size: tuple[int, int], options: argparse.Namespace) -> Trial:
    if not package.manifest.model.layout.max_tokens:
        raise StillframeError(
            "A score package is measured on camera frames, and this one reads text alone. "
            "Rebuild it with workload=chat, and measure that."
        )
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
    add("--engines", metavar="A,B", help=f"which to run (default: {','.join(ENGINES)})")
    add("--duration", type=float, default=20, metavar="SECONDS", help="of each sustained run (default: %(default)s)")
    add("--text-tokens", type=int, metavar="N", help=f"in a request, with the template (default: {TEXT_TOKENS})")
    add("--new-tokens", type=int, metavar="N", help=f"in a reply, if the package generates (default: {NEW_TOKENS})")
    add("--clients", type=int, metavar="N", help=f"at once (default: up to {_MOST_CLIENTS} on a GPU, 2 on a CPU)")
    add("--soak", type=int, default=0, metavar="N", help="also measure the server's growth over N varied requests")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    add = parser.add_argument_group(
        "load mode", "Open-loop arrivals at a server, from --clients processes."
    ).add_argument
    add("--rates", type=_rates, action="extend", metavar="R,WxH@R:S", help="requests a second, for S or --duration")
    add("--image", type=_sizes, action="extend", metavar="WxH,WxH", help="for rates with no size (default: the first)")
    add("--max-wait", type=float, metavar="SECONDS", help="passed to the server")
    options = parser.parse_args(arguments)
    if options.rates and (options.engines is not None or options.soak):
        parser.error("--rates measures the server alone. Leave out --engines and --soak.")
    if not options.rates and (options.image or options.max_wait is not None):
        parser.error("--image and --max-wait belong to the load mode. Give --rates too.")
    if options.image and all(size for size, *_ in options.rates):
        parser.error("every rate has a size of its own. Leave --image out.")
    if options.max_wait is not None and not 0 < options.max_wait < math.inf:
        parser.error("--max-wait takes a number of seconds above 0.")
    engines = ENGINES if options.engines is None else options.engines.split(",")
    options.engines = [name.strip() for name in engines] + ["http"] * bool(options.soak)
    if unknown := [name for name in options.engines if name not in ENGINES]:
        parser.error(f"there is no engine {unknown[0]!r}. Use {', '.join(ENGINES)}.")
    if not 0 < options.duration < math.inf:
        parser.error("--duration takes a number of seconds above 0.")
    if options.soak < 0 or (options.clients is not None and options.clients < 1):
        parser.error("--soak and --clients take a number above 0.")
    if options.new_tokens is not None and options.new_tokens < 2:
        parser.error("--new-tokens takes 2 or more, as time is measured between tokens.")
    return options


def _sizes(text: str) -> list[Size]:
    sizes = []
    for item in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,5})\s*[xX×]\s*(\d{1,5})\s*", item)
        width, height = map(int, found.groups()) if found else (0, 0)
        if not (min(width, height) >= 32 and max(width, height) <= 65500 and width * height <= MAX_PIXELS):
            raise argparse.ArgumentTypeError(
                f"{item!r} is not a size from 32x32 to {MAX_PIXELS // 10**6} megapixels. Write one as 1280x720."
            )
        sizes.append((width, height))
    return sizes


def _rates(text: str) -> list[tuple[Size | None, float, float | None]]:
    rates = []
    for item in text.split(","):
        size, _, rate = item.rpartition("@")
        if not (found := re.fullmatch(rf"\s*({_NUMBER})(?::({_NUMBER}))?\s*", rate)):
            raise argparse.ArgumentTypeError(
                f"{item!r} is not a rate. Write one as 30, or with its own size and seconds as 1280x720@30:60."
            )
        rates.append((_sizes(size)[0] if size else None, float(found[1]), float(found[2]) if found[2] else None))
    return rates


if __name__ == "__main__":
    main()
