"""Counts and times of one served model's requests. Only the event loop touches them."""

import asyncio
import bisect
import time
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from types import TracebackType
from typing import Any, Self

from unmoor.errors import OverloadedError, RequestError

FAILURE_REASONS = ("BACKEND", "CANCELED", "OTHER", "REJECTED")
BUCKET_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0

    def add(self, ns: int) -> None:
        self.counts[bisect.bisect_left(BUCKET_SECONDS, ns / 1e9)] += 1
        self.seconds += ns / 1e9


class InFlight:
    """Counts the requests that need a model, each for the length of a `with`."""

    __slots__ = ("_count", "_ended")

    def __init__(self) -> None:
        self._count, self._ended = 0, asyncio.Event()

    def __enter__(self) -> None:
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1
        if not self._count:
            self._ended.set()

    async def ended(self) -> None:
        while self._count:
            self._ended.clear()
            await self._ended.wait()


class Statistics:
    def __init__(self) -> None:
        self.success, self.fail, self.queue, self.compute = Duration(), Duration(), Duration(), Duration()
        self.batches: defaultdict[int, Duration] = defaultdict(Duration)
        self.failures: Counter[str] = Counter()
        self.first_response, self.first_token, self.latency = Histogram(), Histogram(), Histogram()
        self.rows = 0
        self.last_inference_ms = 0
        self.queued = 0
        self.in_flight = InFlight()

    @property
    def executions(self) -> int:
        return sum(duration.count for duration in self.batches.values())

    def report(self) -> dict[str, Any]:
        """In the shape of Triton's ModelStatistics. Copying tensors in and out is not timed apart from computing."""

        def phases(compute: Duration) -> dict[str, Any]:
            untimed = asdict(Duration(compute.count))
            return {"compute_input": untimed, "compute_infer": asdict(compute), "compute_output": untimed}

        unused = asdict(Duration())
        totals = {"success": asdict(self.success), "fail": asdict(self.fail), "queue": asdict(self.queue)}
        return {
            "last_inference": self.last_inference_ms,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {**totals, **phases(self.compute), "cache_hit": unused, "cache_miss": unused},
            "response_stats": {},
            "batch_stats": [{"batch_size": size, **phases(spent)} for size, spent in sorted(self.batches.items())],
            "memory_usage": [],
        }


class Trace:
    """Follows one request, as a context manager. How it exits decides whether the request succeeded."""

    __slots__ = ("_arrived", "_batch_rows", "_queued", "_responded", "_rows", "_spoke", "_started", "_statistics")

    def __init__(self, statistics: Statistics, rows: int) -> None:
        self._statistics = statistics
        self._rows = self._batch_rows = rows
        self._arrived = self._started = time.monotonic_ns()
        self._queued = self._responded = self._spoke = False

    def enqueue(self) -> None:
        """The request waits for its model."""
        self._queued = True
        self._statistics.queued += 1

    def dequeue(self, batch_rows: int) -> None:
        """The model starts on it. One request of a batch gives the batch's size, and the others 0."""
        self._statistics.queued -= self._queued
        self._queued, self._started, self._batch_rows = False, time.monotonic_ns(), batch_rows

    def respond(self) -> None:
        if not self._responded:
            self._responded = True
            self._statistics.first_response.add(time.monotonic_ns() - self._arrived)

    def note_first_token(self, monotonic_ns: int) -> None:
        if not self._spoke:
            self._spoke = True
            self._statistics.first_token.add(monotonic_ns - self._arrived)

    def __enter__(self) -> Self:
        self._statistics.in_flight.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        statistics, now = self._statistics, time.monotonic_ns()
        statistics.queued -= self._queued
        self._queued = False
        statistics.in_flight.__exit__()
        statistics.last_inference_ms = time.time_ns() // 1_000_000
        if error is not None:
            statistics.fail.add(now - self._arrived)
            statistics.failures[_reason(error)] += 1
            return
        statistics.rows += self._rows
        statistics.success.add(now - self._arrived)
        statistics.latency.add(now - self._arrived)
        statistics.queue.add(self._started - self._arrived)
        statistics.compute.add(now - self._started)
        if self._batch_rows:
            statistics.batches[self._batch_rows].add(now - self._started)


def _reason(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return "CANCELED"
    if isinstance(error, OverloadedError):
        return "REJECTED"
    return "OTHER" if isinstance(error, RequestError) else "BACKEND"
