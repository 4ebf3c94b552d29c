"""KServe v2 and Triton's extensions to it, over gRPC."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NoReturn

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as pb

from unmoor.errors import NotFoundError, RequestError
from unmoor.serve.access import Access, Needs
from unmoor.serve.failures import Failure, UnsupportedError, failure_of
from unmoor.serve.json_input import MAX_VALUES
from unmoor.serve.kserve import config
from unmoor.serve.kserve.parameters import EMPTY_FINAL, check_load_parameters, check_tensor_parameters, model_parameters
from unmoor.serve.registry import Registry, Served
from unmoor.serve.tensors import Signature, TensorRequest, Tensors, datatype_of, from_items, from_raw, to_raw

SERVICE = "inference.GRPCInferenceService"
MAX_REQUESTS_PER_STREAM = 1024  # at once; the stream is not read further until one ends
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class KServeGrpc:
    def __init__(self, registry: Registry, access: Access) -> None:
        self._registry = registry
        self._access = access

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary: dict[str, tuple[Callable[[Any], Awaitable[Any]], Needs]] = {
            "ServerLive": (self._live, "nothing"),
            "ServerReady": (self._ready, "nothing"),
            "ModelReady": (self._model_ready, "nothing"),
            "ServerMetadata": (self._server_metadata, "key"),
            "ModelMetadata": (self._model_metadata, "key"),
            "ModelConfig": (self._config, "key"),
            "ModelStatistics": (self._statistics, "key"),
            "ModelInfer": (self._infer, "key"),
            "RepositoryIndex": (self._index, "key"),
            "RepositoryModelLoad": (self._load, "control"),
            "RepositoryModelUnload": (self._unload, "control"),
        }
        methods = {name: self._unary(getattr(pb, f"{name}Request"), *row) for name, row in unary.items()}
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._stream, pb.ModelInferRequest.FromString, _serialize
        )
        health = {"Check": self._unary(health_pb2.HealthCheckRequest, self._health, "nothing")}
        return [
            grpc.method_handlers_generic_handler(SERVICE, methods),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]

    def _unary(self, request_type: Any, answer: Callable[[Any], Awaitable[Any]], needs: Needs) -> grpc.RpcMethodHandler:
        async def handle(request: Any, context: ServicerContext) -> Any:
            try:
                self._check_access(needs, context)
                return await answer(request)
            except Exception as error:
                await _abort(context, failure_of(error))

        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, _serialize)

    def _check_access(self, needs: Needs, context: ServicerContext) -> None:
        metadata = dict(context.invocation_metadata()) if self._access.api_key else {}
        self._access.check(needs, metadata.get("authorization", "").encode())

    async def _infer(self, message: Any) -> Any:
        served = self._registry.get(message.model_name, message.model_version)
        signature = served.tensor_model.signature
        if signature.decoupled:
            raise UnsupportedError(f"Model {served.name!r} is decoupled; use ModelStreamInfer.")
        outputs = await served.answer(_read_request(signature, message))
        response = pb.ModelInferResponse()
        _fill_response(response, served, message.id, outputs)
        return response

    async def _stream(self, messages: AsyncIterator[Any], context: ServicerContext) -> None:
        try:
            self._check_access("key", context)
        except Exception as error:
            await _abort(context, failure_of(error))
        await _Stream(self._registry, context).run(messages)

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

    def __init__(self, registry: Registry, context: ServicerContext) -> None:
        self._registry = registry
        self._context = context
        self._errors_end_call = dict(context.invocation_metadata()).get("triton_grpc_error", "").lower() == "true"
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._room = asyncio.Semaphore(MAX_REQUESTS_PER_STREAM)

    async def run(self, messages: AsyncIterator[Any]) -> None:
        try:
            async with asyncio.TaskGroup() as requests:
                async for message in messages:
                    await self._room.acquire()
                    requests.create_task(self._serve(message))
        except* (grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # the call is over: it was aborted here, or the client went during a write

    async def _serve(self, message: Any) -> None:
        try:
            served = self._registry.get(message.model_name, message.model_version)
            signature = served.tensor_model.signature
            async with aclosing(served.infer(_read_request(signature, message))) as replies:
                async for outputs, final in replies:
                    if final and not outputs and signature.decoupled and not _wants_empty_final(message):
                        continue
                    reply = pb.ModelStreamInferResponse()
                    _fill_response(reply.infer_response, served, message.id, outputs)
                    await self._write(reply, final)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise
        except Exception as error:
            await self._fail(message, failure_of(error))
        finally:
            self._room.release()

    async def _fail(self, message: Any, failure: Failure) -> None:
        if self._errors_end_call:
            async with self._writing:
                await _abort(self._context, failure)
        heading = {"model_name": message.model_name, "id": message.id}
        await self._write(pb.ModelStreamInferResponse(error_message=failure.message, infer_response=heading), True)

    async def _write(self, reply: Any, final: bool) -> None:
        reply.infer_response.parameters["triton_final_response"].bool_param = final
        async with self._writing:
            await self._context.write(reply)


def _wants_empty_final(message: Any) -> bool:
    return EMPTY_FINAL in message.parameters and message.parameters[EMPTY_FINAL].bool_param


def _serialize(message: Any) -> Any:
    return message.SerializeToString()


async def _abort(context: ServicerContext, failure: Failure) -> NoReturn:
    # The text travels in a header, and a client drops a call whose headers are large.
    await context.abort(grpc.StatusCode[failure.grpc_code], failure.message.encode()[:2000].decode(errors="ignore"))
    raise AssertionError("abort() always raises")


def _read_request(signature: Signature, message: Any) -> TensorRequest:
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError("raw_input_contents must hold every input, or none.")
    inputs: Tensors = {}
    for number, tensor in enumerate(message.inputs):
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
        signature.admit(name, datatype, shape, inputs)
        check_tensor_parameters(name, tensor.parameters)
        if raw and tensor.HasField("contents"):
            raise RequestError(f"Input {name!r} has contents, which cannot be mixed with raw_input_contents.", name)
        if raw:
            inputs[name] = from_raw(name, datatype, shape, raw[number])
        elif datatype in _CONTENTS and math.prod(shape) <= MAX_VALUES:
            inputs[name] = from_items(name, datatype, shape, getattr(tensor.contents, _CONTENTS[datatype]))
        else:
            raise RequestError(f"Input {name!r} must be sent in raw_input_contents, for its datatype or size.", name)
    for tensor in message.outputs:
        check_tensor_parameters(tensor.name, tensor.parameters)
    parameters = {key: value for key, choice in message.parameters.items() for _, value in choice.ListFields()}
    return TensorRequest(inputs, model_parameters(parameters), {tensor.name: None for tensor in message.outputs})


def _fill_response(response: Any, served: Served, request_id: str, outputs: Tensors) -> None:
    response.model_name, response.model_version, response.id = served.name, served.version, request_id
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        response.raw_output_contents.append(to_raw(array))
