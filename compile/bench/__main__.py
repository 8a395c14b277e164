"""Measures a package's rate, latency and memory, beside transformers and the hardware's floor, or under load."""

import compile.prerequisites  # noqa: F401

# isort: split
import argparse
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from compile.assemble import read_built_settings
from compile.bench import rates_report
from compile.bench.embedding import Embedding
from compile.bench.engines import ENGINES, Workload, run_engines
from compile.bench.generation import Generation
from compile.bench.rates import plan_offers, run_rates
from compile.bench.report import Comparison, describe_setting
from compile.bench.requests import NEW_TOKENS, TEXT_TOKENS, Size
from compile.bench.scoring import Scoring
from compile.progress import Progress
from runtime.device.driver import CONFINE_VARIABLE
from runtime.errors import StillframeError
from runtime.media import processor_of
from runtime.media.pictures import MAX_PIXELS
from runtime.package.folder import Package, last_built
from runtime.platform import memory
from runtime.platform.process import command

_MAX_CLIENTS = 8
_CORES_PER_CLIENT_PROCESS = 4
_NUMBER = r"\d+\.?\d*|\.\d+"


@command
def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    package = Package.open(last_built() if options.folder is None else options.folder)
    width, height = read_built_settings(package)["shapes"]["images"][0]
    if package.manifest.ranks > 1:
        raise StillframeError("The benchmark measures one device. Rebuild without tensor_parallel.")
    if package.manifest.ordinal or package.manifest.vision:
        raise StillframeError(
            "The benchmark measures one device: the CPU or the first GPU. Rebuild both stages with device=cpu or "
            "device=cuda, and choose a GPU with CUDA_VISIBLE_DEVICES."
        )
    if package.manifest.embeds and (options.new_tokens or options.soak or options.rates):
        raise StillframeError("--new-tokens, --soak and --rates are not for an embed package. Leave them out.")
    if options.new_tokens and not package.manifest.generates:
        raise StillframeError("A score package gives one token. Leave --new-tokens out, or rebuild with workload=chat.")
    if options.multiprocessors is not None:
        _confine(package, options.multiprocessors)
    passed_on = {"--max-wait": options.max_wait, "--frontends": options.frontends}
    server_flags = [f"{flag}={value}" for flag, value in passed_on.items() if value is not None]
    reports: Iterator[Comparison | rates_report.Report]
    if options.rates:
        reports = _load_mode(package, (width, height), options, server_flags)
    else:
        reports = run_engines(_workload(package, (width, height), options), options.engines, server_flags, Progress())
    memory.trim()  # Frees the tokenizer's memory, which a small board's engines need.
    for report in reports:
        if options.json:  # After each engine or rate, so that a run that is cut short keeps what it has.
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    report.show()
    if not (report.engines or report.floor if isinstance(report, Comparison) else report.runs):
        raise StillframeError("Nothing could be measured. The notes above say why.")


def _confine(package: Package, count: int) -> None:
    """Every engine is a child process, which inherits the variable."""
    if package.manifest.device != "cuda" or count < 1:
        raise StillframeError("--multiprocessors takes a number above 0, and a package that was built for a GPU.")
    if "tensorrt" in package.manifest.bindings:
        raise StillframeError("TensorRT does not run on part of a GPU. Leave --multiprocessors out, or rebuild.")
    os.environ[CONFINE_VARIABLE] = str(count)


def _workload(package: Package, size: Size, options: argparse.Namespace) -> Workload:
    if not package.manifest.generates:
        # A CPU that runs the model has no cores to spare for more than the next frame.
        clients = 2 if package.manifest.device == "cpu" else min(_MAX_CLIENTS, len(os.sched_getaffinity(0)) + 2)
        concurrency = options.clients or clients
        if package.manifest.embeds:
            return Embedding.plan(package, size, options.text_tokens, options.duration, concurrency)
        return Scoring.plan(package, size, options.text_tokens, options.duration, concurrency, options.soak)
    if options.clients or options.soak:
        raise StillframeError(
            "--clients and --soak are for a score package. Leave them out: this one is measured at each of its batches."
        )
    return Generation.plan(package, size, options.text_tokens, options.duration, options.new_tokens or NEW_TOKENS)


def _load_mode(
    package: Package, camera: Size, options: argparse.Namespace, server_flags: Sequence[str]
) -> Iterator[rates_report.Report]:
    given = [(size, rate, options.duration if seconds is None else seconds) for size, rate, seconds in options.rates]
    sized = [(size, rate, seconds) for size, rate, seconds in given if size]
    if (options.image or sized) and not processor_of(package.manifest.model).placeholders:
        raise StillframeError("This package reads text alone. Leave out --image, and the sizes in --rates.")
    rates = [(size, rate, seconds) for size in options.image or [camera] for own, rate, seconds in given if not own]
    new_tokens = (options.new_tokens or NEW_TOKENS) if package.manifest.generates else 1
    clients = min(_MAX_CLIENTS, max(1, len(os.sched_getaffinity(0)) // _CORES_PER_CLIENT_PROCESS))
    offers = plan_offers(package, rates + sized, options.text_tokens, new_tokens)
    report = rates_report.Report(
        **describe_setting(package, offers[0].prompts, options.duration),
        new_tokens=new_tokens,
        max_wait_seconds=options.max_wait,
        clients=options.clients or clients,
    )
    return run_rates(package, offers, report, server_flags, Progress())


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="stillframe-bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", nargs="?", help="the package (default: the one built last)")
    add("--engines", metavar="A,B", help=f"which to run (default: {','.join(ENGINES)})")
    add("--duration", type=float, default=20, metavar="SECONDS", help="of each sustained run (default: %(default)s)")
    add("--text-tokens", type=int, metavar="N", help=f"in a request, with the template (default: {TEXT_TOKENS})")
    add("--new-tokens", type=int, metavar="N", help=f"in a reply, if the package generates (default: {NEW_TOKENS})")
    add("--clients", type=int, metavar="N", help=f"concurrency (default: up to {_MAX_CLIENTS} on a GPU, 2 on a CPU)")
    add("--soak", type=int, default=0, metavar="N", help="also measure the server's growth over N varied requests")
    add("--frontends", type=int, metavar="N", help="passed to the server: its front-end processes, or 0 for none")
    add("--multiprocessors", type=int, metavar="N", help="confine every engine and the floor to so many of the GPU's")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    add = parser.add_argument_group(
        "load mode", "Open-loop arrivals at a server, from --clients processes."
    ).add_argument
    add("--rates", type=_rates, action="extend", metavar="R,WxH@R:S", help="request rates, for S or --duration")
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
    if options.frontends is not None and "http" not in options.engines:
        parser.error("--frontends is passed to the server, and none would run. Add http to --engines, or give --rates.")
    if options.frontends is not None and options.frontends < 0:
        parser.error("--frontends takes a number of processes, or 0 to serve from one process.")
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
