"""Chooses among a GPU's kernels by timing them on random values. Zeros would draw less power, and run faster."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # Private API: torch 2.8 to 2.14.

from compile.backends.attention import Paged
from compile.backends.products import Product
from compile.config.buckets import SOME_ROWS, TOKENS_PER_SEQUENCE
from compile.config.hardware import seconds_per_call
from compile.graph.blocks import Attention
from compile.graph.operators import Step
from runtime.package import columns as at

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Another library costs the server memory and start-up time, so its attention must be this much faster.
LIBRARY_MARGIN = 1.1
_MAX_COPIES, _FINALISTS = 48, 8
_TYPICAL_CONTEXT = 1024


class Ranking(NamedTuple):
    """The kernels that can make a call, by name and fastest first."""

    call: Product | Paged
    kernels: dict[str, Callable[[Any], Any]]
    failures: str = ""

    @property
    def kernel(self) -> Callable[[Any], Any]:
        return next(iter(self.kernels.values()))

    @property
    def remark(self) -> str:
        return f"{self.call.title()}: {next(iter(self.kernels))}{self.failures}"

    def keeping(self, *names: str) -> "Ranking":
        """Only these kernels, in this order."""
        return self._replace(kernels={name: self.kernels[name] for name in names})


def rank(kernels: Mapping[str, Callable[[Any], Any]], lengths: Sequence[Product | Paged]) -> Ranking:
    """By their total time for `lengths`, which is one call at several lengths, on meta tensors."""
    if len(kernels) == 1:
        return Ranking(lengths[0], dict(kernels))
    copies = _count_copies(lengths[:1])
    trials = _trials(lengths, copies)

    def seconds(kernel: Callable[[Any], Any], trial: Iterator[Product | Paged]) -> float:
        # Many rows take long enough to hide a launch, and to make L2 matter little.
        calls = max(copies, 4) if len(next(trial)[0]) <= SOME_ROWS else 0
        return seconds_per_call(lambda: kernel(next(trial)), "cuda", 0.02, calls)

    times, failures = _times(kernels, lambda kernel: sum(seconds(kernel, trial) for trial in trials))
    return Ranking(lengths[0], dict(kernels), failures).keeping(*sorted(times, key=times.__getitem__))


def rank_in_chain(rankings: list[Ranking]) -> list[Ranking]:
    """Kernels that overlap speed or slow their neighbours. So each call's best few are timed again among the others."""
    if len(rankings) < 2 or all(len(ranking.kernels) == 1 for ranking in rankings):
        return rankings
    copies = _count_copies([ranking.call for ranking in rankings])
    trials = [_trials([ranking.call], copies)[0] for ranking in rankings]

    def seconds(chain: list[Ranking]) -> float:
        def run() -> None:
            for ranking, trial in zip(chain, trials, strict=True):
                ranking.kernel(next(trial))

        return seconds_per_call(run, "cuda", 0.01, max(copies, 8))

    chain = rankings
    for n, ranking in [*enumerate(rankings)] * 2:
        finalists = itertools.islice(ranking.kernels, _FINALISTS)
        chain = min(([*chain[:n], ranking.keeping(name), *chain[n + 1 :]] for name in finalists), key=seconds)
    return chain


