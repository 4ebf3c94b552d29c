"""What each protocol tells a client when its request fails."""

import logging
from dataclasses import dataclass

from unmoor.errors import EngineError, NotFoundError, OverloadedError, RequestError, UnmoorError

logger = logging.getLogger(__name__)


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


def failure_of(error: Exception) -> Failure:
    """An error that nobody foresaw is also logged, since the client does not get its traceback."""
    status, grpc_code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    if isinstance(error, UnmoorError):
        return Failure(status, grpc_code, str(error))
    logger.error("A request failed.", exc_info=error)
    return Failure(status, grpc_code, f"{type(error).__name__}: {error}")
