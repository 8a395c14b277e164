"""The least time that the request's arithmetic takes at this device's matrix-product rate."""

import time

import torch
from torch.nn import functional

from compile.bench.flops import count_flops, weight_shapes
from compile.bench.results import Floor
from compile.bench.trial import Trial
from compile.hardware import choose_dtype
from runtime.board.rate import LARGE_GPU

_WARM_UP, _PRODUCTS = 3, 10


def measure(trial: Trial) -> Floor:
    manifest, requests = trial.package.manifest, trial.requests
    flops = count_flops(weight_shapes(trial.package), manifest.model.layout, requests.size, requests.text_tokens)
    rate, size = product_rate(manifest.device, manifest.dtype)
    return Floor(flops / 1e12, rate / 1e12, size, 1e3 * flops / rate)


def product_rate(device: str, dtype: str) -> tuple[float, int]:
    """Operations a second, and the side of the matrices that gave it."""
    if device == "cpu":
        size, ramp = 2048, 0.0
        dtype = dtype if dtype == choose_dtype("auto", device) else "float32"  # Kernels widen what it would emulate.
    elif is_large_gpu(device):
        size, ramp = 8192, 0.0  # A long warm-up would hit its power limit, lower the rate, and flatter every engine.
    else:
        size, ramp = 4096, 1.5  # A Jetson's clocks take a second to rise.
    return 2 * size**3 / _seconds_per_product(device, dtype, size, ramp), size


def is_large_gpu(device: str) -> bool:
    return device == "cuda" and torch.cuda.get_device_properties("cuda").multi_processor_count >= LARGE_GPU


def _seconds_per_product(device: str, dtype: str, size: int, ramp: float) -> float:
    # Zeros would draw less power, and keep the clocks higher than a model's data does.
    x, weight = (torch.randn(size, size, device=device, dtype=getattr(torch, dtype)) for _ in range(2))

    def multiply(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            functional.linear(x, weight)
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    multiply(_WARM_UP)
    while ramp > 0:
        ramp -= multiply(_PRODUCTS)
    return multiply(_PRODUCTS) / _PRODUCTS
