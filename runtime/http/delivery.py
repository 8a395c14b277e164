"""Sends generated replies to their client, whole or as server-sent events."""

import abc
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec
from starlette.responses import Response
from starlette.types import Send

from runtime.answers.results import Delta, Reply, Usage
from runtime.http.failures import error_response
from runtime.http.relay import Relay

# The last tells nginx to pass each event on as it comes.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class StreamOptions(msgspec.Struct):
    """Which chunks carry the token counts."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Streaming(msgspec.Struct, kw_only=True):
    """The fields of a request that say how to send its answer."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class Delivery(abc.ABC):
    """What the two completion routes share. Each gives the shape of its own choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, request: Streaming, logprobs: bool) -> None:
        # Not the request itself, whose pictures would then stay in memory as long as the reply runs.
        self.stream = request.stream
        self.logprobs = logprobs
        self._options = request.stream_options
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abc.abstractmethod
    def choice(self, index: int, reply: Reply) -> dict[str, Any]:
        """A whole reply."""

    @abc.abstractmethod
    def chunk_choices(self, index: int, delta: Delta) -> Iterator[dict[str, Any]]:
        """One token, as a choice for each chunk that it takes."""

    async def whole(self, relay: Relay) -> Response:
        """Waits for the replies."""
        _, replies = await relay.take()
        assert replies is not None
        choices = [self.choice(index, reply) for index, reply in enumerate(replies)]
        fields = {**self._header, "object": self.whole_object, "choices": choices, "usage": _usage(relay.usages)}
        return Response(msgspec.json.encode(fields), media_type="application/json")

    async def send_events(self, relay: Relay, send: Send) -> int:
        """Streams the replies, and returns the status to count. A failure before the first token is raised."""
        deltas, replies = await relay.take()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while replies is None:
                await send({"type": "http.response.body", "body": self._events(deltas), "more_body": True})
                deltas, replies = await relay.take()
            usage = self._event([], relay.usages) if self._options.include_usage else b""
            status, last = 200, self._events(deltas) + usage + b"data: [DONE]\n\n"
        except Exception as error:
            failure = error_response(error)
            status, last = failure.status_code, b"data: %s\n\n" % failure.body
        await send({"type": "http.response.body", "body": last})
        return status

    def _events(self, deltas: list[tuple[int, Delta]]) -> bytes:
        return b"".join(
            self._event([choice], [delta.usage] if self._options.continuous_usage_stats else None)
            for index, delta in deltas
            for choice in self.chunk_choices(index, delta)
        )

    def _event(self, choices: list[dict[str, Any]], usages: Sequence[Usage] | None) -> bytes:
        chunk = {**self._header, "object": self.chunk_object, "choices": choices, "usage": usages and _usage(usages)}
        return b"data: %s\n\n" % msgspec.json.encode(chunk)


def _usage(usages: Sequence[Usage]) -> dict[str, Any]:
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }
