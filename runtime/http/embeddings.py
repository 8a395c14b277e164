"""`POST /v1/embeddings`, with vLLM's `messages`, and llama.cpp's `POST /embeddings`, which Frigate calls."""

import asyncio
import base64
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from starlette.responses import Response

from runtime.errors import InputError
from runtime.frontend.embeddings import Embeddings, Input, check_dimensions, embed
from runtime.frontend.frontend import Frontend
from runtime.frontend.messages import Fetch, Part, check_counts, parse_messages
from runtime.frontend.results import Usage
from runtime.http.body import convert, decode_object
from runtime.http.options import refuse_unsupported
from runtime.http.replies import Relay
from runtime.media.pictures import read_data_url
from runtime.media.processor import Media

MAX_INPUTS = 2048
MEDIA_MARKER = "<__media__>"

# Options of vLLM and llama.cpp that would change a vector, each with the values at which it does not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "truncate_prompt_tokens": (),
    "normalize": (True,),
    "use_activation": (True,),
    "embd_normalize": (2,),
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "media_io_kwargs": ({},),
}
_LARGE_REPLY = 2**16  # Numbers. More are written on another thread, which keeps the event loop free.
# What a request holds for each number: in FP32 in its job's part and in the whole, and encoded in its row and the body.
_NUMBER_BYTES = {"float": 2 * 4 + 2 * 22, "base64": 2 * 4 + 2 * 6}


class _Options(msgspec.Struct, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    instruction: str | None = None
    mm_processor_kwargs: dict[str, Any] = {}


class _Request(_Options):
    input: str | list[Any] | None = None
    messages: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class _Content(msgspec.Struct):
    prompt_string: str
    multimodal_data: list[str] = []


class _LlamaRequest(_Options):
    content: str | _Content | list[str | _Content]


@dataclass
class Vectors:
    """The response, once the core has finished. Its worker is free meanwhile, so many requests can share a step."""

    embeddings: Embeddings
    encoding: str
    shape: Callable[[list[Any], int], object]
    """Makes the body, of the encoded vectors and the count of tokens."""

    async def send(self, relay: Relay) -> None:
        exchange, tokens = relay.exchange, self.embeddings.prompt_tokens
        exchange.cleanup.callback(self.embeddings.cancel)
        for part in self.embeddings.parts:
            if not part.done():
                await asyncio.wrap_future(part)
            part.result()
        vectors = self.embeddings.result()
        exchange.usages.append(Usage(tokens, 0, 0))
        exchange.first_token_at = time.monotonic()
        large = vectors.size > _LARGE_REPLY
        body = await asyncio.to_thread(self._encode, vectors) if large else self._encode(vectors)
        await exchange.respond(Response(body, media_type="application/json"))

    def _encode(self, vectors: np.ndarray) -> bytes:
        """A row at a time, as Python's floats would take eight times the memory, and hold the GIL throughout."""
        if self.encoding == "base64":
            rows: list[Any] = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors]
        else:
            rows = [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in vectors]
        return msgspec.json.encode(self.shape(rows, self.embeddings.prompt_tokens))


