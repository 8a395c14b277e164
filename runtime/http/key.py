"""Checks a request's API key."""

import hashlib
import hmac

from starlette.requests import Request

from runtime.http.failures import Refusal


def check_key(request: Request, key: str | None) -> None:
    """Digests are compared, so that not even the key's length shows in the time."""
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(*(hashlib.sha256(text.strip().encode()).digest() for text in (given, key)))
        if not same or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
            raise Refusal(401, "api_key", message, {"www-authenticate": "Bearer"})
