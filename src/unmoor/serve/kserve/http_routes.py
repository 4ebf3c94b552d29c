"""KServe v2 and Triton's extensions to it, over HTTP."""

import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from unmoor.errors import NotFoundError, RequestError
from unmoor.serve.failures import UnsupportedError, failure_of
from unmoor.serve.http import ERROR_HEADERS, ZLIB_WINDOWS, Route, event, event_stream, json_response, plain_error
from unmoor.serve.json_input import parse_object
from unmoor.serve.kserve import config
from unmoor.serve.kserve.bodies import generation_reply, member, read_generation, read_inference
from unmoor.serve.kserve.parameters import check_load_parameters
from unmoor.serve.registry import Registry
from unmoor.serve.served import Served
from unmoor.serve.tensors import TensorRequest
from unmoor.serve.threads import off_loop, parsing_size

JSON_LENGTH = "inference-header-content-length"


class KServeHttp:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def routes(self) -> list[Route]:
        """They are tried in order, so the busiest come first."""
        per_model = [
            route
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
            for route in (
                Route("POST", f"{model}/infer", self._infer),
                Route("POST", f"{model}/generate", self._generate),
                Route("POST", f"{model}/generate_stream", self._generate_stream),
                Route("GET", f"{model}/ready", self._model_ready, "nothing"),
                Route("GET", f"{model}/config", self._config),
                Route("GET", f"{model}/stats", self._statistics),
            )
        ]
        return [
            *per_model,
            Route("GET", "/v2/models/stats", self._statistics),
            Route("GET", "/v2/models/{name}", self._model_metadata),
            Route("GET", "/v2/models/{name}/versions/{version}", self._model_metadata),
            Route("GET", "/v2/health/live", self._live, "nothing"),
            Route("GET", "/v2/health/ready", self._ready, "nothing"),
            Route("GET", "/v2", self._server_metadata),
            Route("POST", "/v2/repository/index", self._index),
            Route("POST", "/v2/repository/models/{name}/load", self._load, "control"),
            Route("POST", "/v2/repository/models/{name}/unload", self._unload, "control"),
        ]

    async def _infer(self, request: Request, body: bytes) -> Response:
        served = self._registry.get(*_named(request))
        signature = served.tensor_model.signature
        if signature.decoupled:
            raise UnsupportedError(
                f"Model {served.name!r} is decoupled; use generate, generate_stream or a gRPC stream."
            )
        json_length = request.headers.get(JSON_LENGTH)
        inference = await served.prepare(parsing_size(body), read_inference, signature, body, json_length)
        content, tail = inference.reply(_heading(served, inference.id), await served.answer(inference.request))
        headers = {}
        if tail:
            headers[JSON_LENGTH] = str(len(content))
            content = b"".join([content, *tail])
        if encoding := _encoding(request.headers.get("accept-encoding", "")):
            headers["content-encoding"] = encoding
            content = await off_loop(len(content), zlib.compress, content, 1, ZLIB_WINDOWS[encoding])
        return Response(content, 200, headers, "application/octet-stream" if tail else "application/json")

    async def _read_generation(self, request: Request, body: bytes) -> tuple[Served, TensorRequest, dict[str, Any]]:
        served = self._registry.get(*_named(request))
        signature = served.tensor_model.signature
        generation, request_id = await served.prepare(parsing_size(body), read_generation, signature, body)
        return served, generation, _heading(served, request_id)

    async def _generate(self, request: Request, body: bytes) -> Response:
        served, generation, heading = await self._read_generation(request, body)
        return json_response(generation_reply(heading, await served.answer(generation)))

    async def _generate_stream(self, request: Request, body: bytes) -> Response:
        served, generation, heading = await self._read_generation(request, body)

        async def events() -> AsyncGenerator[bytes, None]:
            async with aclosing(served.infer(generation)) as replies:
                async for outputs, _ in replies:
                    if outputs:
                        yield event(generation_reply(heading, outputs))

        try:
            return await event_stream(events(), plain_error)
        except Exception as error:
            failure = failure_of(error)
            headers = ERROR_HEADERS.get(failure.status)
            return Response(event(plain_error(failure)), failure.status, headers, "text/event-stream")

    async def _live(self, request: Request, body: bytes) -> Response:
        return _verdict(self._registry.live, "A model's engine has failed.")

    async def _ready(self, request: Request, body: bytes) -> Response:
        return _verdict(self._registry.ready, "The server is not ready.")

    async def _model_ready(self, request: Request, body: bytes) -> Response:
        return _verdict(self._registry.is_ready(*_named(request)), "The model is not ready.")

    async def _server_metadata(self, request: Request, body: bytes) -> Response:
        return json_response(config.server_metadata())

    async def _model_metadata(self, request: Request, body: bytes) -> Response:
        return json_response(config.model_metadata(self._registry, *_named(request)))

    async def _config(self, request: Request, body: bytes) -> Response:
        served = self._registry.get(*_named(request))
        return json_response(config.model_config_json(served.name, served.tensor_model.signature))

    async def _statistics(self, request: Request, body: bytes) -> Response:
        try:
            return json_response(config.model_statistics(self._registry, *_named(request)))
        except NotFoundError as error:
            raise RequestError(str(error)) from None  # Triton answers 400 on this route

    async def _index(self, request: Request, body: bytes) -> Response:
        return json_response(await self._registry.index(member(await _options(body), "ready", bool, False)))

    async def _load(self, request: Request, body: bytes) -> Response:
        check_load_parameters(member(await _options(body), "parameters", dict, {}))
        await self._registry.load(request.path_params["name"])
        return Response(media_type="application/json")

    async def _unload(self, request: Request, body: bytes) -> Response:
        await self._registry.unload(request.path_params["name"])
        return Response(media_type="application/json")


def _named(request: Request) -> tuple[str, str]:
    return request.path_params.get("name", ""), request.path_params.get("version", "")


async def _options(body: bytes) -> dict[str, Any]:
    return await off_loop(parsing_size(body), parse_object, body or b"{}")


def _heading(served: Served, request_id: str) -> dict[str, Any]:
    return ({"id": request_id} if request_id else {}) | {"model_name": served.name, "model_version": served.version}


def _verdict(good: bool, complaint: str) -> Response:
    """The protocol says no with a 4xx."""
    return Response(media_type="text/plain") if good else json_response({"error": complaint}, 400)


@lru_cache(16)
def _encoding(accepted: str) -> str | None:
    for choice in accepted.lower().replace(" ", "").split(","):
        name, weighted, weight = choice.partition(";q=")
        if name in ZLIB_WINDOWS and (not weighted or weight.strip("0.")):
            return name
    return None
