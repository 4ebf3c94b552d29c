"""A real server of tiny models on loopback, and a client for each of its protocols."""

import json
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import aiohttp
import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving.processes import UNMOOR, free_ports, server
from tests.fixtures import checkpoint_path
from unmoor.serve.kserve.grpc_service import SERVICE
from unmoor.serve.repository.folder import Repository
from unmoor.serve.repository.stored import StoredModel

DECODER, ENCODER = str(checkpoint_path("nemo2-llama3")), str(checkpoint_path("nemo1-bert"))
TEMPLATE = (
    '{# <tool_call> "arguments": #}'  # so it is given the tools
    "{% if tools %}{{ tools | tojson(indent=4) }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)
_KEY = {"authorization": "Bearer soak"}


def stored(name: str, source: str = DECODER, dialect: str = "vllm", **options: Any) -> StoredModel:
    options = {"threads": 1, "device": "cpu", "chat_template": TEMPLATE, **options}
    return StoredModel(name=name, source=source, dialect=dialect, options=options)


@dataclass(frozen=True)
class Stage:
    process: psutil.Process
    ports: Mapping[str, int]
    log: IO[bytes]

    def seconds_used(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def logged(self) -> str:
        return Path(self.log.name).read_text()


@contextmanager
def serving(*models: StoredModel) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        for model in models:
            Repository(folder).add(model)
        ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
        flags = [f"--{protocol}-port={port}" for protocol, port in ports.items()]
        command = [UNMOOR, "start", "--repo", folder, "--api-key", "soak", *flags]
        with server(command, ports["http"], "/v2/health/ready", log=log) as pid:
            yield Stage(psutil.Process(pid), ports, log)


class Refused(Exception):
    """`status` is HTTP's number, gRPC's name, or for an error within a stream, "error"."""

    def __init__(self, status: int | str, message: str) -> None:
        super().__init__(f"{status}: {message[:200]}")
        self.status = status


@dataclass(frozen=True)
class Client:
    ports: Mapping[str, int]
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel

    async def post(self, path: str, body: Any = b"", **headers: str) -> bytes:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url, headers = (
            f"http://127.0.0.1:{self.ports['http']}{path}",
            {k.replace("_", "-"): headers[k] for k in headers},
        )
        async with self.http.post(url, data=aiohttp.BytesPayload(data), headers=headers) as response:
            content = await response.read()
        if response.status in (429, 503) and "Retry-After" not in response.headers:
            raise Refused(f"{response.status} without Retry-After", content.decode())
        if not response.ok:
            raise Refused(response.status, content.decode())
        return content

    async def json(self, path: str, body: Any) -> Any:
        return json.loads(await self.post(path, body))

    async def events(self, path: str, body: Any) -> list[Any]:
        lines = [event.removeprefix(b"data: ") for event in (await self.post(path, body)).split(b"\n\n")]
        events = [json.loads(line) for line in lines if line not in (b"", b"[DONE]")]
        if "error" in events[-1]:
            raise Refused("error", str(events[-1]))
        return events

    async def call(self, method: str, wire: bytes, **options: Any) -> bytes:
        with _refusals():
            return await self.channel.unary_unary(f"/{SERVICE}/{method}")(wire, metadata=tuple(_KEY.items()), **options)

    async def stream(self, wire: bytes) -> list[bytes]:
        metadata = (*_KEY.items(), ("triton_grpc_error", "true"))
        call = self.channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(iter([wire]), metadata=metadata)
        try:
            with _refusals():
                return [reply async for reply in call]
        finally:
            call.cancel()

    async def metric(self, *names: str) -> float:
        """The sum of these metrics, over all models."""
        async with self.http.get(f"http://127.0.0.1:{self.ports['metrics']}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(sample.value for family in families for sample in family.samples if sample.name in names)


@asynccontextmanager
async def connected(stage: Stage) -> AsyncIterator[Client]:
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    async with (
        aiohttp.ClientSession(headers=_KEY, connector=aiohttp.TCPConnector(limit=0)) as http,
        grpc.aio.insecure_channel(f"127.0.0.1:{stage.ports['grpc']}", options) as channel,
    ):
        yield Client(stage.ports, http, channel)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise Refused(error.code().name, error.details()) from None
