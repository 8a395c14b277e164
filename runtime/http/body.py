"""Reads a request's body, and checks its JSON against the fields of a route."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from runtime.errors import InputError

MAX_BODY_BYTES = 64 * 2**20
LARGE_BODY_BYTES = 4 * 2**20
MAX_LARGE_BODIES = 3
MAX_SILENCE_SECONDS = 30

_Fields = TypeVar("_Fields", bound=msgspec.Struct)


class BodyReader:
    """Holds few large bodies at a time. The others wait in their sockets, where they cost no memory of ours."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MAX_LARGE_BODIES)

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The whole body. One that is too large is refused from its stated length, or else as it passes the limit."""
        stated = int(request.headers.get("content-length", 0))
        _check_size(stated)
        body, chunks, large = bytearray(), request.stream(), False
        async with contextlib.AsyncExitStack() as turn:
            while (chunk := await _next_chunk(chunks)) is not None:
                body += chunk
                _check_size(len(body))
                if not large and max(stated, len(body)) > LARGE_BODY_BYTES:
                    large = True
                    await turn.enter_async_context(self._turns)
            yield body


def decode_object(body: bytearray) -> dict[str, Any]:
    """The body's keys, without those set to null: clients send null to ask for the default."""
    try:
        decoded = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The body is not valid JSON ({error}). Send one JSON object, in UTF-8.") from None
    except RecursionError:
        raise InputError("The body's JSON is nested too deeply. Flatten it.") from None
    if not isinstance(decoded, dict):
        raise InputError("The body must be a JSON object, such as {...}, not a list or a single value.")
    return {key: value for key, value in decoded.items() if value is not None}


def convert(keys: dict[str, Any], fields: type[_Fields]) -> _Fields:
    """Checks the keys that `fields` declares, and ignores the others."""
    try:
        return msgspec.convert(keys, fields, str_keys=True)
    except msgspec.ValidationError as error:
        # msgspec gives the place only in its message: "Expected `int`, got `str` - at `$.seed`".
        place = re.search(r"`\$\.([^`]*?)(\[\.\.\.\])?`$", str(error))
        missing = re.match(r"Object missing required field `(\w+)`", str(error))
        param = ".".join(match[1] for match in (place, missing) if match) or None
        cause = "It is required" if missing else str(error).partition(" - at `")[0]
        raise InputError(f"{param or 'The body'} is not valid. {cause}.", param) from None


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes | None:
    try:
        return await asyncio.wait_for(anext(chunks), MAX_SILENCE_SECONDS)
    except StopAsyncIteration:
        return None
    except asyncio.TimeoutError:  # A camera that lost its network would otherwise keep its turn for ever.
        message = f"The body stopped arriving for {MAX_SILENCE_SECONDS} s. Send the request again."
        raise HTTPException(408, message, {"connection": "close"}) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is above the limit of {MAX_BODY_BYTES >> 20} MiB. Send smaller files.")
