"""The least time that a token takes: the bytes that it must read, at this device's rate of reading."""

import time
from collections.abc import Callable

import torch
from torch.nn import functional

from compile.bench.floor import is_large_gpu
from compile.bench.generation.results import Floor
from compile.bench.generation.trial import Trial, cache_specs
from runtime.execution.torch_device import zeros
from runtime.execution.weights import list_weights
from runtime.package.folder import Package

_WIDTH, _BLOCK_ROWS = 4096, 1024
# Far beyond any cache. On a large GPU a pass must also be long beside the start and the end of its kernel.
_BYTES, _LARGE_GPU_BYTES = 1 << 30, 2 << 30
_SECONDS = 1.5  # A Jetson's clocks take a second to rise.
_ROUNDS = 3


def measure(trial: Trial) -> Floor:
    manifest, weights = trial.package.manifest, weight_bytes_read(trial.package)
    length = trial.reference.tokens + trial.new_tokens // 2
    cache = length * sum(spec.nbytes // spec.shape[0] for spec in cache_specs(manifest))
    rates = read_rates(manifest.device, _LARGE_GPU_BYTES if is_large_gpu(manifest.device) else _BYTES)
    best = max(rates, key=rates.__getitem__)
    return Floor(weights, cache, rates[best] / 1e9, best, 1e3 * (weights + cache) / rates[best])


def weight_bytes_read(package: Package) -> int:
    """The text model's, as they are stored. The embedding is read whole only where it is the head too."""
    stored = {tensor.name: tensor.spec.nbytes for tensors in list_weights(package).values() for tensor in tensors}
    unread = "text.embedding" if any(name.startswith("text.head") for name in stored) else ()
    return sum(size for name, size in stored.items() if name.startswith("text.") and not name.startswith(unread))


def read_rates(device: str, size: int) -> dict[str, float]:
    """The best bytes a second of several ways to read an array. A low rate would flatter every engine."""
    gpu = device == "cuda"
    blocks = zeros(size, device).view(torch.float32).view(-1, _BLOCK_ROWS, _WIDTH)  # In memory as the weights' is.
    matrix = blocks.copy_(torch.rand(_BLOCK_ROWS, _WIDTH, device=device)).flatten(0, 1)
    methods: dict[str, Callable[[], object]] = {
        "sum": matrix.sum,
        "sums of rows": lambda: matrix.sum(1),
        "sums of columns": lambda: matrix.sum(0),
        "matrix-vector product": lambda: torch.mv(matrix, matrix[0]),
    }
    if gpu:
        halves = matrix.view(torch.float16)
        methods["16-bit matrix-vector product"] = lambda: functional.linear(halves[:1], halves)
        methods["16-bit product with 8 rows"] = lambda: functional.linear(halves[:8], halves)

    def rate(method: Callable[[], object], passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            method()
        if gpu:
            torch.cuda.synchronize()
        return passes * matrix.nbytes / (time.perf_counter() - start)

    rates, rounds, deadline = dict.fromkeys(methods, 0.0), 0, time.perf_counter() + _SECONDS
    while (rounds := rounds + 1) <= _ROUNDS or time.perf_counter() < deadline:
        rates = {name: max(rates[name], rate(method, 10 if gpu else 1)) for name, method in methods.items()}
    return rates
