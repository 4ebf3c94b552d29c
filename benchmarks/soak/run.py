"""The soak: rounds of mixed requests, after each of which the server must be as it was."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tritonclient.grpc import service_pb2

from benchmarks.soak.asking import PRIVATE, WAYS, Question, questions, send_bad_request
from benchmarks.soak.stage import ENCODER, Client, Refused, Stage, connected, serving, stored

CACHE_TOKENS = 512  # two or three long sequences, so that streams are preempted and prefixes evicted
HANG_SECONDS = 120
BAD_SHARE, DISCONNECT_SHARE = 0.08, 0.12
REQUESTS_PER_CHANGE = 150
_SHED, _ABSENT = (429, "RESOURCE_EXHAUSTED"), (404, 503, "NOT_FOUND", "UNAVAILABLE")
_BUSY = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")


@dataclass
class Findings:
    outcomes: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    footprints: list[tuple[float, int, int]] = field(default_factory=list)  # MiB, threads and files, after each round
    preemptions: int = 0


class _Soak:
    def __init__(self, stage: Stage, client: Client, asked: list[Question], chance: random.Random) -> None:
        self.findings = Findings()
        self._stage, self._client, self._questions, self._chance = stage, client, asked, chance
        self._last_seconds = 0.01

    async def round(self, requests: int, clients: int) -> None:
        numbers = iter(range(requests))
        await asyncio.gather(self._flood(), *(self._keep_asking(numbers) for _ in range(clients)))
        await self._client.post("/v2/repository/models/guest/load")
        deadline = time.monotonic() + HANG_SECONDS
        while await self._client.metric(*_BUSY):
            if time.monotonic() > deadline:
                self.findings.problems["An idle model holds KV blocks or sequences."] += 1
                break
            await asyncio.sleep(0.02)
        process = self._stage.process
        self.findings.footprints.append((process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()))
        self.findings.preemptions = int(await self._client.metric("vllm:num_preemptions_total"))

    async def _keep_asking(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            try:
                async with asyncio.timeout(HANG_SECONDS):
                    if number % REQUESTS_PER_CHANGE == 0:
                        await self._change_models(number // REQUESTS_PER_CHANGE)
                    self.findings.outcomes[await self._ask()] += 1
            except Exception as error:
                self.findings.problems["A request hung." if isinstance(error, TimeoutError) else repr(error)] += 1

    async def _change_models(self, turn: int) -> None:
        await self._client.post("/v2/repository/models/renewed/load")
        if turn % 3 == 0:
            await self._client.post("/v2/repository/models/guest/unload")
        else:
            message = service_pb2.RepositoryModelLoadRequest(model_name="guest")
            await self._client.call("RepositoryModelLoad", message.SerializeToString())
        self.findings.outcomes["loads and unloads"] += 2

    async def _flood(self) -> None:
        """More sequences at once than a model will queue."""
        body = {"model": "tensorrtllm", "prompt": [[1]] * 16, "n": 128, "max_tokens": 200, "ignore_eos": True}
        floods = [asyncio.create_task(self._client.post("/v1/completions", body)) for _ in range(3)]
        done, _ = await asyncio.wait(floods, return_when=asyncio.FIRST_COMPLETED)
        for flood in floods:
            flood.cancel()
        if getattr(done.pop().exception(), "status", None) not in _SHED:
            self.findings.problems["A flood was not shed."] += 1

    async def _ask(self) -> str:
        chance, question = self._chance, self._chance.choice(self._questions)
        if chance.random() < BAD_SHARE:
            await send_bad_request(self._client, question, chance)
            return "bad, and refused"
        name, way = chance.choice(list(WAYS.items()))
        model, began = chance.choice(way.models), time.monotonic()
        patience = chance.uniform(0, self._last_seconds) if chance.random() < DISCONNECT_SHARE else None
        try:
            answers = await asyncio.wait_for(way.ask(self._client, model, question), patience)
        except TimeoutError:
            return "disconnected"
        except Refused as refusal:
            if refusal.status in _SHED:
                return "shed"
            if model == "guest" and refusal.status in _ABSENT:
                return "for an unloaded model"
            raise
        self._last_seconds = time.monotonic() - began
        if not answers or any(answer != question.alone[way.kind] for answer in answers):
            raise AssertionError(f"{name}: the answer differs from the one given alone.")
        return name


def soak(requests: int, clients: int, rounds: int, seed: int = 0) -> Findings:
    chance = random.Random(seed)
    asked = questions(min(requests // 20, 300), chance)
    dialects = {"vllm": "vllm", "tensorrtllm": "tensorrtllm", "nemo": "nemo", "renewed": "vllm", "guest": "vllm"}
    models = [stored(name, dialect=dialect, cache_tokens=CACHE_TOKENS) for name, dialect in dialects.items()]

    async def run(stage: Stage) -> Findings:
        async with connected(stage) as client:
            soaking = _Soak(stage, client, asked, chance)
            for _ in range(rounds):
                await soaking.round(requests // rounds, clients)
            return soaking.findings

    with serving(*models, stored("encoder", ENCODER)) as stage:
        findings = asyncio.run(run(stage))
        for line in stage.logged().splitlines():
            if PRIVATE in line or not line.startswith(("Loading ", "Unloaded ", "Ready", "Still loading", '{"http"')):
                findings.problems[f"The server logged: {line}"] += 1
    return findings
