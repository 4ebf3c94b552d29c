"""The memory that large requests take, and its way back to the system."""

import asyncio
from typing import Any

from unmoor.backends.cpu.machine import trim_heap
from unmoor.errors import OverloadedError

SMALL_BODY_BYTES = 256 << 10  # one of these is never refused for the sake of others
MAX_HELD_BYTES = 512 << 20  # in all the larger bodies that are being read or answered
_QUIET_SECONDS = 1


class Bodies:
    """The large request bodies in memory. A few kilobytes of gzip make one, so the network does not bound them."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Task[Any], int] = {}
        self._trimming: asyncio.TimerHandle | None = None

    def hold(self, size: int) -> None:
        """Counts the current task's body at this size, until the task ends."""
        if size > SMALL_BODY_BYTES and (task := asyncio.current_task()):
            if task not in self._sizes:
                task.add_done_callback(self._release)
            self._sizes[task] = 0
            if sum(self._sizes.values()) + size > MAX_HELD_BYTES:
                raise OverloadedError(f"The server holds {MAX_HELD_BYTES >> 20} MiB of large requests. Try later.")
            self._sizes[task] = size

    def _release(self, task: "asyncio.Task[Any]") -> None:
        del self._sizes[task]
        if self._trimming:
            self._trimming.cancel()
        loop = task.get_loop()
        self._trimming = loop.call_later(_QUIET_SECONDS, loop.run_in_executor, None, trim_heap)