def fastest_attention(kernels: dict[str, Kernel], shape: Attention, dtype: torch.dtype) -> tuple[Kernel, str]:
    """With a remark on how each did."""
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    length = max(shape.sequence, shape.tokens)
    qkv = torch.randn(shape.pictures, length, sum(heads), shape.head_dim, dtype=dtype, device="cuda")
    q, k, v = qkv.squeeze(0).split(heads, -2)
    q, everything = q[..., : shape.tokens, :, :], torch.full((length,), length, dtype=torch.int32, device="cuda")
    prefix = torch.randn(shape.prefix, *k.shape[-2:], dtype=dtype, device="cuda")
    mask = [everything[:1] * 0 + shape.prefix // 2, everything, prefix, prefix] if shape.causal else [everything[:1]]
    indexed = {}
    if shape.causal and shape.sequence:
        mask, indexed = [everything], {"indices": torch.linspace(0, length - 1, shape.tokens, device="cuda").int()}

    arguments = (q, k, v, mask * shape.masked, shape.causal)
    times, failures = _times(
        kernels, lambda kernel: seconds_per_call(functools.partial(kernel, *arguments, **indexed), "cuda")
    )
    ranked = sorted(times, key=lambda name: times[name] * (1 if name.startswith("Triton") else LIBRARY_MARGIN))
    remark = "attention: " + "; ".join(f"{name} {times[name] * 1e6:.0f} µs" for name in ranked)
    return kernels[ranked[0]], remark + failures


def _count_copies(calls: Sequence[Product | Paged]) -> int:
    """Weights take turns with so many copies, as in a real model no layer finds its own in L2."""
    size = sum(call.matrix.weight.nbytes for call in calls if isinstance(call, Product))
    return min(_MAX_COPIES, 2 * torch.cuda.get_device_properties("cuda").L2_cache_size // size + 1) if size else 1


def _trials(lengths: Sequence[Product | Paged], copies: int) -> list[Iterator[Product | Paged]]:
    """For each length, endless calls on random values."""
    shared: list[dict[str, Any]]
    if isinstance(first := lengths[0], Paged):
        shared = [{"cache": _random(first.cache)}]
    else:
        shared = [{"matrix": tree_map_only(Tensor, _random, first.matrix)} for _ in range(copies)]
    trials: list[Iterator[Product | Paged]] = []
    for call in lengths:
        busy = call._replace(step=_busy_step(call)) if isinstance(call, Paged) else call
        filled = tree_map_only(Tensor, _random, busy._replace(**shared[0]))
        trials.append(itertools.cycle([filled._replace(**each) for each in shared]))
    return trials


def _busy_step(call: Paged) -> Step:
    """In a step of prefill, some sequences are decoding, and two prompts share the other tokens."""
    size, (batch, width) = len(call.qkv), call.step.sequences.shape
    singles = size - 1 if call.decode else min(max(batch - 2, 0), size // TOKENS_PER_SEQUENCE)
    counts = torch.tensor([*[1] * singles, *map(len, torch.arange(size - singles).chunk(min(2, batch)))])
    sequences = torch.zeros(batch, width, dtype=torch.int32)
    sequences[:, at.START], own = size, sequences[: len(counts)]
    own[:, at.START], own[:, at.COUNT] = counts.cumsum(0) - counts, counts
    own[:, at.LENGTH] = counts.where(counts > 1, _TYPICAL_CONTEXT).clamp(max=(width - at.PAGES) * at.PAGE)
    own[:, at.PAGES :].random_(len(call.cache) // at.PAGE)
    tokens = torch.full(call.step.tokens.shape, -1, dtype=torch.int32)  # None has a slot, so the cache stays as it is.
    return Step(tokens.cuda(), sequences.cuda())


def _times(kernels: Mapping[str, Kernel], seconds: Callable[[Kernel], float]) -> tuple[dict[str, float], str]:
    """The times of those that run, and a remark on any others."""
    times, errors = {}, []
    for name, kernel in kernels.items():
        try:
            times[name] = seconds(kernel)
        except Exception as error:  # Too much shared memory, or a tile, GPU or size that Triton or a library refuses.
            errors.append(f"{name}: {error!r:.200}")
    if not times:
        raise RuntimeError(f"no kernel runs on this GPU. The last was {errors[-1]}")
    return times, f" ({len(errors)} of {len(kernels)} failed, first {errors[0]})" if errors else ""


def _random(like: Tensor) -> Tensor:
    if not like.is_meta:
        return like
    tensor = torch.empty_like(like, device="cuda")
    if like.element_size() == 1:  # No such byte is a NaN in FP8.
        return tensor.view(torch.uint8).random_(120).view(like.dtype)
    if like.is_floating_point():
        return tensor.normal_(std=0.05)
    return tensor.view(torch.float32).normal_(std=0.001).view(like.dtype)  # An integer group's scale and zero point.
