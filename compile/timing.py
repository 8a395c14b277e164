"""Times a function on a device, to choose between kernels."""

import time
from collections.abc import Callable

import torch


def seconds_per_call(run: Callable[[], object], device: str, duration: float = 0.1, calls: int = 4) -> float:
    """The best of many runs, as other work and a cold clock only ever add time. On a GPU, from a CUDA graph."""
    run()
    times: list[float] = []
    if device == "cpu":
        deadline = time.perf_counter() + 10 * duration
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return min(times)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run()
    deadline = time.perf_counter() + duration
    while len(times) < 10 or time.perf_counter() < deadline:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) / 1e3 / calls)
    return min(times)
