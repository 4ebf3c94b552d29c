"""The server: one thread and one event loop for every protocol."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import uvloop

from unmoor.errors import ServerError
from unmoor.serve import metrics, openai, web
from unmoor.serve.access import Access, check_key
from unmoor.serve.http import Application, Route
from unmoor.serve.kserve.grpc_service import KServeGrpc
from unmoor.serve.kserve.http_routes import KServeHttp
from unmoor.serve.listeners import GrpcListener, HttpListener, Listener, Tls, address, bind, check_tls
from unmoor.serve.memory import Bodies
from unmoor.serve.registry import DRAIN_SECONDS, Registry, Repository

logger = logging.getLogger(__name__)

_SIGNAL_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """A port of 0 is any free one, and None turns that protocol off."""

    host: str = "127.0.0.1"
    http_port: int | None = 8000
    grpc_port: int | None = 8001
    metrics_port: int | None = 8002
    api_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        check_key(self.api_key)

    def tls(self) -> Tls | None:
        if self.tls_cert and self.tls_key:
            check_tls((self.tls_cert, self.tls_key))
            return self.tls_cert, self.tls_key
        if self.tls_cert or self.tls_key:
            raise ServerError("TLS needs both --tls-cert and --tls-key.")
        return None


@dataclass(frozen=True)
class Ports:
    http: int | None = None
    grpc: int | None = None
    metrics: int | None = None


def http_routes(registry: Registry) -> list[Route]:
    return [*KServeHttp(registry).routes(), *openai.routes(registry), *web.routes(registry)]


def warn_if_open(options: ServerOptions, loopback: bool) -> None:
    if not loopback and not options.api_key:
        logger.warning("Anyone who can reach %s can use this server. Guard it with --api-key.", options.host)


class Server:
    """Listens first and then loads the models named in `load`, or else all. It runs once."""

    def __init__(
        self, repository: Repository, options: ServerOptions | None = None, load: Sequence[str] | None = None
    ) -> None:
        self.options = options or ServerOptions()
        self.ports = Ports()
        self._registry = Registry(repository)
        self._load = load
        self._thread = threading.Thread(target=self._main, name="unmoor-server", daemon=True)
        self._started: Future[None] = Future()
        self._stopped: Future[None] = Future()
        self._stop_asked: Future[None] = Future()
        self._abort_asked: Future[None] = Future()

    def start(self) -> Self:
        """Serves from another thread. Returns once ready; raises if a port is taken or no model could be loaded."""
        self._thread.start()
        try:
            _wait_for(self._started)
        except BaseException:
            self.stop(drain=False)
            raise
        return self

    def wait(self) -> None:
        """Blocks until the server has stopped. On the main thread, SIGTERM drains it and Ctrl-C stops it at once."""
        with self._stopping_on_signals():
            _wait_for(self._stopped)

    def run(self, on_ready: Callable[[], None] | None = None) -> None:
        with self._stopping_on_signals():
            self.start()
            if on_ready and not self._stop_asked.done():
                on_ready()
            _wait_for(self._stopped)

    def stop(self, drain: bool = True) -> None:
        """Lets the requests in flight finish, or cancels them, and then closes the models."""
        self._ask_to_stop(drain)
        if self._thread.is_alive():
            _wait_for(self._stopped)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.stop(drain=kind is None)

    def _ask_to_stop(self, drain: bool = True) -> None:
        for asked in (self._stop_asked,) if drain else (self._abort_asked, self._stop_asked):
            with contextlib.suppress(InvalidStateError):
                asked.set_result(None)

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            stack.callback(self.stop, drain=False)
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop())
                stack.callback(signal.signal, signal.SIGTERM, previous)
            yield

    def _main(self) -> None:
        try:
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                runner.run(self._serve())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            if not self._started.done():
                self._started.set_result(None)  # stopped while loading
            self._stopped.set_result(None)

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._registry.close)
            listeners = self._listeners()
            for listener in listeners.values():
                await listener.start()
                stack.push_async_callback(listener.abort)
            self.ports = Ports(**{protocol.lower(): listener.port for protocol, listener in listeners.items()})
            if await _unless(self._stop_asked, self._registry.start(self._load)):
                places = [f"{name} on {address(self.options.host, each.port)}" for name, each in listeners.items()]
                logger.info("Ready: %s", ", ".join(places))
                self._started.set_result(None)
                await asyncio.wrap_future(self._stop_asked)
            await _unless(self._abort_asked, self._drain(listeners.values()))

    async def _drain(self, listeners: Iterable[Listener]) -> None:
        idle = asyncio.ensure_future(self._registry.drain())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(idle, *(listener.drain(idle) for listener in listeners))

    def _listeners(self) -> dict[str, Listener]:
        options, registry, tls = self.options, self._registry, self.options.tls()
        ports = {"HTTP": options.http_port, "gRPC": options.grpc_port, "metrics": options.metrics_port}
        with contextlib.ExitStack() as stack:
            sockets = {
                protocol: stack.enter_context(bind(options.host, port, protocol))
                for protocol, port in ports.items()
                if port is not None
            }
            loopback = all(ipaddress.ip_address(sock.getsockname()[0]).is_loopback for sock in sockets.values())
            guards = Access(options.api_key, loopback), Bodies()
            warn_if_open(options, loopback)
            builders: dict[str, Callable[[socket.socket], Listener]] = {
                "HTTP": lambda sock: HttpListener(Application(http_routes(registry), *guards), sock, tls),
                "gRPC": lambda sock: GrpcListener(KServeGrpc(registry, *guards).handlers(), sock, tls),
                "metrics": lambda sock: HttpListener(Application(metrics.routes(registry), *guards), sock),
            }
            listeners = {protocol: builders[protocol](sock) for protocol, sock in sockets.items()}
            stack.pop_all()
        return listeners


def _wait_for(future: "Future[None]") -> None:
    """A signal that lands on another thread, or just before a wait, does not wake this one to handle it."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_SIGNAL_SECONDS)
    future.result()


async def _unless(interruption: "Future[None]", work: Awaitable[None]) -> bool:
    """Does the work, and says whether it ended before the interruption."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task, asyncio.wrap_future(interruption)], return_when=asyncio.FIRST_COMPLETED)
    if task.cancel():
        return False
    task.result()
    return True
