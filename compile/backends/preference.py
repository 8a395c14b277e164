"""The rule by which `backend=auto` trades speed against memory."""

from collections.abc import Mapping, Sequence

from runtime.device.backends import TORCHLESS

# A backend that takes more memory, or fuses less, must be this much faster to be chosen.
MARGIN = 1.1
# Importing torch takes 450 MiB of the host, and cuBLAS's first call 260 more.
TORCH_COST = "about 0.7 GB of host memory"

Times = Mapping[str, Mapping[str, float]]
"""For each stage, the seconds of a request on each backend that it may use, in order of preference."""


def choose_backends(times: Times, needs_torch: bool = False) -> dict[str, str]:
    """One stage that needs torch makes the whole server import it, so that is decided for the package as a whole."""
    if not needs_torch and (slowdown := torchless_slowdown(times)) is not None and slowdown <= MARGIN:
        return {stage: _first_near_fastest(seconds, TORCHLESS) for stage, seconds in times.items()}
    return {stage: _first_near_fastest(seconds, list(seconds)) for stage, seconds in times.items()}


def torchless_slowdown(times: Times) -> float | None:
    """A request's time without torch, over its least time. None if some stage cannot do without."""
    if not all(seconds.keys() & TORCHLESS for seconds in times.values()):
        return None
    without = sum(min(seconds[name] for name in TORCHLESS if name in seconds) for seconds in times.values())
    least = sum(min(seconds.values()) for seconds in times.values())
    return without / least if least else 1.0


def _first_near_fastest(seconds: Mapping[str, float], order: Sequence[str]) -> str:
    names = [name for name in order if name in seconds]
    return next(name for name in names if seconds[name] <= MARGIN * min(seconds[other] for other in names))
