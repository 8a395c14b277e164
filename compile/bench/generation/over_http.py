"""Stillframe as it is deployed: replies streamed from the real server, to a thread each."""

import functools
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx

from compile.bench.generation.load import Stream, drive
from compile.bench.generation.requests import Chat
from compile.bench.generation.results import Measured
from compile.bench.generation.trial import Trial
from compile.bench.server import image_part, post, serve
from compile.children import Children
from runtime.errors import StillframeError

_OPTIONS = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


def measure(trial: Trial, children: Children) -> Measured:
    trial = replace(trial, batches=sorted({1, trial.batches[-1]}))
    with serve(trial.package, children) as (client, meter, started), ThreadPoolExecutor(trial.batches[-1]) as pool:

        def generate(chats: Sequence[Chat], tokens: int) -> list[Stream]:
            bodies = [json.dumps({"messages": c.messages(image_part), "max_tokens": tokens, **_OPTIONS}) for c in chats]
            return list(pool.map(functools.partial(_stream, client), map(str.encode, bodies)))

        return drive(trial, generate, meter, started)


def _stream(client: httpx.Client, body: bytes) -> Stream:
    stream = Stream(time.perf_counter())
    with post(client, "/v1/chat/completions", body) as response:
        # Parsed afterwards, so that the clients keep up with the server.
        pieces = [(time.perf_counter(), piece) for piece in response.iter_bytes()]
    rest = b""
    for moment, piece in pieces:
        *events, rest = (rest + piece).split(b"\n\n")
        for chunk in (json.loads(event.removeprefix(b"data: ")) for event in events if event.startswith(b"data: {")):
            if "error" in chunk:
                raise StillframeError(f"The server failed in a reply: {chunk['error']['message']}")
            stream.times += [moment for choice in chunk["choices"] if choice["delta"]]
            if usage := chunk.get("usage"):
                stream.prompt_tokens = usage["prompt_tokens"]
                stream.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return stream
