"""Sends a request, and notes when each part of the answer arrives.

The client may share its cores with the server, so nothing is decoded while the clock runs.
"""

import asyncio
import ssl
from dataclasses import dataclass, field
from time import perf_counter
from typing import Protocol, cast

import httptools

from unmoor.client.address import Address
from unmoor.client.connection import CONTROL_TIMEOUT
from unmoor.errors import ServerError


@dataclass(slots=True)
class Recording:
    sent: float = 0.0
    ended: float = 0.0
    chunks: list[tuple[float, bytes]] = field(default_factory=list)
    status: int = 200
    error: ServerError | None = None


class Lane(Protocol):
    """One connection, which carries one request at a time."""

    async def exchange(self, request: bytes, recording: Recording) -> None: ...

    async def close(self) -> None: ...


async def record(lane: Lane, request: bytes) -> Recording:
    recording = Recording(sent=perf_counter())
    try:
        await lane.exchange(request, recording)
    except ServerError as error:
        recording.error = error
    recording.ended = perf_counter()
    return recording


class GrpcLane:
    def __init__(self, address: Address) -> None:
        import grpc

        from unmoor.client.over_grpc import open_channel

        self._address = address
        self._channel = open_channel(address, grpc.aio)
        self._stream = self._channel.unary_stream("/inference.GRPCInferenceService/ModelStreamInfer")

    async def exchange(self, request: bytes, recording: Recording) -> None:
        from unmoor.client.over_grpc import reporting

        # On the wire this is a stream of one request, which the server ends after its last response.
        with reporting(self._address):
            async for message in self._stream(request, metadata=tuple(self._address.headers.items())):
                recording.chunks.append((perf_counter(), message))

    async def close(self) -> None:
        await self._channel.close()


class HttpLane:
    """A general HTTP client spends several times as long on each streamed token as this does."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None) -> None:
        self._address, self._tls = address, tls
        self._socket: _HttpSocket | None = None

    async def exchange(self, request: bytes, recording: Recording) -> None:
        loop = asyncio.get_running_loop()
        try:
            if self._socket is None or self._socket.transport.is_closing():
                async with asyncio.timeout(CONTROL_TIMEOUT):
                    host, port = self._address.host, self._address.port
                    _, self._socket = await loop.create_connection(_HttpSocket, host, port, ssl=self._tls)
            await self._socket.send(request, recording)
        except OSError as error:
            raise self._address.unreachable(str(error) or "timed out") from error

    async def close(self) -> None:
        if self._socket:
            self._socket.transport.abort()


def http_request(address: Address, route: str, body: bytes) -> bytes:
    headers = {"host": address.authority, "content-type": "application/json", "content-length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | address.headers).items())
    return f"POST {address.path}{route} HTTP/1.1\r\n{lines}\r\n".encode() + body


class _HttpSocket(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    def send(self, request: bytes, recording: Recording) -> asyncio.Future[None]:
        self._recording, self._done = recording, asyncio.get_running_loop().create_future()
        self._ends_with_connection = self._states_its_length = False
        self.transport.write(request)
        return self._done

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._now = perf_counter()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._finish(ConnectionError("the answer is not HTTP"))
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._done:
            self._finish(None if self._ends_with_connection and not exc else ConnectionError("the connection broke"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._states_its_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._recording.status = self._parser.get_status_code()
        self._ends_with_connection = not self._states_its_length

    def on_body(self, body: bytes) -> None:
        self._recording.chunks.append((self._now, body))

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._finish(None)

    def _finish(self, error: OSError | None) -> None:
        if self._done is None or self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)
