"""Stillframe in the caller's process. Tokens reach the caller's thread through a queue, as `Engine.stream`'s do."""

import contextlib
import functools
import os
import queue
import time
from collections.abc import Sequence
from typing import cast

from compile.bench.generation.load import drive
from compile.bench.generation.requests import Chat
from compile.bench.generation.results import Measured
from compile.bench.generation.trial import Trial
from compile.bench.meters import Meter, gpu_gauge
from compile.bench.streams import Stream
from runtime.answers.results import Delta
from runtime.generation.generator import Generator
from runtime.inputs.messages import parse_messages
from runtime.responder import Responder


def measure(trial: Trial, started: float) -> Measured:
    with (
        gpu_gauge(trial.package.manifest.device) as free,
        Meter(os.getpid(), free, free()) as meter,
        contextlib.closing(Responder(trial.package.folder)) as responder,
    ):
        return drive(trial, functools.partial(_generate, responder), meter, started)


def _generate(responder: Responder, chats: Sequence[Chat], tokens: int) -> list[Stream]:
    seconds = cast(Generator, responder.loop.workload).seconds
    arrivals: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()

    def hear(stream: Stream, _: Delta) -> None:
        stream.device.append(dict(seconds))
        arrivals.put(stream)

    start = time.perf_counter()
    streams, replies = [Stream(start, device=[dict(seconds)]) for _ in chats], []
    for chat, stream in zip(chats, streams, strict=True):
        messages = parse_messages(chat.messages(lambda frame: {"type": "image", "image": frame}))
        options = responder.options({"max_tokens": tokens, "ignore_eos": True})
        replies.append(responder.chat(messages, options, functools.partial(hear, stream)))
        replies[-1].add_done_callback(lambda _: arrivals.put(None))
    for _ in replies:
        while arrival := arrivals.get():
            arrival.times.append(time.perf_counter())
    for stream, reply in zip(streams, replies, strict=True):
        usage = reply.result().usage
        stream.prompt_tokens, stream.cached_tokens = usage.prompt_tokens, usage.cached_tokens
    return streams
