"""A table of kernel calls, and the threads that run one."""

import functools
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.library import Library
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.records import QUEUE_STRIDE, Crew, Instruction
from unmoor.backends.cpu.target import Format

ONCE = np.ones(1, np.int64)
SCRATCH_FLOATS = 1 << 25  # for each thread; address space, of which a model touches a few megabytes


def _slots(field: Any) -> Iterator[int]:
    if isinstance(field, tuple):
        for part in field:
            yield from _slots(part)
    elif isinstance(field, np.ndarray):
        yield field.ctypes.data
    else:
        yield struct.unpack("q", struct.pack("d", field))[0] if isinstance(field, float) else field


def encode(record: tuple[Any, ...]) -> NDArray[np.int64]:
    """The caller keeps the record, and with it the arrays whose addresses this holds."""
    return np.fromiter(_slots(record), np.int64)


class Call(NamedTuple):
    """A kernel with `parts` tasks for every `grain` of the number that `size` holds when its turn comes."""

    kernel: str
    form: Format | None
    record: tuple[Any, ...]
    size: NDArray[np.int64] = ONCE
    grain: int = 1
    parts: int = 1


class Program:
    def __init__(self, library: Library, calls: list[Call]) -> None:
        self.calls = calls
        self._instructions = tuple(
            Instruction(library.address(call.kernel, call.form), encode(call.record), call.size, call.grain, call.parts)
            for call in calls
        )
        self._table = encode((*self._instructions, Instruction(0, ONCE, ONCE, 1, 1)))
        self.address = self._table.ctypes.data


class Pool:
    """The caller's thread and its helpers. Models that share a pool take turns, a step at a time."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.threads = library, threads
        cells = Arena().zeros((2 + threads, QUEUE_STRIDE), np.int64)
        self.crew = Crew(cells[0], cells[1], cells[2:], threads)
        self._slots = encode(self.crew)
        self._lead = functools.partial(library.function("lead"), self._slots.ctypes.data)
        self._turn = threading.Lock()
        self._scratch = [Arena().zeros(SCRATCH_FLOATS) for _ in range(threads)]
        self._own_scratch = self._scratch[0].ctypes.data
        self._alarms = [threading.Event() for _ in range(1, threads)]
        for thread, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._assist, args=(thread, alarm), name="unmoor-kernels", daemon=True).start()

    def run(self, program: Program) -> None:
        with self._turn:
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            self._lead(program.address, self._own_scratch)

    def _assist(self, thread: int, alarm: threading.Event) -> None:
        assist = self.library.function("assist")
        while alarm.wait():
            alarm.clear()  # first, or a program that starts just as this thread gives up would not wake it
            assist(self._slots.ctypes.data, thread, self._scratch[thread].ctypes.data)


shared_pool = functools.cache(Pool)
os.register_at_fork(after_in_child=shared_pool.cache_clear)  # a child has no helpers, and perhaps half a step
