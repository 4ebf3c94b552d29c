"""KServe v2 and Triton's extensions to it, over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as pb

from unmoor.errors import NotFoundError, OverloadedError
from unmoor.serve.access import Access, Needs
from unmoor.serve.failures import UnsupportedError, failure_of
from unmoor.serve.kserve import config
from unmoor.serve.kserve.messages import fill_response, parse_message, read_request
from unmoor.serve.kserve.parameters import EMPTY_FINAL, MAX_ID_LENGTH, check_load_parameters
from unmoor.serve.limits import PATIENCE_SECONDS
from unmoor.serve.memory import SMALL_BODY_BYTES, Bodies
from unmoor.serve.registry import Registry
from unmoor.serve.threads import off_loop, parsing_size

SERVICE = "inference.GRPCInferenceService"
MAX_REQUESTS_PER_STREAM = 1024  # at once; the stream is not read further until one ends
_CALL_IS_OVER = (grpc.aio.BaseError, asyncio.InvalidStateError)  # the client went during a write


class KServeGrpc:
    """Messages arrive unparsed, so that access and limits are checked first."""

    def __init__(self, registry: Registry, access: Access, bodies: Bodies) -> None:
        self._registry, self._access, self._bodies = registry, access, bodies

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary: dict[str, tuple[Callable[[Any], Awaitable[Any]], Needs]] = {
            "ServerLive": (self._live, "nothing"),
            "ServerReady": (self._ready, "nothing"),
            "ModelReady": (self._model_ready, "nothing"),
            "ServerMetadata": (self._server_metadata, "key"),
            "ModelMetadata": (self._model_metadata, "key"),
            "ModelConfig": (self._config, "key"),
            "ModelStatistics": (self._statistics, "key"),
            "RepositoryIndex": (self._index, "key"),
            "RepositoryModelLoad": (self._load, "control"),
            "RepositoryModelUnload": (self._unload, "control"),
        }
        methods = {name: self._about(getattr(pb, f"{name}Request"), *row) for name, row in unary.items()}
        methods["ModelInfer"] = self._unary(self._infer, "key")
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream, None, _serialize)
        health = {"Check": self._about(health_pb2.HealthCheckRequest, self._health, "nothing")}
        return [
            grpc.method_handlers_generic_handler(SERVICE, methods),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]

    def _about(self, kind: Any, answer: Callable[[Any], Awaitable[Any]], needs: Needs) -> grpc.RpcMethodHandler:
        async def parse_and_answer(wire: bytes) -> Any:
            return await answer(await _parsed(kind, wire))

        return self._unary(parse_and_answer, needs)

    def _unary(self, answer: Callable[[bytes], Awaitable[Any]], needs: Needs) -> grpc.RpcMethodHandler:
        async def handle(wire: bytes, context: ServicerContext) -> Any:
            try:
                self._check_access(needs, context)
                return await answer(wire)
            except Exception as error:
                return _set_status(context, error)

        return grpc.unary_unary_rpc_method_handler(handle, None, _serialize)

    def _check_access(self, needs: Needs, context: ServicerContext) -> None:
        metadata = dict(context.invocation_metadata()) if self._access.api_key else {}
        self._access.check(needs, metadata.get("authorization", "").encode())

    async def _infer(self, wire: bytes) -> Any:
        self._bodies.hold(len(wire))
        message = await _parsed(pb.ModelInferRequest, wire)
        served = self._registry.get(message.model_name, message.model_version)
        signature = served.tensor_model.signature
        if signature.decoupled:
            raise UnsupportedError(f"Model {served.name!r} is decoupled; use ModelStreamInfer.")
        outputs = await served.answer(await served.prepare(parsing_size(wire), read_request, signature, message))
        response = pb.ModelInferResponse()
        fill_response(response, served, message.id, outputs)
        return response

    async def _stream(self, messages: AsyncIterator[bytes], context: ServicerContext) -> None:
        try:
            self._check_access("key", context)
            await _Stream(self._registry, self._bodies, context).run(messages)
        except Exception as error:
            _set_status(context, error)

    async def _live(self, request: Any) -> Any:
        return pb.ServerLiveResponse(live=self._registry.live)

    async def _ready(self, request: Any) -> Any:
        return pb.ServerReadyResponse(ready=self._registry.ready)

    async def _model_ready(self, request: Any) -> Any:
        return pb.ModelReadyResponse(ready=self._registry.is_ready(request.name, request.version))

    async def _health(self, request: Any) -> Any:
        if request.service not in ("", SERVICE):
            raise NotFoundError(f"Unknown service {request.service!r}.")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._registry.ready else "NOT_SERVING")

    async def _server_metadata(self, request: Any) -> Any:
        return pb.ServerMetadataResponse(**config.server_metadata())

    async def _model_metadata(self, request: Any) -> Any:
        return pb.ModelMetadataResponse(**config.model_metadata(self._registry, request.name, request.version))

    async def _config(self, request: Any) -> Any:
        served = self._registry.get(request.name, request.version)
        return pb.ModelConfigResponse(config=config.model_config(served.name, served.tensor_model.signature))

    async def _statistics(self, request: Any) -> Any:
        return pb.ModelStatisticsResponse(**config.model_statistics(self._registry, request.name, request.version))

    async def _index(self, request: Any) -> Any:
        return pb.RepositoryIndexResponse(models=await self._registry.index(request.ready))

    async def _load(self, request: Any) -> Any:
        check_load_parameters(request.parameters)
        await self._registry.load(request.model_name)
        return pb.RepositoryModelLoadResponse()

    async def _unload(self, request: Any) -> Any:
        await self._registry.unload(request.model_name)
        return pb.RepositoryModelUnloadResponse()


class _Stream:
    """One ModelStreamInfer call. Its requests run side by side, and end with it if it is cancelled."""

    def __init__(self, registry: Registry, bodies: Bodies, context: ServicerContext) -> None:
        self._registry, self._bodies, self._context = registry, bodies, context
        self._errors_end_call = dict(context.invocation_metadata()).get("triton_grpc_error", "").lower() == "true"
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._room = asyncio.Semaphore(MAX_REQUESTS_PER_STREAM)
        self._patience = asyncio.timeout(None)
        self._call_later = asyncio.get_running_loop().call_later

    async def run(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async with self._patience, asyncio.TaskGroup() as requests:
                async for wire in messages:
                    await self._room.acquire()
                    if len(wire) > SMALL_BODY_BYTES:  # even a refused one stays in memory until its reply is written
                        async with self._writing:
                            pass
                    requests.create_task(self._serve(await _parsed(pb.ModelInferRequest, wire), wire))
        except TimeoutError:
            raise OverloadedError(f"The client has read nothing for {PATIENCE_SECONDS} s.") from None
        except ExceptionGroup as errors:
            if failures := errors.split(_CALL_IS_OVER)[1]:
                raise failures.exceptions[0] from None

    async def _serve(self, message: Any, wire: bytes) -> None:
        try:
            self._bodies.hold(len(wire))
            served = self._registry.get(message.model_name, message.model_version)
            signature = served.tensor_model.signature
            request = await served.prepare(parsing_size(wire), read_request, signature, message)
            async with aclosing(served.infer(request)) as replies:
                async for outputs, final in replies:
                    if final and not outputs and signature.decoupled and not _wants_empty_final(message):
                        continue
                    reply = pb.ModelStreamInferResponse()
                    fill_response(reply.infer_response, served, message.id, outputs)
                    await self._write(reply, final)
        except _CALL_IS_OVER:
            raise
        except Exception as error:
            await self._fail(message, error)
        finally:
            self._room.release()

    async def _fail(self, message: Any, error: Exception) -> None:
        if self._errors_end_call:
            async with self._writing:
                raise error
        heading = {"model_name": message.model_name[:MAX_ID_LENGTH], "id": message.id[:MAX_ID_LENGTH]}
        reply = pb.ModelStreamInferResponse(error_message=failure_of(error).message, infer_response=heading)
        await self._write(reply, True)

    async def _write(self, reply: Any, final: bool) -> None:
        reply.infer_response.parameters["triton_final_response"].bool_param = final
        async with self._writing:
            giving_up = self._call_later(PATIENCE_SECONDS, self._patience.reschedule, 0)
            try:
                await self._context.write(reply)
            finally:
                giving_up.cancel()


def _parsed(kind: Any, wire: bytes) -> Awaitable[Any]:
    return off_loop(parsing_size(wire), parse_message, kind, wire)


def _wants_empty_final(message: Any) -> bool:
    return EMPTY_FINAL in message.parameters and message.parameters[EMPTY_FINAL].bool_param


def _serialize(message: Any) -> Any:
    return message.SerializeToString()


def _set_status(context: ServicerContext, error: Exception) -> None:
    """`abort` would keep the request in a cycle with its exception."""
    failure = failure_of(error)
    context.set_code(grpc.StatusCode[failure.grpc_code])
    context.set_details(failure.message)
