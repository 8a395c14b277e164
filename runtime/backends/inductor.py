"""Runs a block that AOTInductor compiled to a shared library."""

import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from runtime.backends import operators

NEEDS_TORCH = True


def binding(device: str) -> dict[str, str]:
    # The library is compiled for the very processor that built it.
    flags = re.findall(r"\b(?:avx|amx|sse|ssse|fma|f16c|bmi|asimd|sve|bf16|i8mm)\w*", Path("/proc/cpuinfo").read_text())
    instructions = xxhash.xxh32_hexdigest(" ".join(sorted(set(flags))).encode())
    bound = {"torch": str(torch.__version__), "processor": f"{platform.machine()}-{instructions}"}
    if device == "cpu":  # An environment variable can lower these, and the layout of four-bit weights follows them.
        bound["vector instructions"] = torch.backends.cpu.get_cpu_capability()
    else:
        bound["GPU architecture"] = "SM {}.{}".format(*torch.cuda.get_device_capability())
    return bound


def load(path: Path, device: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    operators.register()
    # Not `aoti_load_package`, which runs a C++ compiler and imports 150 MiB. Single-threaded, so it can be captured.
    index = torch.cuda.current_device() if device == "cuda" else -1
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index)
    run: Callable[[list[torch.Tensor]], list[torch.Tensor]] = loader.run
    return run
