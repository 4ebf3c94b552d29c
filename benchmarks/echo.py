"""What a request costs: the same echo deployable on Unmoor's server and on PyTriton, over HTTP and gRPC.

    python -m benchmarks.echo

The load is prepared bytes, so that the client takes as little of the machine as it can.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import psutil
import uvloop
from tritonclient.grpc import service_pb2

from benchmarks.serving.processes import free_ports, server
from tests import pytriton_env

HOSTS = ("pytriton", "unmoor")
PAYLOAD = np.arange(16, dtype=np.float32).tobytes()
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 16]}
PREFACE, FRAME_HEAD = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", struct.Struct(">BHBBI")
DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
Ask = Callable[[], Awaitable[bytes]]


@asynccontextmanager
async def over_http(port: int) -> AsyncIterator[Ask]:
    inputs = [{**TENSOR, "parameters": {"binary_data_size": len(PAYLOAD)}}]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    request = (
        f"POST /v2/models/echo/infer HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n"
        f"Inference-Header-Content-Length: {len(header)}\r\n"
        f"Content-Length: {len(header) + len(PAYLOAD)}\r\n\r\n{header}"
    ).encode() + PAYLOAD
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def ask() -> bytes:
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        return await reader.readexactly(int(head.partition(b"\ncontent-length:")[2].partition(b"\r")[0]))

    yield ask
    writer.close()


@asynccontextmanager
async def over_grpc(port: int) -> AsyncIterator[Ask]:
    """Just enough HTTP/2 for one call at a time. grpcio's client costs about as much as the server under test."""
    message = service_pb2.ModelInferRequest(model_name="echo", inputs=[TENSOR], raw_input_contents=[PAYLOAD])
    body = struct.pack(">BI", 0, message.ByteSize()) + message.SerializeToString()
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/inference.GRPCInferenceService/ModelInfer",
        ":authority": f"127.0.0.1:{port}",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    headers = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()).encode()
    streams = itertools.count(1, 2)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(PREFACE + frame(SETTINGS) + frame(WINDOW_UPDATE, payload=struct.pack(">I", 2**30)))

    async def ask() -> bytes:
        stream, answer = next(streams), b""
        writer.write(frame(HEADERS, END_HEADERS, stream, headers) + frame(DATA, END_STREAM, stream, body))
        while True:
            high, low, kind, flags, _ = FRAME_HEAD.unpack(await reader.readexactly(FRAME_HEAD.size))
            payload = await reader.readexactly(high << 16 | low)
            if kind == DATA:
                answer += payload
            elif kind == HEADERS and flags & END_STREAM:
                return answer
            elif kind in (SETTINGS, PING) and not flags & ACK:
                writer.write(frame(kind, ACK, payload=payload if kind == PING else b""))

    yield ask
    writer.close()


def frame(kind: int, flags: int = 0, stream: int = 0, payload: bytes = b"") -> bytes:
    return FRAME_HEAD.pack(0, len(payload), kind, flags, stream) + payload


async def latencies(connect: Callable, port: int, clients: int, seconds: float) -> list[float]:
    """Each client sends its next request as soon as it has an answer."""
    times = []

    async def keep_asking(ask: Ask, until: float) -> None:
        while (start := time.perf_counter()) < until:
            if PAYLOAD not in await ask():
                raise SystemExit("The server did not echo its input.")
            times.append(time.perf_counter() - start)

    async with AsyncExitStack() as stack:
        asks = [await stack.enter_async_context(connect(port)) for _ in range(clients)]
        until = time.perf_counter() + seconds
        await asyncio.gather(*(keep_asking(ask, until) for ask in asks))
    return times


def cpu_seconds(pid: int) -> float:
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in [root, *root.children(recursive=True)])


async def measure(host: str, clients: int, seconds: float) -> list[tuple[float, float, float]]:
    """For HTTP and gRPC: one client's median latency, and under load, the rate and the server's CPU per request."""
    http_port, grpc_port, metrics_port = free_ports(3)
    command = [pytriton_env.python(), "-m", "benchmarks.echo_server", host, http_port, grpc_port, metrics_port]
    figures = []
    with server(command, http_port, "/v2/models/echo/ready", pytriton_env.variables()) as pid:
        for connect, port in ((over_http, http_port), (over_grpc, grpc_port)):
            await latencies(connect, port, clients, seconds / 4)
            alone = statistics.median(await latencies(connect, port, 1, seconds))
            before = cpu_seconds(pid)
            count = len(await latencies(connect, port, clients, seconds))
            figures.append((alone * 1e6, count / seconds, (cpu_seconds(pid) - before) / count * 1e6))
    return figures


async def compare(clients: int, seconds: float, rounds: int) -> None:
    runs = np.array([[await measure(host, clients, seconds) for host in HOSTS] for _ in range(rounds)])
    theirs, ours = np.median(runs, axis=0)
    names = ("Latency, 1 client (µs)", f"Requests/s, {clients} clients", "Server CPU per request (µs)")
    print("| Protocol | Measure | PyTriton | Unmoor | Unmoor / PyTriton |\n|---|---|--:|--:|--:|")
    for row, protocol in enumerate(("HTTP", "gRPC")):
        for name, their, our in zip(names, theirs[row], ours[row], strict=True):
            print(f"| {protocol} | {name} | {their:.0f} | {our:.0f} | {our / their:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="the hosts take turns, and the median counts")
    uvloop.run(compare(**vars(parser.parse_args())))
