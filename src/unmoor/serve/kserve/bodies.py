"""The bodies of KServe's infer and generate routes."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import orjson

from unmoor.errors import RequestError
from unmoor.serve.json_input import parse_object
from unmoor.serve.kserve.parameters import check_tensor_parameters, checked_id, model_parameters
from unmoor.serve.tensors import (
    DTYPES,
    Array,
    Signature,
    TensorRequest,
    Tensors,
    TensorSpec,
    datatype_of,
    flatten,
    from_items,
    from_json,
    from_raw,
    to_json,
    to_raw,
)

T = TypeVar("T")
_KINDS = {str: "a string", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


@dataclass(slots=True)
class Inference:
    """A request to the infer route."""

    request: TensorRequest
    id: str
    binary_outputs: dict[str, bool]
    binary_by_default: bool

    def reply(self, heading: dict[str, Any], outputs: Tensors) -> tuple[bytes, list[bytes]]:
        """The JSON, and the binary tensors that follow it."""
        tensors, tail = [], []
        for name, array in outputs.items():
            tensor: dict[str, Any] = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
            if self.binary_outputs.get(name, self.binary_by_default):
                tail.append(to_raw(array))
                tensor["parameters"] = {"binary_data_size": len(tail[-1])}
            else:
                tensor["data"] = to_json(name, array)
            tensors.append(tensor)
        return orjson.dumps({**heading, "outputs": tensors}), tail


def member(parent: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """A null counts as absent."""
    value = None
    if type(parent) is dict and (value := parent.get(key)) is None:
        value = default
    if type(value) is not kind:
        raise RequestError(f"Expected an object in which {key!r} is {_KINDS[kind]}.", key)
    return value


def read_inference(signature: Signature, body: bytes, json_length: str | None) -> Inference:
    offset = len(body)
    if json_length is not None:
        if not json_length.isdecimal() or len(json_length) > 20 or (offset := int(json_length)) > len(body):
            raise RequestError("Inference-Header-Content-Length must be a number of bytes within the body.")
        if offset == 0:
            return Inference(TensorRequest(_bare_input(signature, body)), "", {}, True)
    message = parse_object(body[:offset])
    inputs: Tensors = {}
    for tensor in member(message, "inputs", list):
        name, datatype = member(tensor, "name", str), member(tensor, "datatype", str)
        shape, options = member(tensor, "shape", list), member(tensor, "parameters", dict, {})
        signature.admit(name, datatype, shape, inputs)
        check_tensor_parameters(name, options)
        if "binary_data_size" in options:
            if not 0 <= (size := member(options, "binary_data_size", int)) <= len(body) - offset:
                raise RequestError(f"Input {name!r} claims {size} bytes, but {len(body) - offset} are left.", name)
            inputs[name] = from_raw(name, datatype, shape, body[offset : offset + size])
            offset += size
        else:
            inputs[name] = from_json(name, datatype, shape, flatten(member(tensor, "data", list)))
    if offset != len(body):
        raise RequestError(f"The body ends with {len(body) - offset} bytes that belong to no input.")

    parameters = member(message, "parameters", dict, {})
    binary = member(parameters, "binary_data_output", bool, False)
    outputs = {}
    for tensor in member(message, "outputs", list, []):
        name, options = member(tensor, "name", str), member(tensor, "parameters", dict, {})
        check_tensor_parameters(name, options)
        outputs[name] = member(options, "binary_data", bool, binary)
    request = TensorRequest(inputs, model_parameters(parameters), outputs)
    return Inference(request, checked_id(member(message, "id", str, "")), outputs, binary)


def _bare_input(signature: Signature, body: bytes) -> Tensors:
    """A body with no JSON is the model's only input, and if that is BYTES, one string."""
    if len(signature.inputs) != 1:
        raise RequestError("A body with no JSON part suits only a model with one input.")
    spec = signature.inputs[0]
    text = spec.datatype == "BYTES"
    shape = _infer_shape(signature, spec, 1 if text else len(body) // DTYPES[spec.datatype].itemsize)
    if text:
        return {spec.name: from_items(spec.name, spec.datatype, shape, [body])}
    return {spec.name: from_raw(spec.name, spec.datatype, shape, body)}


def read_generation(signature: Signature, body: bytes) -> tuple[TensorRequest, str]:
    """The request and its id. A key that names an input becomes that tensor, and any other key a parameter."""
    message = parse_object(body)
    nested = member(message, "parameters", dict, {})
    message.pop("parameters", None)
    if twice := message.keys() & nested.keys():
        raise RequestError(f"{min(twice)!r} is given both in 'parameters' and beside it.", min(twice))
    inputs, parameters = {}, {}
    for key, value in (message | nested).items():
        if value is None:
            continue
        if spec := signature.input_specs.get(key):
            inputs[key] = _loose_input(signature, spec, value)
        else:
            parameters[key] = value
    rows = max(map(len, inputs.values()), default=1) if signature.max_batch_size else 1
    if 1 < rows <= signature.max_batch_size:  # a value that is given once holds for every row
        inputs = {name: np.repeat(array, rows, 0) if len(array) == 1 else array for name, array in inputs.items()}
    return TensorRequest(inputs, model_parameters(parameters)), checked_id(member(parameters, "id", str, ""))


def _loose_input(signature: Signature, spec: TensorSpec, value: Any) -> Array:
    if type(value) is dict and spec.optional and spec.datatype == "BYTES":
        value = orjson.dumps(value).decode()  # such as sampling_parameters, which is JSON in a string
    elif type(value) is str and spec.datatype != "BYTES":
        with contextlib.suppress(orjson.JSONDecodeError):
            value = orjson.loads(value) if len(value) < 64 else value
    items = flatten(value)
    return from_json(spec.name, spec.datatype, _infer_shape(signature, spec, len(items)), items)


def _infer_shape(signature: Signature, spec: TensorSpec, count: int) -> list[int]:
    """The last dimension of free size takes what the fixed ones leave. The batch dimension is one of those."""
    declared = signature.shape(spec)
    shape = [abs(size) for size in declared]
    if free := [axis for axis, size in enumerate(declared) if size < 0]:
        shape[free[-1]] = count // math.prod(shape)
    signature.admit(spec.name, spec.datatype, shape)
    return shape


def generation_reply(heading: dict[str, Any], outputs: Tensors) -> dict[str, Any]:
    reply = heading.copy()
    for name, array in outputs.items():
        items = to_json(name, array)
        reply[name] = items[0] if len(items) == 1 else items
    return reply
