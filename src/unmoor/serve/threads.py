"""Work that would hold up the event loop, and so every other request."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Sizes are in characters to tokenize. Below this one, handing over to a thread costs about as much as the work.
INLINE_SIZE = 4096
SLOW = INLINE_SIZE + 1  # for work that may take long however small its input
HUGE_SIZE = 1 << 19

# Huge requests wait for each other here, which bounds their memory and leaves the loop's own threads to the rest.
_for_huge = ThreadPoolExecutor(2, "unmoor-huge")


def parsing_size(body: bytes) -> int:
    return len(body) // 64


async def off_loop(size: int, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Calls a function whose work grows with `size`, on another thread if that is large."""
    if size <= INLINE_SIZE:
        return function(*arguments)
    threads, work = _for_huge if size > HUGE_SIZE else None, [(function, arguments)]

    def run() -> T:
        call, given = work.pop()
        return call(*given)

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, run)
    finally:
        work.clear()  # a cancelled call stays in the threads' queue, and would keep its request in memory


async def in_loader_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so that a long load cannot hold up Ctrl-C."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="unmoor-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
