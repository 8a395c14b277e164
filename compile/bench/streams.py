"""Reads a streamed reply, and keeps the moment at which each token came."""

from dataclasses import dataclass, field

import msgspec

from runtime.errors import StillframeError

STREAMED = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Stream:
    """One reply, as its caller saw it."""

    start: float
    times: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    device: list[dict[str, float]] = field(default_factory=list)
    """The device's seconds so far by kind of program, at the start and at each token, if the engine tells."""
    _rest: bytes = b""

    def device_seconds(self, since: int, until: int) -> dict[str, float]:
        """Between the moments at which the reply had so many tokens."""
        before, after = (self.device[since], self.device[until]) if self.device else ({}, {})
        return {kind: spent for kind, total in after.items() if (spent := total - before.get(kind, 0))}

    def read(self, moment: float, piece: bytes) -> None:
        """Takes the next bytes of the server's events, cut anywhere."""
        *events, self._rest = (self._rest + piece).split(b"\n\n")
        for chunk in (msgspec.json.decode(event[6:]) for event in events if event.startswith(b"data: {")):
            if "error" in chunk:
                raise StillframeError(f"The server failed in a reply: {chunk['error']['message']}")
            self.times += [moment for choice in chunk["choices"] if choice["delta"]]
            if usage := chunk.get("usage"):
                self.prompt_tokens = usage["prompt_tokens"]
                self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
