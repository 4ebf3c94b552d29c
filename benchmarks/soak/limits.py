"""Requests at and past each limit, to a server with capped memory, while a bystander keeps asking for one token.

    python -m benchmarks.soak.limits [PATTERN]

It fails on a wrong status, on a refusal that is slow, or if the bystander is refused or kept waiting. Times are the
server's processor time, so a busy machine changes them little. It needs Linux.
"""

import asyncio
import gzip
import json
import re
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.soak.run import HANG_SECONDS
from benchmarks.soak.stage import DECODER, Client, Refused, Stage, connected, serving, stored
from unmoor.cli.main import run
from unmoor.client.over_grpc import infer_request

CONTEXT = 131_072
ADDRESS_SPACE_CAP = 8 << 30  # the JSON parser reserves twelve times its input, and touches little of it
MOST_PEAK_MIB = 2048
SECONDS_TO_REFUSE, SECONDS_FOR_BYSTANDER = 10, 2
MIB = 1 << 20
INVALID, EXHAUSTED = "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"
Case = tuple[str, int | str, Callable[[], Awaitable[Any]]]


def cases(client: Client) -> Iterator[Case]:
    def post(path: str, defaults: dict[str, Any], **fields: Any) -> Callable[[], Awaitable[Any]]:
        return partial(client.post, path, json.dumps(defaults | fields).encode())

    def over_grpc(**parameters: Any) -> Callable[[], Awaitable[Any]]:
        texts = {"text_input": "a", "sampling_parameters": json.dumps(parameters)}
        inputs = {name: np.array([text], object) for name, text in texts.items()}
        return partial(client.stream, infer_request("vllm", inputs).SerializeToString())

    async def crowd(send: Callable[[], Awaitable[Any]], count: int) -> None:
        """Ends at the first refusal."""
        sending = [asyncio.ensure_future(send()) for _ in range(count)]
        try:
            await asyncio.gather(*sending)
        finally:
            for each in sending:
                each.cancel()

    hello = [{"role": "user", "content": "a"}]
    complete = partial(post, "/v1/completions", {"model": "vllm", "prompt": "a", "max_tokens": 1})
    chat = partial(post, "/v1/chat/completions", {"model": "vllm", "messages": hello, "max_tokens": 1})
    generate = partial(post, "/v2/models/vllm/generate", {"text_input": "a", "max_tokens": 1})
    nemo = partial(post, "/v2/models/nemo/generate", {"prompts": "a", "max_length": 1})
    raw, infer = partial(client.post, "/v1/completions"), partial(client.call, "ModelInfer")
    zipped = partial(raw, content_encoding="gzip")

    yield "Body of 65 MiB", 413, partial(raw, b" " * 65 * MIB)
    yield "Body of 1 GiB, gzipped", 413, partial(zipped, _gzipped_spaces(1024))
    yield "Body of 63 MiB", 200, complete(user="a" * 63 * MIB)
    waiting = complete(user="a" * 63 * MIB, prompt=[[1]] * 8, n=128, max_tokens=9999, ignore_eos=True).args[1]
    yield "Body of 63 MiB, gzipped, 100 at once", 429, partial(crowd, partial(zipped, gzip.compress(waiting)), 100)
    yield "JSON 30 million deep", 400, partial(raw, b"[" * 30 * MIB)
    yield "JSON of 30 million values", 400, partial(raw, b"[" + b"0," * 30 * MIB + b"0]")
    yield "JSON of 600,000 objects", 200, complete(metadata=[{}] * 600_000)
    yield "gRPC message of 65 MiB, gzipped", EXHAUSTED, partial(infer, bytes(65 * MIB), compression=2)
    yield "gRPC message of 30 million inputs", EXHAUSTED, partial(infer, b"\x2a\0" * 30 * MIB)
    yield "gRPC message of 30 million outputs", EXHAUSTED, partial(client.stream, b"\x32\0" * 30 * MIB)
    strings = infer_request("nemo", {})
    strings.inputs.add(name="prompts", datatype="BYTES", shape=[1, 1]).contents.bytes_contents.extend([b""] * 4_000_000)
    yield "gRPC tensor of 4 million strings", INVALID, partial(infer, strings.SerializeToString())

    yield "Prompt of 60 MiB", 400, complete(prompt="a " * 30 * MIB)
    yield "Prompt of 4 MiB, which is tokenized", 400, complete(prompt="a " * 2 * MIB)
    yield "Prompts, 2,048 of 30,000 characters", 400, complete(prompt=["a " * 15_000] * 2048)
    yield "Prompts, a million", 400, complete(prompt=["a"] * MIB)
    yield "Prompts, 2,048", 200, complete(prompt=["a"] * 2048)
    yield "Prompts to embed, 60 MiB", 400, post("/v1/embeddings", {"model": "vllm"}, input=["a " * MIB] * 30)
    yield "Prompts as a tensor, a million", 400, nemo(prompts=["a"] * MIB)
    yield "n of a billion", 400, generate(n=10**9)
    yield "n of 128, echoing 100,000 tokens", 400, complete(prompt=[1] * 100_000, n=128, echo=True)
    yield "Queue of 6,144", 429, partial(crowd, complete(prompt=[[1]] * 16, n=128, max_tokens=99, ignore_eos=True), 3)
    yield "Messages, 300,000", 400, chat(messages=hello * 300_000)
    yield "Messages, 16,000 tool results", 400, chat(messages=[{"role": "tool", "content": "a" * 200}] * 16_000)
    deep = json.loads("[" * 56 + "0," * 100_000 + "0" + "]" * 56)
    yield "Tools that a template indents", 400, chat(tools=[{"type": "function", "function": {"name": "f"}, "x": deep}])

    scored = {"prompt": [1] * 750, "echo": True, "logprobs": 20}
    yield "Log-probabilities, 20 million", 400, complete(**scored | {"prompt": [1] * 7500}, n=128)
    yield "Log-probabilities, 2 million", 200, complete(**scored, n=128)
    many = {"n": 128, "max_tokens": 190, "ignore_eos": True}
    yield "Log-probabilities, 500,000 in a chat", 200, chat(**many, logprobs=True, top_logprobs=20)
    yield "Log-probabilities, 500,000 in a tensor", 200, generate(**many, logprobs=20, return_logprobs=True)

    yield "Stop strings, a million", INVALID, over_grpc(stop=["a"] * MIB)
    yield "Stop strings, 64 of 1,024 characters", 200, complete(stop=[f"{i:e>1024}" for i in range(64)], **many)
    yield "Bad words, 180 of every length", 200, complete(bad_words=["é" * (i + 1) for i in range(180)], n=8)
    yield "Biases, a million", INVALID, over_grpc(logit_bias=dict.fromkeys(range(MIB), 1))
    yield "Choices, 2 million", INVALID, over_grpc(guided_choice=["a"] * 2_000_000)
    yield "Grammar of 1 MiB", 400, complete(guided_regex="a" * MIB)
    yield "Grammar, repeats of repeats", 200, complete(guided_regex="((a{1,999}){1,999}){1,999}", max_tokens=20)
    yield "Grammar, 100,000 brackets deep", 400, complete(guided_grammar=f'start: {"(" * 10**5}"a"{")" * 10**5}')
    for kind, name in {"rules": "r", "terminals": "T"}.items():
        chain = "\n".join(f'{name}{i}: "a" {name}{i + 1}' for i in range(12_000))
        grammar = f'start: {name}0\n{chain}\n{name}12000: "a"'
        yield f"Grammar, a chain of 12,000 {kind}", 400, complete(guided_grammar=grammar)
    links = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5000)} | {"5000": {}}
    yield "Grammar, a chain of 5,000 schemas", 400, complete(guided_json={"$ref": "#/$defs/0", "$defs": links})
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    yield "Grammar, 2^40 alternatives", 400, complete(guided_json={"allOf": [either] * 40})