def create_embeddings(frontend: Frontend, body: bytearray, fetch: Fetch | None, relay: Relay) -> Vectors:
    """It blocks while it prepares the inputs, so it belongs on a worker thread."""
    keys = decode_object(body)
    request = convert(keys, _Request)
    if (request.input is None) == (request.messages is None):
        raise InputError(
            "Give either input, with a text or a list of them, or messages, which may hold pictures.", "input"
        )
    inputs = _texts(request) if request.messages is None else _conversations(request.messages, request, fetch)

    def shape(rows: list[Any], tokens: int) -> object:
        data = [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": frontend.name, "usage": usage}

    return Vectors(_start(frontend, inputs, request, keys, relay), request.encoding_format, shape)


def create_llama_embeddings(frontend: Frontend, body: bytearray, fetch: Fetch | None, relay: Relay) -> Vectors:
    """OpenAI's clients call this path too, when their base URL lacks /v1, and get OpenAI's reply."""
    if "content" not in (keys := decode_object(body)):
        return create_embeddings(frontend, body, fetch, relay)
    request = convert(keys, _LlamaRequest)
    inputs = [
        Input(_parts(item, param), request.instruction, param) for item, param in _listed(request.content, "content")
    ]

    def shape(rows: list[Any], _: int) -> object:
        return [{"index": n, "embedding": [row]} for n, row in enumerate(rows)]

    return Vectors(_start(frontend, inputs, request, keys, relay), request.encoding_format, shape)


def llama_properties(frontend: Frontend) -> dict[str, Any]:
    """The part of llama.cpp's `GET /props` that Frigate reads."""
    return {
        "default_generation_settings": {"n_ctx": frontend.prompter.limit.max_model_len},
        "modalities": {"vision": bool(frontend.prompter.processor.placeholders), "audio": False},
        "media_marker": MEDIA_MARKER,
    }


def _start(
    frontend: Frontend, inputs: Sequence[Input], options: _Options, keys: Mapping[str, Any], relay: Relay
) -> Embeddings:
    refuse_unsupported(keys, _UNSUPPORTED)
    ticket, dimensions = relay.exchange.ticket, check_dimensions(frontend.manifest, options.dimensions)
    texts = sum(each.is_text for each in inputs)
    ticket.expect_list(texts, len(inputs) - texts)
    ticket.hold(len(inputs) * dimensions * _NUMBER_BYTES[options.encoding_format])
    return embed(frontend, inputs, dimensions, ticket, options.mm_processor_kwargs)


def _listed(given: Any, param: str) -> list[tuple[Any, str]]:
    """One input or a list of them, each with its place."""
    if not isinstance(given, list):
        return [(given, param)]
    if not 1 <= len(given) <= MAX_INPUTS:
        raise InputError(f"{param} takes 1 to {MAX_INPUTS:,} inputs, not {len(given):,}.", param)
    return [(item, f"{param}[{n}]") for n, item in enumerate(given)]


def _texts(request: _Request) -> list[Input]:
    listed = _listed(request.input, "input")
    for text, param in listed:
        if not isinstance(text, str):
            # LangChain sends the ids of OpenAI's vocabulary, which this model would read as other words.
            raise InputError(
                f"{param} must be text. Token ids are not taken: in LangChain, set check_embedding_ctx_length=False. "
                "Pictures go in messages.",
                param,
            )
    return [Input((text,), request.instruction, param) for text, param in listed]


def _conversations(given: list[Any], request: _Request, fetch: Fetch | None) -> list[Input]:
    """One conversation, or a list of them."""
    listed = _listed(given, "messages") if given and isinstance(given[0], list) else [(given, "messages")]
    check_counts([message for messages, _ in listed if isinstance(messages, list) for message in messages], "messages")
    inputs = []
    for conversation, param in listed:
        messages = parse_messages(conversation, param, fetch)
        # vLLM's own example opens the assistant's turn in this way, which gives the same prompt.
        if opened := messages[-1].role == "assistant" and not any(messages[-1].parts):
            messages.pop()
        if [message.role for message in messages] not in (["user"], ["system", "user"]):
            raise InputError(f"{param} must be one user message, after an optional system message.", param)
        if request.continue_final_message and not opened:
            cause = "continue_final_message needs an empty assistant message at the end. Leave it out."
            raise InputError(cause, "continue_final_message")
        if request.add_generation_prompt is False and not opened:
            cause = "The model's own prompt ends with the assistant's turn. Leave add_generation_prompt out."
            raise InputError(cause, "add_generation_prompt")
        instruction = request.instruction
        if len(messages) > 1:
            if instruction is not None:
                raise InputError("A system message is the instruction. Give one of the two.", "instruction")
            instruction = "".join(part for part in messages[0].parts if isinstance(part, str))
        inputs.append(Input(messages[-1].parts, instruction, param))
    return inputs


def _parts(item: str | _Content, param: str) -> tuple[Part, ...]:
    """A picture takes the place of each marker. Blanks around markers go, to leave the model's own prompt."""
    if isinstance(item, str) or not item.multimodal_data:
        return (item if isinstance(item, str) else item.prompt_string,)
    texts, param = item.prompt_string.split(MEDIA_MARKER), f"{param}.multimodal_data"
    if len(texts) - 1 != len(item.multimodal_data):
        cause = f"{param} has {len(item.multimodal_data)} pictures, and prompt_string has {len(texts) - 1}"
        raise InputError(f"{cause} of {MEDIA_MARKER}. Give one marker for each.", param)
    try:
        files = [read_data_url(f"data:;base64,{data}") for data in item.multimodal_data]
    except InputError as error:
        raise InputError(str(error), param) from None
    pictures = [Media("image", file, f"{param}[{n}]") for n, file in enumerate(files)]
    pairs = itertools.zip_longest((text if text.strip() else None for text in texts), pictures)
    return tuple(part for pair in pairs for part in pair if part)
