"""Turns every failure into OpenAI's error object."""

import logging
from collections.abc import Mapping
from concurrent.futures import CancelledError

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from runtime.errors import InputError, NumericError, StillframeError

_log = logging.getLogger(__name__)


class Refusal(HTTPException):
    """A request that the server will not take on. `reason` is its label in the metrics and the log."""

    def __init__(self, status: int, reason: str, message: str, headers: dict[str, str]) -> None:
        super().__init__(status, message, headers)
        self.reason = reason


def unavailable(reason: str, message: str) -> Refusal:
    return Refusal(503, reason, message, {"retry-after": "1"})


def shutting_down() -> Refusal:
    return unavailable("draining", "The server is shutting down. Send the request again.")


def error_response(error: Exception) -> Response:
    """The status and message for `error`. Only a fault of ours leaves a traceback, and only in the log."""
    if isinstance(error, InputError):
        return _respond(400, str(error), error.param)
    if isinstance(error, HTTPException):
        return _respond(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, (ClientDisconnect, CancelledError)):
        return _respond(499, "The client left before its answer was complete.")  # nginx's status, seen only in metrics.
    if isinstance(error, StillframeError):
        _log.error("%s", error)
        # The `openai` package retries a 500 unless told not to, and the same request would overflow again.
        return _respond(500, str(error), headers={"x-should-retry": "false"} if isinstance(error, NumericError) else {})
    _log.error("A request failed.", exc_info=error)
    return _respond(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def _respond(status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": None}}, status, headers)