def _gzipped_spaces(mebibytes: int) -> bytes:
    with tempfile.TemporaryFile() as file:
        with gzip.open(file, "wb", 1) as packed:
            for _ in range(mebibytes):
                packed.write(b" " * MIB)
        file.seek(0)
        return file.read()


async def attempt(stage: Stage, client: Client, case: Case) -> bool:
    name, due, send = case

    async def timed(request: Awaitable[Any]) -> tuple[int | str, float]:
        status, began = 200, stage.seconds_used()
        try:
            await asyncio.wait_for(request, HANG_SECONDS)
        except Refused as refusal:
            status = refusal.status
        except TimeoutError:
            status = "hung"
        return status, stage.seconds_used() - began

    proc, bystanders = Path(f"/proc/{stage.process.pid}"), []
    await asyncio.sleep(1.2)  # the server gives back what the last case took
    (proc / "clear_refs").write_text("5")  # forgets the peak so far
    sending = asyncio.create_task(timed(send()))
    while not sending.done():
        bystanders.append(
            await timed(client.post("/v1/completions", {"model": "nemo", "prompt": "a", "max_tokens": 1}))
        )
        await asyncio.wait([sending], timeout=0.1)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", (proc / "status").read_text())[0]) >> 10
    (got, seconds), (statuses, waits) = sending.result(), zip(*bystanders, strict=True)
    spared = set(statuses) == {200} and max(waits) < SECONDS_FOR_BYSTANDER
    good = got == due and (got == 200 or seconds < SECONDS_TO_REFUSE) and peak < MOST_PEAK_MIB and spared
    print(f"| {name} | {got} | {seconds:.2f} | {peak} | {max(waits):.2f} |{'' if good else ' FAILED'}", flush=True)
    return good


async def attempt_all(stage: Stage, pattern: str) -> bool:
    print("| Request | Status | Seconds | Server's peak (MiB) | Bystander's longest wait (s) |\n|---|---|--:|--:|--:|")
    async with connected(stage) as client:
        stage.process.rlimit(psutil.RLIMIT_AS, (ADDRESS_SPACE_CAP,) * 2)
        return all([await attempt(stage, client, case) for case in cases(client) if re.search(pattern, case[0])])


def main(pattern: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(["convert", DECODER, source := f"{folder}/long"])
        config = Path(source, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
        with serving(*(stored(name, source, name, cache_tokens=CONTEXT) for name in ("vllm", "nemo"))) as stage:
            if not asyncio.run(attempt_all(stage, pattern)):
                raise SystemExit(f"A limit did not hold. The server's log:\n{stage.logged()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
