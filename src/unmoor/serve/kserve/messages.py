"""The messages of KServe's gRPC service."""

import math
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest

from unmoor.errors import RequestError
from unmoor.serve.failures import TooLargeError
from unmoor.serve.json_input import MAX_VALUES
from unmoor.serve.kserve.parameters import check_tensor_parameters, checked_id, model_parameters
from unmoor.serve.served import Served
from unmoor.serve.tensors import Signature, TensorRequest, Tensors, datatype_of, from_items, from_raw, to_raw

MAX_FIELDS = 4096
MAX_STRUCTURED_BYTES = 8 << 20  # in all but raw_input_contents
_NUMBER, _SIZED = 0, 2  # protobuf's wire types
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def parse_message(kind: Any, wire: bytes) -> Any:
    try:
        if len(wire) > 2 * MAX_FIELDS:
            _check_outline(wire)
        return kind.FromString(wire)
    except DecodeError:
        raise RequestError(f"The message is not a valid {kind.__name__}.") from None


def _check_outline(wire: bytes) -> None:
    """Protobuf has no such limit. It makes a hundred bytes of an empty field's two, and holds the interpreter."""
    position = fields = structured = 0
    while position < len(wire):
        tag, position = _varint(wire, position)
        size, position = _varint(wire, position)
        if tag & 7 == _SIZED:
            position += size
            structured += 0 if tag >> 3 == ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER else size
        if position > len(wire) or tag & 7 not in (_NUMBER, _SIZED):
            raise DecodeError
        fields += 1
        if fields > MAX_FIELDS or structured > MAX_STRUCTURED_BYTES:
            raise TooLargeError(
                f"A message may have {MAX_FIELDS} fields, and {MAX_STRUCTURED_BYTES >> 20} MiB "
                "outside raw_input_contents. Send large tensors there."
            )


def _varint(wire: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for place, byte in enumerate(wire[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise DecodeError


def read_request(signature: Signature, message: Any) -> TensorRequest:
    checked_id(message.id)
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


def fill_response(response: Any, served: Served, request_id: str, outputs: Tensors) -> None:
    response.model_name, response.model_version, response.id = served.name, served.version, request_id
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        response.raw_output_contents.append(to_raw(array))
