"""A Triton-style server's gRPC service."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from unmoor.client.address import Address
from unmoor.client.connection import CONTROL_TIMEOUT, Connection, Tensors
from unmoor.client.tensors import output_array
from unmoor.errors import ServerError
from unmoor.serve.tensors import datatype_of, to_raw

_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


class GrpcConnection(Connection):
    def __init__(self, address: Address) -> None:
        self.address = address
        self._channel = open_channel(address, grpc)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def health(self) -> dict[str, bool]:
        return {"live": self._call("ServerLive").live, "ready": self._call("ServerReady").ready}

    def config(self, model: str) -> dict[str, Any]:
        return MessageToDict(self._call("ModelConfig", name=model).config, preserving_proto_field_name=True)

    def load(self, model: str) -> None:
        self._call("RepositoryModelLoad", timeout=None, model_name=model)

    def unload(self, model: str) -> None:
        self._call("RepositoryModelUnload", timeout=None, model_name=model)

    def infer(self, model: str, inputs: Tensors, decoupled: bool = False) -> Iterator[Tensors]:
        # The stream serves both kinds of model. It carries one request, so its end is the end of the answer.
        requests = iter([infer_request(model, inputs)])
        call = self._stub.ModelStreamInfer(requests, metadata=tuple(self.address.headers.items()))
        try:
            with reporting(self.address):
                yield from filter(None, map(outputs_of, call))
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: str, timeout: float | None = CONTROL_TIMEOUT, **fields: str) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        with reporting(self.address):
            return getattr(self._stub, method)(request, timeout=timeout, metadata=tuple(self.address.headers.items()))


def open_channel(address: Address, flavour: Any) -> Any:
    """`flavour` is the module `grpc` or `grpc.aio`."""
    if not address.tls:
        return flavour.insecure_channel(address.authority, _CHANNEL_OPTIONS)
    roots = os.environ.get("SSL_CERT_FILE")  # which the HTTP client honours too
    credentials = grpc.ssl_channel_credentials(Path(roots).read_bytes() if roots else None)
    return flavour.secure_channel(address.authority, credentials, _CHANNEL_OPTIONS)


def infer_request(model: str, inputs: Tensors) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        request.raw_input_contents.append(to_raw(array))
    return request


def outputs_of(message: Any) -> Tensors:
    if message.error_message:
        raise ServerError(f"The server reports: {message.error_message}")
    outputs = zip(message.infer_response.outputs, message.infer_response.raw_output_contents, strict=True)
    return {out.name: output_array(out.name, out.datatype, tuple(out.shape), raw) for out, raw in outputs}


@contextmanager
def reporting(address: Address) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.UNAVAILABLE and "failed to connect" in details:
            raise address.unreachable(details.rpartition(f"{address.port}: ")[2]) from error
        remedy = " Pass --api-key, or set UNMOOR_API_KEY." if code == grpc.StatusCode.UNAUTHENTICATED else ""
        raise ServerError(f"The server answered {code.name}: {details}{remedy}") from error
