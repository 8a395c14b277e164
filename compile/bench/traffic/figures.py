"""Sums up a run by vLLM's definitions, and judges whether its rate was held."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from compile.bench.results import Memory
from compile.bench.traffic.client import Exchange, Sent
from compile.bench.traffic.inside import Reading, look_inside
from compile.bench.traffic.results import Run, Spread, Verdict
from compile.bench.traffic.trial import Offer, Trial
from runtime.errors import StillframeError

# Chance alone moves a queue by a few requests. Beyond that, growth is a share of the arrivals meanwhile.
_CHANCE_REQUESTS, _GROWTH = 2, 0.01
_LATE_MS, _BUSY_CLIENT = 50, 0.8


def summarise(
    trial: Trial, offer: Offer, start: float, sent: Sequence[Sent], readings: Sequence[Reading], memory: list[Memory]
) -> Run:
    exchanges, duration = [exchange for part in sent for exchange in part.exchanges], offer.seconds
    failures = Counter(filter(None, (find_fault(exchange, offer, trial.new_tokens) for exchange in exchanges)))
    refused = [exchange for exchange in exchanges if exchange.status == 429 and not exchange.error]
    streams = [e.stream for e in exchanges if e.status == 200 and not find_fault(e, offer, trial.new_tokens)]
    tokens = np.array([stream.times for stream in streams]).reshape(-1, trial.new_tokens) - start  # [replies, tokens]
    begun = np.array([stream.start for stream in streams]) - start
    first, whole, gaps = tokens[:, 0] - begun, tokens[:, -1] - begun, np.diff(tokens)

    # The server is as full as it will get once a reply's time has passed, and empties after the last arrival.
    ramp = min(duration / 2, float(np.percentile(whole, 99))) if streams else 0.0
    # Tokens are counted, as replies that began together end together, on one side of the window's edge.
    flow = int(((ramp <= tokens) & (tokens < duration)).sum()) / (duration - ramp)
    span = max(exchange.end for exchange in exchanges) - min(exchange.stream.start for exchange in exchanges)
    edges = np.linspace(0, duration, 5)[:, None]
    overlaps = np.minimum(tokens[:, 0], edges[1:]) - np.maximum(begun, edges[:-1])
    waiting = (overlaps.clip(0).sum(1) / (duration / 4)).tolist()
    growing = waiting[3] - waiting[1] > _CHANCE_REQUESTS + _GROWTH * len(exchanges) / 2
    late, busy = _spread([e.stream.start - e.due for e in exchanges]), max(part.busy for part in sent)
    assert late is not None
    return Run(
        image=offer.size,
        image_tokens=offer.prompts.image_tokens,
        rate=offer.rate,
        seconds=duration,
        offered=len(exchanges),
        accepted=len(streams),
        refused=len(refused),
        failed=failures.total(),
        failures=dict(failures.most_common(5)),
        held=len(streams) == len(exchanges) and not growing,
        window=(ramp, duration),
        steady_offered_per_second=sum(e.due - start >= ramp for e in exchanges) / (duration - ramp),
        steady_requests_per_second=flow / trial.new_tokens,
        steady_tokens_per_second=flow,
        requests_per_second=len(streams) / span,
        tokens_per_second=tokens.size / span,
        first_token=_spread(first),
        per_token=_spread(gaps.mean(1)) if gaps.size else None,
        inter_token=_spread(gaps),
        whole_reply=_spread(whole),
        refusal=_spread([exchange.end - exchange.stream.start for exchange in refused]),
        waiting=waiting,
        sent_late=late,
        client_busy=busy,
        client_limited=late.p99 > _LATE_MS or busy > _BUSY_CLIENT,
        inside=look_inside(readings, (start + ramp, start + duration), flow / trial.new_tokens),
        memory=memory,
    )


def find_fault(exchange: Exchange, offer: Offer, new_tokens: int) -> str | None:
    """A reply that took other work than was asked for has failed too."""
    if exchange.error or exchange.status == 429:
        return exchange.error
    if (count := len(exchange.stream.times)) != new_tokens:
        return f"A reply had {count} tokens, and not {new_tokens}."
    try:
        offer.prompts.check(exchange.stream.prompt_tokens, exchange.stream.cached_tokens)
    except StillframeError as error:
        return str(error)
    return None


def judge(runs: Sequence[Run]) -> list[Verdict]:
    verdicts = []
    for image in dict.fromkeys(run.image for run in runs):
        rising = sorted((run for run in runs if run.image == image), key=lambda run: run.rate)
        held = max((run.rate for run in rising if run.held), default=None)
        lost = next((run for run in rising if not run.held), None)
        peak = max(run.steady_requests_per_second for run in rising)
        verdicts.append(Verdict(image, held, lost.rate if lost else None, (lost or rising[-1]).inside.busiest, peak))
    return verdicts


def _spread(seconds: Sequence[float] | np.ndarray) -> Spread | None:
    ms = 1e3 * np.ravel(seconds)
    return Spread(float(ms.mean()), *np.percentile(ms, [50, 99, 100]).tolist()) if ms.size else None
