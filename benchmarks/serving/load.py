"""Closed-loop load on an OpenAI-style completions endpoint, and the arithmetic that every engine is scored by."""

import asyncio
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import aiohttp
import orjson

MODEL_NAME = "benchmark"


@dataclass(frozen=True)
class Request:
    prompt: str
    token_ids: list[int]
    output_tokens: int
    temperature: float


# A client sends each of its requests when the one before has been answered.
Client = list[Request]


@dataclass(frozen=True)
class Completion:
    """One answer: when it was asked for, and when each piece of it came. A piece may hold several tokens."""

    input_tokens: int
    output_tokens: int
    text: str
    sent: float
    arrivals: list[float]
    ended: float


def run_over_http(port: int, clients: list[Client]) -> list[Completion]:
    """Run all the clients at once; the completions come back in the order of the requests."""

    async def run_client(session: aiohttp.ClientSession, requests: Client) -> list[Completion]:
        return [await _complete(session, request) for request in requests]

    async def run_all() -> list[list[Completion]]:
        timeout, connector = aiohttp.ClientTimeout(total=900), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=timeout, connector=connector) as session:
            return await asyncio.gather(*(run_client(session, requests) for requests in clients))

    return [completion for completions in asyncio.run(run_all()) for completion in completions]


async def _complete(session: aiohttp.ClientSession, request: Request) -> Completion:
    body = {
        "model": MODEL_NAME,
        "prompt": request.prompt,
        "max_tokens": request.output_tokens,
        "temperature": request.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sent, arrivals, pieces, usage = time.perf_counter(), [], [], None
    async with session.post("/v1/completions", json=body) as response:
        if response.status != 200:
            raise SystemExit(f"HTTP {response.status}: {(await response.text())[:200]}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = orjson.loads(line[6:])
                if event.get("choices"):
                    arrivals.append(time.perf_counter())
                    pieces.append(event["choices"][0]["text"])
                usage = event.get("usage") or usage
    if usage is None or usage["completion_tokens"] != request.output_tokens:
        raise SystemExit(f"Asked for {request.output_tokens} tokens, but the usage was {usage}.")
    text = "".join(pieces)
    return Completion(usage["prompt_tokens"], request.output_tokens, text, sent, arrivals, time.perf_counter())


def summarize(clients: list[Client], completions: list[Completion]) -> dict[str, float]:
    seconds = max(c.ended for c in completions) - min(c.sent for c in completions)
    input_tokens = sum(c.input_tokens for c in completions)
    output_tokens = sum(c.output_tokens for c in completions)
    figures = {
        "requests": len(completions),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "seconds": seconds,
        "output_tokens_per_s": output_tokens / seconds,
        "input_tokens_per_s": input_tokens / seconds,
        "first_token_ms": 1e3 * statistics.median(c.arrivals[0] - c.sent for c in completions),
        "prefill_tokens_per_s": statistics.median(c.input_tokens / (c.arrivals[0] - c.sent) for c in completions),
    }
    streams = [c for c in completions if c.output_tokens > 1]
    if not streams:
        return figures
    between = statistics.median((c.ended - c.arrivals[0]) / (c.output_tokens - 1) for c in streams)
    gaps = sorted(later - earlier for c in streams for earlier, later in pairwise([*c.arrivals, c.ended]))
    prompts = (request.prompt for requests in clients for request in requests)
    return figures | {
        "decode_tokens_per_s": 1 / between,
        "between_tokens_ms": 1e3 * between,
        "between_tokens_p99_ms": 1e3 * gaps[int(0.99 * len(gaps))],
        "between_tokens_max_ms": 1e3 * gaps[-1],
        "copied_share": statistics.mean(map(_copied_share, prompts, (c.text for c in completions))),
    }


def _copied_share(prompt: str, answer: str) -> float:
    """How much of an answer repeats its prompt, in runs of four words: speculation gains only on that part."""
    words, source = answer.split(), " ".join(prompt.split())
    runs = [" ".join(words[start : start + 4]) for start in range(len(words) - 3)]
    return sum(run in source for run in runs) / max(len(runs), 1)
