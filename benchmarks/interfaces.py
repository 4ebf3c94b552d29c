"""Sends the same work through each of Unmoor's interfaces, and compares its tokens per second with the engine's."""

import argparse
import asyncio
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from operator import truediv

import unmoor
from benchmarks.serving.engines import serve_command, width_flags
from benchmarks.serving.load import MODEL_NAME
from benchmarks.serving.models import WEIGHT_BITS, Model
from benchmarks.serving.processes import UNMOOR, server
from benchmarks.serving.report import describe_machine, table
from unmoor.client.address import Address
from unmoor.client.profile.prompts import exact_prompt
from unmoor.client.profile.recording import Recording, record
from unmoor.client.profile.targets import OpenAiTarget, Target, TritonTarget

TOKENS = 128  # in, and out
CLIENTS = {"batch": 16, "single": 1}
ENGINE = "Engine, token ids"

# Answers all the prompts at once, and gives the seconds taken and the tokens generated.
Interface = Callable[[list[str]], tuple[float, int]]


def in_python(model: unmoor.Model, prompts: list[str] | list[list[int]]) -> tuple[float, int]:
    started = time.perf_counter()
    outputs = model.generate(prompts, max_tokens=TOKENS, ignore_eos=True)
    return time.perf_counter() - started, sum(len(output.token_ids) for output in outputs)


def on_command_line(source: str, width: str, prompts: list[str]) -> tuple[float, int]:
    """Start-up is taken off: the least time in which the same command continues one word by one token."""

    def until_last_answer(texts: list[str], tokens: int) -> tuple[float, int]:
        command = [str(UNMOOR), "generate", source, *width_flags(width), "--json", "--ignore-eos"]
        command += [f"--max-tokens={tokens}", *(f"--prompt={text}" for text in texts)]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            lines = [(time.perf_counter(), line) for line in process.stdout or ()]
        if process.returncode:
            raise SystemExit("unmoor generate failed; its message is above.")
        return lines[-1][0] - started, sum(len(json.loads(line)["token_ids"]) for _, line in lines)

    start_up, _ = min(until_last_answer(["Hello"], 1) for _ in range(2))
    seconds, tokens = until_last_answer(prompts, TOKENS)
    return seconds - start_up, tokens


def over_network(target: Target, prompts: list[str]) -> tuple[float, int]:
    async def ask(request: bytes) -> Recording:
        lane = target.lane()
        try:
            return await record(lane, request)
        finally:
            await lane.close()

    async def ask_all() -> list[Recording]:
        return await asyncio.gather(*(ask(target.request(prompt, TOKENS)) for prompt in prompts))

    recordings = asyncio.run(ask_all())
    seconds = max(recording.ended for recording in recordings) - min(recording.sent for recording in recordings)
    return seconds, sum(reply.output_tokens or 0 for reply in map(target.read, recordings, prompts))


@contextmanager
def open_interfaces(model: unmoor.Model, source: str, width: str) -> Iterator[dict[str, Interface]]:
    command, http_port = serve_command(source, width)
    grpc_port = command[command.index("--grpc-port") + 1]
    with server(command, http_port, "/v2/health/ready"):
        grpc, http = Address.parse("grpc", f"127.0.0.1:{grpc_port}"), Address("http", "127.0.0.1", http_port)
        yield {
            ENGINE: lambda prompts: in_python(model, list(map(model.tokenizer.encode, prompts))),
            "Python, text": partial(in_python, model),
            "Command line, less start-up": partial(on_command_line, source, width),
            "Triton gRPC, streamed": partial(over_network, TritonTarget(grpc, MODEL_NAME, online=True)),
            "Triton HTTP, streamed": partial(over_network, TritonTarget(http, MODEL_NAME, online=True)),
            "OpenAI HTTP, streamed": partial(over_network, OpenAiTarget(http, MODEL_NAME, online=True)),
        }


def measure(source: str, width: str, repeats: int) -> dict[str, dict[str, list[float]]]:
    """Tokens per second by interface, workload and turn. They take turns, since a machine's speed drifts."""
    speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (
        unmoor.load(source, **{"dtype": "bfloat16"} if width == "bf16" else {"quantize": width}) as model,
        open_interfaces(model, source, width) as interfaces,
    ):
        # Every prompt is new, so that the prefix cache gains nothing.
        new_prompt = partial(exact_prompt, TOKENS, lambda text: len(model.tokenizer.encode(text)))
        for name in (ENGINE, "Triton gRPC, streamed"):  # warms both processes up
            interfaces[name]([new_prompt()])
        for _, (workload, clients), (name, interface) in product(range(repeats), CLIENTS.items(), interfaces.items()):
            seconds, tokens = interface([new_prompt() for _ in range(clients)])
            if tokens != clients * TOKENS:
                raise SystemExit(f"{name}: asked for {clients * TOKENS} tokens, and got {tokens}.")
            speeds[name][workload].append(tokens / seconds)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--model", default="360M", help="as for benchmarks.serving (default: 360M)")
    parser.add_argument("--width", default="int8", choices=WEIGHT_BITS, help="weight width (default: int8)")
    parser.add_argument("--repeats", type=int, default=7, help="turns for each; the median counts (default: 7)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    model = Model.download(arguments.model)
    speeds = measure(model.source, arguments.width, arguments.repeats)
    header, lines = ["Interface"], [[name] for name in speeds]
    for workload, clients in CLIENTS.items():
        header += [f"{clients} at once, tokens/s", "Ratio to engine"]
        for line, own in zip(lines, speeds.values(), strict=True):
            ratios = map(truediv, own[workload], speeds[ENGINE][workload])
            line += [f"{statistics.median(own[workload]):,.0f}", f"{statistics.median(ratios):.2f}"]
    print(f"{model.name}, {arguments.width}, {TOKENS} tokens in and {TOKENS} out, on {describe_machine()}\n")
    print(table(header, lines, text_columns=1))


if __name__ == "__main__":
    main()
