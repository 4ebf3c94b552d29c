"""From timed replies to the figures of one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean

import numpy as np

from unmoor.client.profile.targets import Piece


@dataclass(frozen=True)
class Sample:
    """One request that succeeded."""

    sent: float
    ended: float
    pieces: Sequence[Piece]
    input_tokens: int | None
    output_tokens: int


@dataclass(frozen=True)
class Latency:
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float], weights: Sequence[float] | None = None) -> "Latency | None":
        """In milliseconds. Each percentile is a value that was measured."""
        if not seconds:
            return None
        ms = np.multiply(seconds, 1e3)
        order = np.argsort(ms)
        counts = np.cumsum(np.ones(len(ms)) if weights is None else np.take(weights, order))
        percentiles = ms[order[np.searchsorted(100 * counts, np.multiply((50, 90, 99), counts[-1]))]]
        return cls(*(round(float(value), 3) for value in (np.average(ms, weights=weights), *percentiles)))


@dataclass(frozen=True, kw_only=True)
class Run:
    """One level of concurrency."""

    concurrency: int
    requests: int
    failed: int
    seconds: float
    input_tokens: float | None  # the mean of a request, as `output_tokens` is
    output_tokens: float
    requests_per_s: float
    output_tokens_per_s: float
    first_token_ms: Latency | None  # None without streaming, as the next is
    between_tokens_ms: Latency | None
    request_ms: Latency | None


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str
    url: str
    backend: str
    mode: str
    input_length: int
    output_length: int
    output_counted_by: str  # "server", "request" or "tokenizer"
    runs: Sequence[Run]
    first_error: str | None = None


def summarize(samples: Sequence[Sample], concurrency: int, failed: int, seconds: float, online: bool) -> Run:
    streamed = [sample for sample in samples if online and sample.pieces]
    gaps = [gap for sample in streamed for gap in token_gaps(sample)]
    inputs = [sample.input_tokens for sample in samples if sample.input_tokens is not None]
    outputs = [sample.output_tokens for sample in samples]
    return Run(
        concurrency=concurrency,
        requests=len(samples) + failed,
        failed=failed,
        seconds=round(seconds, 4),
        input_tokens=round(fmean(inputs), 2) if inputs else None,
        output_tokens=round(fmean(outputs or [0]), 2),
        requests_per_s=round(len(samples) / seconds, 3),
        output_tokens_per_s=round(sum(outputs) / seconds, 2),
        first_token_ms=Latency.of([sample.pieces[0].arrived - sample.sent for sample in streamed]),
        between_tokens_ms=Latency.of([gap for gap, _ in gaps], [tokens for _, tokens in gaps]),
        request_ms=Latency.of([sample.ended - sample.sent for sample in samples]),
    )


def token_gaps(sample: Sample) -> list[tuple[float, float]]:
    """For each arrival after the first, the wait for it divided among its tokens, and how many those are.

    Where the server does not count a piece's tokens, the request's tokens are spread evenly over its pieces.
    """
    even = sample.output_tokens / len(sample.pieces)
    arrivals = [
        (arrived, sum(even if piece.tokens is None else piece.tokens for piece in together))
        for arrived, together in groupby(sample.pieces, lambda piece: piece.arrived)
    ]
    return [((now - before) / tokens, tokens) for (before, _), (now, tokens) in pairwise(arrivals) if tokens]
