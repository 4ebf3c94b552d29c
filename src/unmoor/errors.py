"""Every error that a user can cause. A message names the cause and, where there is one, the remedy."""

import traceback


class UnmoorError(Exception):
    """The root of the tree."""


class CheckpointError(UnmoorError):
    """A checkpoint or tokenizer is missing, damaged, or uses something that Unmoor does not implement."""


class RequestError(UnmoorError):
    """A request is malformed, or asks for something that the model cannot do."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotFoundError(UnmoorError):
    """No model has that name or version."""


class OverloadedError(UnmoorError):
    """The queue is full; the same request may succeed later."""


class EngineError(UnmoorError):
    """The model was closed, or its engine failed."""


class RepositoryError(UnmoorError):
    """A model repository cannot be read or changed as asked."""


class ServerError(UnmoorError):
    """A server cannot be reached, started or stopped, or answered with an error."""


def for_the_log(error: BaseException) -> str:
    """An error that nobody foresaw, without its text, which could quote a prompt."""
    return f"{type(error).__name__}, raised here:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
