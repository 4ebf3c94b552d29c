"""Hands a step's picks to the sampling kernel."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu import records
from unmoor.backends.cpu.program import Call, Pool, Program
from unmoor.backends.protocol import MOST_LOGPROBS, Choice, Pick

_PICK = struct.Struct("".join("d" if hint is float else "q" for hint in records.Pick.__annotations__.values()))
_UNADJUSTED = (0, 0, 0, 0)


class Sampler:
    """The latest step's logits. The step is put off until they are needed, so that it and the sampling are one call."""

    def __init__(self, pool: Pool, logits: records.Value, rows: NDArray[np.int64], step: Program) -> None:
        self.step_is_due = False
        self._pool, self._logits, self._rows = pool, logits, rows
        self._picks = np.zeros(len(logits.data) * _PICK.size, np.uint8)
        self._ids = np.zeros((len(logits.data), MOST_LOGPROBS + 2), np.int32)
        self._logprobs = np.zeros(self._ids.shape, np.float32)
        record = records.Sample(logits, self._picks, self._ids, self._logprobs, self._ids.shape[1])
        sample = Call("sample", None, record, rows)
        self._step, self._sample = step, Program(pool.library, [sample])
        self.program = Program(pool.library, [*step.calls, sample])

    def catch_up(self) -> None:
        if self.step_is_due:
            self.step_is_due = False
            self._pool.run(self._step)

    def numpy(self) -> NDArray[np.float32]:
        self.catch_up()
        return np.array(self._logits.data[: self._rows[0], : self._logits.width])

    def choose(self, picks: Sequence[Pick]) -> list[Choice]:
        if len(picks) != self._rows[0]:
            raise ValueError(f"{len(picks)} picks for {self._rows[0]} rows.")
        slots, vocabulary = self._picks.data, self._logits.width
        for row, pick in enumerate(picks):
            logprobs = -1 if pick.logprobs is None else min(pick.logprobs, vocabulary)
            forced = -1 if pick.forced is None else pick.forced
            if logprobs > MOST_LOGPROBS or forced >= vocabulary:
                raise ValueError("A pick is out of range.")
            allowed = 0 if pick.allowed is None else _address(pick.allowed, np.int32, -(-vocabulary // 32))
            settings = pick.temperature, min(pick.top_k, vocabulary), pick.top_p, pick.min_p, pick.random
            _PICK.pack_into(slots, row * _PICK.size, *settings, logprobs, forced, allowed, *self._adjustment(pick))
        program = self.program if self.step_is_due else self._sample
        self.step_is_due = False
        self._pool.run(program)
        chosen = self._ids[: len(picks), 0].tolist()
        return [
            Choice(token) if pick.logprobs is None or token < 0 else self._scored(row, min(pick.logprobs, vocabulary))
            for row, (token, pick) in enumerate(zip(chosen, picks, strict=True))
        ]

    def _adjustment(self, pick: Pick) -> tuple[int, int, int, int]:
        if (change := pick.adjustment) is None or not (count := len(change.ids)):
            return _UNADJUSTED
        ids = _address(change.ids, np.int32, count)
        if change.ids.view(np.uint32).max() >= self._logits.width:
            raise ValueError("An adjusted token is not in the vocabulary.")
        return count, ids, _address(change.weaken, np.float32, count), _address(change.offsets, np.float32, count)

    def _scored(self, row: int, count: int) -> Choice:
        chosen, *top = zip(self._ids[row, : count + 1].tolist(), self._logprobs[row, : count + 1].tolist(), strict=True)
        return Choice(*chosen, top)


def _address(array: NDArray[np.generic], dtype: type, size: int) -> int:
    if array.dtype != dtype or array.size < size or not array.flags.c_contiguous:
        raise ValueError(f"A pick needs {size} consecutive values of {dtype.__name__}.")
    return array.ctypes.data
