"""OpenAI's error bodies."""

from typing import Any

from unmoor.serve.failures import Failure

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def error_body(failure: Failure) -> dict[str, Any]:
    status = failure.status
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": _CODES.get(status)}}
