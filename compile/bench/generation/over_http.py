"""Stillframe as it is deployed: replies streamed from the real server, to a thread each."""

import functools
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx

from compile.bench.generation.load import drive
from compile.bench.generation.requests import Chat
from compile.bench.generation.results import Measured
from compile.bench.generation.trial import Trial
from compile.bench.server import image_part, post, serve
from compile.bench.streams import STREAMED, Stream
from compile.children import Children


def measure(trial: Trial, children: Children) -> Measured:
    trial = replace(trial, batches=sorted({1, trial.batches[-1]}))
    with serve(trial.package, children) as (client, meter, started), ThreadPoolExecutor(trial.batches[-1]) as pool:

        def generate(chats: Sequence[Chat], tokens: int) -> list[Stream]:
            bodies = [json.dumps({"messages": c.messages(image_part), "max_tokens": tokens, **STREAMED}) for c in chats]
            return list(pool.map(functools.partial(_stream, client), map(str.encode, bodies)))

        return drive(trial, generate, meter, started)


def _stream(client: httpx.Client, body: bytes) -> Stream:
    stream = Stream(time.perf_counter())
    with post(client, "/v1/chat/completions", body) as response:
        # Parsed afterwards, so that the clients keep up with the server.
        pieces = [(time.perf_counter(), piece) for piece in response.iter_bytes()]
    for moment, piece in pieces:
        stream.read(moment, piece)
    return stream
