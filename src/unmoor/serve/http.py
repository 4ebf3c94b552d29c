"""The ASGI application, and what it does for every route: access, limits, errors and disconnects."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from unmoor.errors import NotFoundError, RequestError
from unmoor.serve.access import Access, Needs
from unmoor.serve.failures import Failure, MethodError, TooLargeError, failure_of
from unmoor.serve.limits import MAX_BODY_BYTES
from unmoor.serve.memory import Bodies
from unmoor.serve.threads import off_loop

EVENTS_PER_TURN = 64  # sending need not wait, so a stream that always has more would keep the loop to itself
WATCH_AFTER_SECONDS = 0.02  # a quicker request is spared the task that watches for a disconnect
ZLIB_WINDOWS = {"gzip": 31, "deflate": 15}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_TOO_LARGE = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB."


ErrorBody = Callable[[Failure], dict[str, Any]]


def plain_error(failure: Failure) -> dict[str, Any]:
    return {"error": failure.message}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Request, bytes], Awaitable[Response]]  # cancelled if the client disconnects
    needs: Needs = "key"
    error_body: ErrorBody = plain_error


class Application:
    def __init__(self, routes: Iterable[Route], access: Access, bodies: Bodies) -> None:
        self._routes = [(compile_path(route.path)[0].match, route) for route in routes]
        self._access, self._bodies = access, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_body: ErrorBody = plain_error
        watch = _DisconnectWatch(receive)
        try:
            try:
                route = self._route(scope)
                error_body, headers = route.error_body, dict(scope["headers"])
                self._access.check_browser(headers.get(b"host", b""), headers.get(b"origin"))
                self._access.check(route.needs, headers.get(b"authorization", b""))
                body = await _read_body(headers, receive, self._bodies) if route.method == "POST" else b""
                watch.start()
                if body and (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
                    body = await off_loop(16 * len(body), _decompress, body, encoding.decode("latin-1"))
                    self._bodies.hold(len(body))
                response = await route.handler(Request(scope), body)
            except Exception as error:
                failure = failure_of(error)
                response = json_response(error_body(failure), failure.status)
                response.headers.update(ERROR_HEADERS.get(failure.status, {}))
            await response(scope, receive, send)
        except asyncio.CancelledError:
            pass  # the client has gone, or the server has closed the connection
        finally:
            watch.stop()

    def _route(self, scope: Scope) -> Route:
        path, methods = scope["path"], []
        for match, route in self._routes:
            if found := match(path):
                if route.method == scope["method"]:
                    scope["path_params"] = found.groupdict()
                    return route
                methods.append(route.method)
        if methods:
            raise MethodError(f"Method Not Allowed: use {methods[0]}.")
        raise NotFoundError("Not Found")


class _DisconnectWatch:
    """Cancels the current task when its client disconnects."""

    __slots__ = ("_pending", "_receive")

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def start(self) -> None:
        self._pending = asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, self._spawn, asyncio.current_task())

    def stop(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _spawn(self, task: "asyncio.Task[Any] | None") -> None:
        async def watch() -> None:
            if (await self._receive())["type"] == "http.disconnect" and task:
                task.cancel()

        self._pending = asyncio.create_task(watch())


async def _read_body(headers: dict[bytes, bytes], receive: Receive, bodies: Bodies) -> bytes:
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise TooLargeError(_TOO_LARGE)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise asyncio.CancelledError
        chunks.append(message["body"])
        more = message.get("more_body", False)
        size += len(chunks[-1])
        if size > MAX_BODY_BYTES:
            raise TooLargeError(_TOO_LARGE)
        bodies.hold(size)
    return b"".join(chunks)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ZLIB_WINDOWS:
        raise RequestError(f"Content-Encoding {encoding!r} is not supported; use gzip or deflate.")
    stream = zlib.decompressobj(ZLIB_WINDOWS[encoding])
    try:
        body = stream.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"The request body is not valid {encoding} data: {error}.") from None
    if len(body) > MAX_BODY_BYTES:
        raise TooLargeError(_TOO_LARGE)
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The request body is not one whole {encoding} stream.")
    return body


def json_response(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY), status, media_type="application/json")


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


async def event_stream(events: AsyncGenerator[bytes, None], error_body: ErrorBody) -> Response:
    """Server-sent events. An error before the first is raised here, to get a status; a later one ends the stream."""
    return _EventStream(await anext(events, b""), events, error_body)


class _EventStream(Response):
    """Starlette's StreamingResponse would watch for a disconnect a second time, and leave its generator open."""

    media_type = "text/event-stream"

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], error_body: ErrorBody) -> None:
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache"})
        self._first, self._rest, self._error_body = first, rest, error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last, sent = b"", 0
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            async for body in self._rest:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                sent += 1
                if sent % EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except Exception as error:
            last = event(self._error_body(failure_of(error)))
        finally:
            await self._rest.aclose()
        await send({"type": "http.response.body", "body": last})
