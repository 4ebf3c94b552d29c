"""What each protocol tells a client when its request fails."""

import logging
from dataclasses import dataclass

from unmoor.errors import EngineError, NotFoundError, OverloadedError, RequestError, UnmoorError, for_the_log

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2000  # a message may quote its request, and a gRPC client drops a call whose status is large


class AuthenticationError(UnmoorError):
    """The API key is missing or wrong."""


class ForbiddenError(UnmoorError):
    """The request comes from somewhere that may not make it."""


class MethodError(UnmoorError):
    """The route exists, but not for this HTTP method."""


class TooLargeError(UnmoorError):
    """The body is larger than the server accepts."""


class UnsupportedError(UnmoorError):
    """The call is part of the protocol, but this model or server does not offer it."""


class UnavailableError(UnmoorError):
    """The model is loading or the server is stopping; the same request may succeed later."""


class ModelError(UnmoorError):
    """A model failed to load or to answer."""


_CODES: dict[type[BaseException], tuple[int, str]] = {
    RequestError: (400, "INVALID_ARGUMENT"),
    AuthenticationError: (401, "UNAUTHENTICATED"),
    ForbiddenError: (403, "PERMISSION_DENIED"),
    NotFoundError: (404, "NOT_FOUND"),
    MethodError: (405, "UNIMPLEMENTED"),
    TooLargeError: (413, "RESOURCE_EXHAUSTED"),
    OverloadedError: (429, "RESOURCE_EXHAUSTED"),
    UnsupportedError: (501, "UNIMPLEMENTED"),
    UnavailableError: (503, "UNAVAILABLE"),
    EngineError: (503, "UNAVAILABLE"),
    Exception: (500, "INTERNAL"),
}


@dataclass(frozen=True)
class Failure:
    status: int
    grpc_code: str
    message: str
    field: str | None  # the part of the request that is at fault


def failure_of(error: Exception) -> Failure:
    """An error that nobody foresaw is also logged, since the client does not get its traceback."""
    status, grpc_code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    message = str(error)
    if not isinstance(error, UnmoorError):
        logger.error("A request failed with %s", for_the_log(error))
        message = f"{type(error).__name__}: {message}"
    message = message[:MAX_MESSAGE_BYTES].encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    return Failure(status, grpc_code, message, error.field if isinstance(error, RequestError) else None)
