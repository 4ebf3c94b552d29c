"""Carries one request's results from the engine's thread to its reader, in a thread or on an event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from unmoor.engine.request import Output

Item = TypeVar("Item")

SECONDS_PER_PIECE, LONGEST_PAUSE = 0.002, 0.03


class Channel:
    """The engine's end. It knows nothing of the reader's, so that a reader which is dropped can cancel."""

    __slots__ = ("first_token_ns", "queue", "waiter")

    def __init__(self) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()  # results, then None or an exception
        self.waiter: asyncio.Future[None] | None = None  # only the reader sets and clears it
        self.first_token_ns = 0  # on the monotonic clock


class News:
    """The channels that have something unread.

    Each piece that a server sends takes time from the kernels' cores, so many fast streams get several tokens at once.
    """

    def __init__(self) -> None:
        self.channels: set[Channel] = set()
        self.is_urgent = False
        self._delivered_at = 0.0

    def deliver_if_due(self) -> None:
        pause = min(SECONDS_PER_PIECE * (len(self.channels) - 1), LONGEST_PAUSE)
        if self.is_urgent or time.monotonic() - self._delivered_at >= pause:
            self.deliver()

    def deliver(self) -> None:
        """Wakes the readers that wait on an event loop, with one call for each loop."""
        waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for channel in self.channels:
            if (waiter := channel.waiter) is not None:
                waiters.setdefault(waiter.get_loop(), []).append(waiter)
        self.channels.clear()
        self.is_urgent, self._delivered_at = False, time.monotonic()
        for loop, futures in waiters.items():
            try:
                loop.call_soon_threadsafe(_resolve, futures)
            except RuntimeError:  # the loop was closed, and its readers with it
                continue


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Reader(Generic[Item]):
    """The caller's end, for `for` or `async for`. Closing or dropping it cancels what is unfinished."""

    def __init__(self, channel: Channel, cancel: Callable[[Channel], None]) -> None:
        self._channel, self._cancel = channel, cancel
        self._ready: deque[Item] = deque()
        self._ending: BaseException | None = None
        self._open = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if self._open and not self._ready:
            self._receive()
        return self._pop(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        if self._open and not self._ready:
            channel = self._channel
            while channel.queue.empty():
                waiter = channel.waiter = asyncio.get_running_loop().create_future()
                try:
                    if channel.queue.empty():  # the engine may have looked for a waiter just before there was one
                        await waiter
                finally:
                    channel.waiter = None
            self._receive()
        return self._pop(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        if self._open:
            self._open = False
            self._cancel(self._channel)

    __exit__ = __del__ = close

    def _receive(self) -> None:
        """Takes all that has arrived, and blocks if nothing has."""
        queue = self._channel.queue
        items = [queue.get()]
        while not queue.empty():
            items.append(queue.get())
        if items[-1] is None or isinstance(items[-1], BaseException):
            self._open, self._ending = False, items.pop()
        self._ready.extend(self._merged(items) if len(items) > 1 else items)

    def _merged(self, items: list[Item]) -> Iterable[Item]:
        return items

    def _pop(self, end: type[Exception]) -> Item:
        if self._ready:
            return self._ready.popleft()
        raise self._ending or end


class Stream(Reader[Output]):
    """Pieces of output. Those that pile up while the reader is busy are merged, one for each sequence."""

    prompts: Sequence[Sequence[int]] = ()

    @property
    def first_token_ns(self) -> int:
        """When the engine made the request's first token, by `time.monotonic_ns`. Known once any piece has come."""
        return self._channel.first_token_ns

    def _merged(self, items: list[Output]) -> Iterable[Output]:
        merged: dict[int, Output] = {}
        for piece in items:
            if merged.setdefault(piece.index, piece) is not piece:
                merged[piece.index].extend(piece)
        return merged.values()
