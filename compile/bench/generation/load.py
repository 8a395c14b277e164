"""Puts any engine through the same replies, and sums up the times at which their tokens came."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from compile.bench.generation.requests import Chat, Prompts
from compile.bench.generation.results import Measured, Pace, Wait
from compile.bench.generation.trial import Trial
from compile.bench.meters import Meter
from compile.bench.streams import Stream
from runtime.errors import StillframeError

_FEWEST = 3
_WARM_UPS, _WARM_UP_TOKENS = 2, 4


Generate = Callable[[Sequence[Chat], int], list[Stream]]
"""Asks for so many tokens in reply to each chat, all at once."""


class NoOverlapError(StillframeError):
    """One reply of a batch was over before another had begun."""


def drive(trial: Trial, generate: Generate, meter: Meter, started: float, follows_up: bool = True) -> Measured:
    """`started` is `time.monotonic()` just before the engine's process was."""
    reference, duration = trial.reference, trial.duration

    def ask(prompts: Prompts, chats: Sequence[Chat], tokens: int) -> list[Stream]:
        streams = generate(chats, tokens)
        for stream in streams:
            prompts.check(stream.prompt_tokens, stream.cached_tokens)
            if len(stream.times) != tokens:
                raise StillframeError(f"A reply had {len(stream.times)} tokens, and {tokens} were asked for.")
        return streams

    def pace(prompts: Prompts, batch: int, seconds: float) -> Pace:
        rounds = [ask(prompts, [prompts.new() for _ in range(batch)], trial.new_tokens) for _ in _during(seconds, 1)]
        return summarise_pace(rounds)

    ask(reference, [reference.new()], 1)
    startup = time.monotonic() - started
    for _ in range(_WARM_UPS):
        ask(reference, [reference.new()], min(_WARM_UP_TOKENS, trial.new_tokens))
    gc.collect()
    gc.freeze()  # As the server does.

    firsts, seconds = [], []
    for _ in _during(duration / 4, _FEWEST):
        firsts += ask(reference, [chat := reference.new()], 1)
        if follows_up:
            seconds += generate([reference.follow(chat)], 1)
    alone, batches, notes = pace(reference, 1, duration / 4), [], []
    for batch in trial.batches if len(trial.batches) > 1 else ():
        try:
            known = batch == 1 and trial.batched is reference
            batches.append(alone if known else pace(trial.batched, batch, duration / 2 / len(trial.batches)))
        except NoOverlapError as error:
            notes.append(str(error))
    follow_up = summarise_wait(seconds) if seconds else None
    return Measured(startup, summarise_wait(firsts), follow_up, alone, batches, meter.read(), notes)


def summarise_wait(streams: Sequence[Stream]) -> Wait:
    p50, p99 = np.percentile([1e3 * (stream.times[0] - stream.start) for stream in streams], [50, 99]).tolist()
    return Wait(
        requests=len(streams),
        p50_ms=p50,
        p99_ms=p99,
        prompt_tokens=statistics.median_low(stream.prompt_tokens for stream in streams),
        cached_tokens=statistics.median_low(stream.cached_tokens for stream in streams),
        device_ms=_median_ms([stream.device_seconds(0, 1) for stream in streams]),
    )


def summarise_pace(rounds: Sequence[Sequence[Stream]]) -> Pace:
    """A round counts from the last of its first tokens to the first of its last."""
    batch, wall, device = len(rounds[0]), [], []
    for streams in rounds:
        begin, end = max(stream.times[0] for stream in streams), min(stream.times[-1] for stream in streams)
        for stream in streams:
            within = [n for n, moment in enumerate(stream.times) if begin <= moment <= end]
            if within and (seconds := stream.times[within[-1]] - stream.times[within[0]]):
                steps, spent = len(within) - 1, stream.device_seconds(within[0] + 1, within[-1] + 1)
                wall.append(seconds / steps)
                device.append({kind: total / steps for kind, total in spent.items()})
    if not wall:
        raise NoOverlapError(f"Batch {batch} was not measured, as its replies ended too soon. Raise --new-tokens.")
    step, first = statistics.median(wall), summarise_wait([stream for streams in rounds for stream in streams])
    return Pace(batch, len(rounds), len(rounds[0][0].times), 1e3 * step, batch / step, _median_ms(device), first)


def _median_ms(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    kinds = dict.fromkeys(kind for sample in samples for kind in sample)
    medians = {kind: 1e3 * statistics.median(sample.get(kind, 0) for sample in samples) for kind in kinds}
    return {kind: ms for kind, ms in medians.items() if ms}


def _during(seconds: float, fewest: int) -> Iterator[None]:
    deadline = time.perf_counter() + seconds
    while (fewest := fewest - 1) >= 0 or time.perf_counter() < deadline:
        yield
