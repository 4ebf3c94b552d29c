"""Whether ten times the work costs ten times as much.

    python -m benchmarks.soak.growth

The cost is processor time, less that of the same thing with one item, so a busy machine changes it little.
"""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.serving.processes import UNMOOR
from benchmarks.soak.stage import DECODER, ENCODER, Stage, connected, serving, stored

MOST_RATIO = 15
REPEATS = 5


def prompts(count: int) -> list[str]:
    return [f"{number:05} ships leave their moorings" for number in range(count)]


def command_cost(*arguments: object) -> float:
    before = os.times()
    subprocess.run([UNMOOR, *map(str, arguments)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def batch_cost(stage: Stage, path: str, field: str, fields: dict[str, object], count: int) -> float:
    async def send() -> None:
        async with connected(stage) as client:
            for _ in range(REPEATS):
                await client.post(path, {field: prompts(count), **fields})

    before = stage.seconds_used()
    asyncio.run(send())
    return (stage.seconds_used() - before) / REPEATS


def prompt_file_cost(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prompts.txt")).write_text("\n".join(prompts(count)))
        return command_cost("generate", DECODER, "--prompts-file", path, "--max-tokens", 8, "--threads", 1)


def starting_cost(count: int) -> float:
    with serving(*(stored(f"m{number}", cache_tokens=256) for number in range(count))) as stage:
        return stage.seconds_used()


def grows_in_step(name: str, usual: int, cost: Callable[[int], float]) -> bool:
    fixed = min(cost(1), cost(1))
    small, large = cost(usual + 1) - fixed, cost(10 * usual + 1) - fixed
    print(f"| {name} | {usual} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)
    return 0 < large / small <= MOST_RATIO


def main() -> None:
    print("| Work | Usual size | Seconds | At ten times the size | Ratio |\n|---|--:|--:|--:|--:|")
    with serving(stored("decoder"), stored("encoder", ENCODER)) as stage:
        complete = partial(batch_cost, stage, "/v1/completions", "prompt", {"model": "decoder", "max_tokens": 8})
        embed = partial(batch_cost, stage, "/v1/embeddings", "input", {"model": "encoder"})
        verdicts = [grows_in_step("Prompts in a request", 200, complete), grows_in_step("Texts to embed", 200, embed)]
    verdicts += [
        grows_in_step("Lines of `generate --prompts-file`", 2000, prompt_file_cost),
        grows_in_step("Models that `start` loads", 10, starting_cost),
    ]
    if not all(verdicts):
        raise SystemExit(f"A cost grew more than {MOST_RATIO} times, or was lost in the noise.")


if __name__ == "__main__":
    main()
