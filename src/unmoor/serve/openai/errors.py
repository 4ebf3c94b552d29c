"""OpenAI's error bodies."""

from typing import Any

from unmoor.errors import RequestError
from unmoor.serve.failures import failure_of
from unmoor.serve.http import event

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def error_body(error: Exception, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    field = error.field if isinstance(error, RequestError) else None
    return {"error": {"message": str(error), "type": kind, "param": field, "code": _CODES.get(status)}}


def error_event(error: Exception) -> bytes:
    """Ends a stream whose status has already been sent. OpenAI's clients raise on it."""
    return event(error_body(error, failure_of(error).status))
