"""The figures that compare one measurement with another. Each appears when all that it needs has been measured."""

from compile.bench.generation.results import Report
from compile.bench.meters import MIB

# Each figure's label and format, in the order shown.
FIGURES = {
    "ms_above_floor": ("Time a token above the floor", "{:.3f} ms"),
    "device_ms_above_floor": ("  in device time", "{:.3f} ms"),
    "http_ms_above_floor": ("  over HTTP", "{:.3f} ms"),
    "share_of_floor": ("Share of the floor", "{:.0%}"),
    "batch_over_one": ("The largest batch's tokens over batch 1's", "{:.2f}×"),
    "http_batch_over_one": ("  with HTTP", "{:.2f}×"),
    "tokens_over_transformers": ("Tokens a second over transformers'", "{:.2f}×"),
    "tokens_over_compiled": ("Tokens a second over compiled transformers'", "{:.2f}×"),
    "transformers_first_token_over_own": ("transformers' first-token time over Stillframe's", "{:.2f}×"),
    "serving_host_mib": ("Host memory while serving", "{:.0f} MiB"),
    "gpu_gb": ("GPU memory beyond the CUDA context", "{:.2f} GB"),
    "board_gb": ("The board's memory", "{:.2f} GB"),
    "startup_seconds": ("Server start to first token", "{:.1f} s"),
}


def summarise(report: Report) -> dict[str, float]:
    own, http = map(report.engines.get, ("stillframe", "http"))
    found: dict[str, float] = {}
    for prefix, measured in (("", own), ("http_", http)):
        if not measured:
            continue
        if report.floor:
            found[f"{prefix}ms_above_floor"] = measured.alone.ms_per_token - report.floor.ms
        if len(paces := measured.batches) > 1:
            found[f"{prefix}batch_over_one"] = paces[-1].tokens_per_second / paces[0].tokens_per_second
        if (mib := measured.memory.gpu_mib) is not None:
            name = "board_gb" if report.jetson else "gpu_gb"
            found[name] = max(mib * MIB / 1e9, found.get(name, 0))
    if own:
        if report.floor:
            found["device_ms_above_floor"] = sum(own.alone.device_ms.values()) - report.floor.ms
            found["share_of_floor"] = report.floor.ms / own.alone.ms_per_token
        for name in report.engines.keys() & {"transformers", "compiled"}:
            found[f"tokens_over_{name}"] = report.engines[name].alone.ms_per_token / own.alone.ms_per_token
        if eager := report.engines.get("transformers"):
            found["transformers_first_token_over_own"] = eager.first_token.p50_ms / own.first_token.p50_ms
    if http:
        found["serving_host_mib"], found["startup_seconds"] = http.memory.host_mib, http.startup_seconds
    return {name: found[name] for name in FIGURES if name in found}
