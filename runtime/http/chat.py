"""`POST /v1/chat/completions`: the model's next turn in a conversation."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from runtime.errors import InputError
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import Fetch, parse_messages
from runtime.frontend.results import Delta, Reply, Token, call_fields
from runtime.http.body import convert, decode_object
from runtime.http.options import read_options
from runtime.http.replies import Delivery, Relay, Streaming

# The runtime cannot read the compiler's config, so a test holds these two to it.
_SCORE_ONLY = re.compile(r"\+*((workload|output|shapes\.text_tokens|shapes\.cameras)=|language\.backend=\W?tensorrt)")
_DEFAULT_CONTEXT = 4096


class _Request(Streaming):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] | None = None


def complete_chat(frontend: Frontend, body: bytearray, fetch: Fetch | None, relay: Relay) -> Delivery:
    """Prepares and submits one request. It blocks while it decodes, so it belongs on a worker thread."""
    keys = decode_object(body)
    request = convert(keys, _Request)
    if request.top_logprobs and not request.logprobs:
        raise InputError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
    template = request.chat_template_kwargs
    if keys.get("reasoning_effort") == "none":
        template = {"enable_thinking": False, **(template or {})}
    options = read_options(frontend, keys, top_logprobs=request.top_logprobs, chat_template_kwargs=template)
    messages = parse_messages(request.messages, fetch=fetch)
    relay.submit(functools.partial(frontend.chat, messages, options), request.stream, options.sampling.n)
    if not (frontend.manifest.generates or request.logprobs or options.max_tokens == 1):
        command = _chat_command(frontend.manifest.command, frontend.prompter.processor.max_tokens)
        frontend.warn_once(
            f"A client asked for a whole reply, and this score package gives one token. Build one that chats: {command}"
        )
    return _Chat(frontend.name, request, request.logprobs)


def _chat_command(command: str, picture_tokens: int) -> str:
    """A score package's own command, less what `chat` would refuse. Its folder is not built over."""
    kept = [word for word in shlex.split(command) if not _SCORE_ONLY.match(word)]
    context = -(-picture_tokens // 1024) * 1024 + 1024
    larger = [f"shapes.context={context}"] * (context > _DEFAULT_CONTEXT)
    return shlex.join([*kept, "workload=chat", *larger, "output=artifacts/chat"])


class _Chat(Delivery):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, request: Streaming, logprobs: bool) -> None:
        super().__init__(model, request, logprobs)
        self._calls_sent: Counter[int] = Counter()

    def choice(self, index: int, reply: Reply) -> dict[str, Any]:
        message = reply.message | {"refusal": None, **_thinking(reply.reasoning or None)}
        logprobs = _logprobs(reply.tokens) if self.logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def chunk_choices(self, index: int, delta: Delta) -> Iterator[dict[str, Any]]:
        added: dict[str, Any] = {"content": delta.text}
        # The role goes with the first token: load testers stop their first-token clock at any chunk with choices.
        if delta.usage.completion_tokens == 1:
            added["role"] = "assistant"
        if delta.reasoning:
            added |= _thinking(delta.reasoning)
        for call in delta.tool_calls:
            added["tool_calls"] = [{"index": self._calls_sent[index], **call_fields(call)}]
            self._calls_sent[index] += 1
        logprobs = _logprobs([delta.token]) if self.logprobs else None
        yield {"index": index, "delta": added, "logprobs": logprobs, "finish_reason": None}
        if delta.finish_reason:
            yield {"index": index, "delta": {}, "logprobs": None, "finish_reason": delta.finish_reason}


def _thinking(text: str | None) -> dict[str, str | None]:
    """vLLM renamed the first field to the second, and some clients read only one."""
    return {"reasoning_content": text, "reasoning": text}


def _logprobs(tokens: Sequence[Token]) -> dict[str, Any]:
    def describe(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}

    content = [describe(token) | {"top_logprobs": list(map(describe, token.top_logprobs))} for token in tokens]
    return {"content": content, "refusal": None}
