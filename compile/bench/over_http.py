"""Stillframe as it is deployed: the real server in a process of its own, with this one as its clients."""

import json
import time
from typing import Any

from compile.bench.load import repeat, warm_up
from compile.bench.requests import user_turn
from compile.bench.results import Measured
from compile.bench.server import image_part, post, serve
from compile.bench.soak import soak
from compile.bench.trial import Trial
from compile.children import Children

_QUESTION = "QUESTION?"  # No base64 holds a question mark.


def measure(trial: Trial, children: Children) -> Measured:
    requests = trial.requests
    bodies = [_body_around_question(frame) for frame in requests.frames]
    with serve(trial.package, children) as (client, meter, started):

        def answer(path: str, body: bytes) -> Any:
            with post(client, path, body) as response:
                return json.loads(response.read())

        def ask(n: int) -> dict[str, float]:
            usage = answer("/v1/chat/completions", requests.question().encode().join(bodies[n % len(bodies)]))["usage"]
            requests.check(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
            return {}

        ask(0)
        startup = time.monotonic() - started
        warm_up(ask)
        alone = repeat(ask, trial.duration / 4)
        measured = Measured(startup, alone, repeat(ask, trial.duration, trial.clients), meter.read())
        if trial.soak:
            try:
                measured.soak = soak(trial, lambda body: answer("/v1/decisions", body), meter)
            except Exception as error:  # The figures above still stand.
                measured.notes.append(f"The soak failed. {error}")
    return measured


def _body_around_question(frame: bytes) -> list[bytes]:
    """Built ahead, so that the clients take little of the server's processor."""
    messages = user_turn(image_part(frame), _QUESTION)
    return json.dumps({"messages": messages, "max_tokens": 1}).encode().split(_QUESTION.encode())
