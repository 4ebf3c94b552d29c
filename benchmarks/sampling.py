"""What top-p and a grammar cost in throughput, at 16 streaming clients through the server.

python -m benchmarks.sampling [--quantize int8]
"""

import argparse
import asyncio
import json
import statistics
import time
from typing import Any

import aiohttp
import orjson
import psutil

from benchmarks.serving.engines import serve_command
from benchmarks.serving.load import MODEL_NAME
from benchmarks.serving.processes import server

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}},
    "required": ["name", "age", "biography"],
    "additionalProperties": False,
}
# The list is too long to finish, so every variant writes the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "top_p": {"ignore_eos": True, "top_p": 0.9},
    "grammar": {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}},
}


async def chat(session: aiohttp.ClientSession, fields: dict[str, Any], seed: int, tokens: int) -> None:
    question = f"Story {seed} needs characters. List them as JSON, each with a name, an age and a short biography."
    body = {
        "model": MODEL_NAME,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": tokens,
        "temperature": 0.7,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post("/v1/chat/completions", json=body | fields) as response:
        *_, last = [line async for line in response.content if line.startswith((b"data: {", b"{"))]
    if orjson.loads(last.removeprefix(b"data: ")).get("usage", {}).get("completion_tokens") != tokens:
        raise SystemExit(f"Asked for {tokens} tokens, but the reply ended with {last.decode()}")


async def measure(port: int, process: psutil.Process, options: argparse.Namespace) -> dict[str, Any]:
    """The variants take turns, so that a slow spell of the machine falls on all of them."""
    rates: dict[str, list[float]] = {name: [] for name in VARIANTS}
    cpu_seconds = dict.fromkeys(VARIANTS, 0.0)
    tokens, seeds = options.clients * options.tokens, iter(range(1000, 2**31))
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        for fields in VARIANTS.values():
            await chat(session, fields, next(seeds), 8)
        for _ in range(options.rounds):
            for name, fields in VARIANTS.items():
                start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
                await asyncio.gather(
                    *(chat(session, fields, next(seeds), options.tokens) for _ in range(options.clients))
                )
                rates[name].append(tokens / (time.perf_counter() - start))
                cpu_seconds[name] += sum(process.cpu_times()[:2]) - cpu_start
    return {
        name: {
            "tokens_per_s": round(statistics.median(rates[name]), 1),
            "cost_percent": round(100 - 100 * statistics.median(rates[name]) / statistics.median(rates["plain"]), 1),
            "server_cpu_us_per_token": round(1e6 * cpu_seconds[name] / (tokens * options.rounds)),
        }
        for name in VARIANTS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    command, port = serve_command(options.source, options.quantize or "bf16")
    # JSON repeats itself, so speculation would hide what the grammar costs.
    with server([*command, "--no-speculation"], port, "/health") as pid:
        print(json.dumps(vars(options) | asyncio.run(measure(port, psutil.Process(pid), options)), indent=2))


if __name__ == "__main__":
    main()
