"""Sockets, and the HTTP and gRPC servers that listen on them."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import grpc
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from unmoor.errors import ServerError
from unmoor.serve.limits import MAX_BODY_BYTES, PATIENCE_SECONDS
from unmoor.serve.registry import DRAIN_SECONDS

MAX_HEAD_BYTES = 1 << 20
Tls = tuple[Path, Path]  # the certificate chain and its private key

# gRPC stops once its calls are over, without waiting for their handlers, and then warns of each that returns late.
logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: "due to server stop" not in str(record.msg))


def bind(host: str, port: int, protocol: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, None, family)[0][4][0], port), family=family)
    except socket.gaierror as error:
        raise ServerError(f"Cannot listen on {host}: {error.strerror}. Choose another --host.") from None
    except OverflowError:
        raise ServerError(f"The {protocol} port must be from 0 to 65535, not {port}.") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        remedy = f"Stop what is using it, or choose another --{protocol.lower()}-port or --host."
        raise ServerError(f"Cannot listen for {protocol} on port {port} of {host}: {cause}. {remedy}") from None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_tls(tls: Tls) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*tls, password="")
    except OSError as error:
        raise ServerError(f"{tls[0]} and {tls[1]} are not a PEM certificate and its unencrypted key: {error}") from None


class _LimitedHttp(HttpToolsProtocol):
    """Uvicorn would buffer a header of any length, and wait for ever for a client that neither sends nor reads."""

    _head_bytes = _moves = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._drop_if_stalled(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._moves += 1
        super().resume_writing()

    def _drop_if_stalled(self, earlier: object) -> None:
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        clients_turn = unsent or cycle is None or cycle.response_complete or (cycle.more_body and not self.pipeline)
        stall = (self._moves, unsent) if clients_turn else None
        if stall and stall == earlier:
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(PATIENCE_SECONDS, self._drop_if_stalled, stall)

    def data_received(self, data: bytes | memoryview) -> None:
        self._moves += 1
        super().data_received(data)
        in_head = self.scope is not None and "method" not in self.scope
        self._head_bytes = self._head_bytes + len(data) if in_head else 0
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")


class HttpListener:
    """Uvicorn without its main loop, which would wake ten times a second and take over the signals."""

    def __init__(self, application: ASGIApp, sock: socket.socket, tls: Tls | None = None) -> None:
        config = uvicorn.Config(
            application,
            http=_LimitedHttp,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=PATIENCE_SECONDS,
            ssl_certfile=tls and tls[0],
            ssl_keyfile=tls and tls[1],
        )
        config.load()
        self._socket = sock
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self.port: int = sock.getsockname()[1]

    async def start(self) -> None:
        await self._server.startup([self._socket])

    async def drain(self, idle: Awaitable[None]) -> None:
        """Takes no new request, and returns when the open ones are answered. `idle` says that the models are done."""
        await self._server.shutdown()

    async def abort(self) -> None:
        for server in self._server.servers:
            server.close()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # uvicorn learns that they are gone, and expects no answers
        for task in (tasks := list(self._server.server_state.tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class GrpcListener:
    def __init__(self, handlers: list[grpc.GenericRpcHandler], sock: socket.socket, tls: Tls | None) -> None:
        """gRPC cannot adopt a socket, and does not say why a bind failed, so `sock` only held the port for it."""
        options = [
            ("grpc.so_reuseport", 0),  # or two servers would share the port, each getting some of the calls
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ]
        self._server = grpc.aio.server(handlers=handlers, options=options)
        host, self.port = sock.getsockname()[:2]
        sock.close()
        try:
            if tls:
                credentials = grpc.ssl_server_credentials([(tls[1].read_bytes(), tls[0].read_bytes())])
                self._server.add_secure_port(address(host, self.port), credentials)
            else:
                self._server.add_insecure_port(address(host, self.port))
        except RuntimeError:
            raise ServerError(f"Cannot listen for gRPC on port {self.port}. Choose another --grpc-port.") from None

    async def start(self) -> None:
        await self._server.start()

    async def drain(self, idle: Awaitable[None]) -> None:
        stopping = asyncio.ensure_future(self._server.stop(DRAIN_SECONDS))
        await idle
        await asyncio.wait([stopping], timeout=1)  # for the last replies to leave; an idle stream never ends by itself

    async def abort(self) -> None:
        await self._server.stop(None)


Listener = HttpListener | GrpcListener
