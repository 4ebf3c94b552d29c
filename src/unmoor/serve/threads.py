"""Work that would hold up the event loop, and so every other request."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

from unmoor.serve import LOADER_THREAD

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Sizes are in characters to tokenize. Below this one, handing over to a thread costs about as much as the work.
INLINE_SIZE = 4096
SLOW = INLINE_SIZE + 1  # for work that may take long however small its input


def parsing_size(body: bytes) -> int:
    return len(body) // 64


async def off_loop(size: int, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Calls a function whose work grows with `size`, on another thread if that is large."""
    return function(*arguments) if size <= INLINE_SIZE else await asyncio.to_thread(function, *arguments)


async def in_loader_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so that a long load cannot hold up Ctrl-C."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=LOADER_THREAD, daemon=True).start()
    return await asyncio.wrap_future(future)
