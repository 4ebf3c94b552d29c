from contextlib import suppress

import numpy as np
import orjson
import pytest
import tritonclient.http
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from tests.serve.clients import LIBRARIES, connect, generate, request, tensors
from tests.serve.toys import Echo, Toy
from unmoor.client.over_grpc import infer_request
from unmoor.errors import RequestError
from unmoor.serve.failures import TooLargeError
from unmoor.serve.kserve.bodies import read_generation, read_inference
from unmoor.serve.kserve.messages import parse_message, read_request
from unmoor.serve.tensors import DTYPES, Signature, TensorSpec, from_raw, to_raw

SPECS = [TensorSpec(datatype, datatype, (-1,), optional=True) for datatype in DTYPES]


class Mirror(Toy):
    def __init__(self, specs=SPECS, max_batch_size=4):
        self.signature = Signature("python", specs, specs, max_batch_size)

    async def infer(self, request):
        yield request.inputs, True


def extremes(datatype):
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1], [2, np.iinfo(dtype).max]], dtype)
    return np.array([["東京".encode(), b""], [b"a\0", b'"']] if datatype == "BYTES" else [[0, 1.5], [-2, 3]], dtype)


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("grpc", {}),
        ("grpc", {"compression_algorithm": "gzip"}),
        ("http", {}),
        ("http", {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}),
        ("http", {"request_compression_algorithm": "deflate", "response_compression_algorithm": "gzip"}),
    ],
)
def test_every_datatype_comes_back_unchanged(serve, protocol, options):
    arrays = {datatype: extremes(datatype) for datatype in DTYPES}
    with connect(serve({"mirror": Mirror}).ports, protocol) as client:
        result = client.infer("mirror", tensors(protocol, **arrays), **options)
    for datatype, array in arrays.items():
        assert result.as_numpy(datatype).tolist() == array.tolist()


def test_every_datatype_comes_back_unchanged_as_json(serve):
    arrays = {datatype: extremes(datatype) for datatype in DTYPES.keys() - {"FP16", "BF16"}}
    inputs = [
        tritonclient.http.InferInput(name, [2, 2], name).set_data_from_numpy(arrays[name], False) for name in arrays
    ]
    outputs = [tritonclient.http.InferRequestedOutput(name, binary_data=False) for name in arrays]
    with connect(serve({"mirror": Mirror}).ports, "http") as client:
        result = client.infer("mirror", inputs, outputs=outputs)
    for datatype, array in arrays.items():
        expected = [item.decode() for item in array.flat] if datatype == "BYTES" else array.ravel().tolist()
        assert result.get_output(datatype)["data"] == expected


@pytest.mark.parametrize(
    ("datatype", "value"),
    [("INT32", 4294967301), ("UINT8", -1), ("INT64", 1.5), ("INT8", True), ("BOOL", 1), ("FP32", 1e39), ("FP32", "x")],
)
def test_a_value_that_its_datatype_cannot_hold_is_refused(serve, datatype, value):
    response = generate(serve({"mirror": Mirror}).ports, "mirror", **{datatype: value})
    assert response.status_code == 400 and datatype in response.json()["error"]


def test_generate_takes_lists_objects_nulls_and_numbers_in_strings(serve):
    body = {"text_input": "a", "max_tokens": "5", "temperature": None, "parameters": {"stop": ["x", "y"]}}
    seen = generate(serve({"echo": Echo}).ports, "echo", **body).json()["seen"]
    assert orjson.loads(seen) == {"max_tokens": [5], "parameters": {"stop": ["x", "y"]}}


def test_a_body_with_no_json_is_the_only_input(serve):
    ports = serve({"mirror": Mirror([TensorSpec("x", "FP32", (-1, 2))], 0)}).ports
    raw, header = np.arange(6, dtype=np.float32).tobytes(), "inference-header-content-length"
    response = request(ports, "POST", "/v2/models/mirror/infer", content=raw, headers={header: "0"})
    length = int(response.headers[header])
    assert orjson.loads(response.content[:length])["outputs"][0]["shape"] == [3, 2]
    assert response.content[length:] == raw


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_classification_is_refused_by_name(serve, protocol):
    outputs = [LIBRARIES[protocol].InferRequestedOutput("FP32", class_count=1)]
    with (
        connect(serve({"mirror": Mirror}).ports, protocol) as client,
        pytest.raises(InferenceServerException, match="classification"),
    ):
        client.infer("mirror", tensors(protocol, FP32=extremes("FP32")), outputs=outputs)


@given(st.lists(st.binary(), min_size=1))
def test_strings_are_encoded_as_tritonclient_does(items):
    raw = serialize_byte_tensor(np.array(items, object)).item()
    assert to_raw(np.array(items, object)) == raw
    assert from_raw("x", "BYTES", [len(items)], raw).tolist() == items
    for damaged in (raw[:-1], raw + b"\0"):
        with pytest.raises(RequestError):
            from_raw("x", "BYTES", [len(items)], damaged)


@given(st.sampled_from(list(DTYPES)), st.lists(st.integers(0, 3), max_size=2), st.data())
def test_raw_bytes_are_one_tensor_exactly_or_refused(datatype, shape, data):
    raw = b"".join(data.draw(st.lists(st.binary(max_size=4) | st.sampled_from([bytes(4), b"\1\0\0\0a", b"\xff" * 4]))))
    with suppress(RequestError):
        array = from_raw("x", datatype, shape, raw)
        assert (list(array.shape), to_raw(array)) == (shape, raw)


@given(st.sampled_from(list(DTYPES)), st.lists(st.tuples(st.integers(0, 60), st.binary(max_size=2)), max_size=2))
def test_a_damaged_grpc_message_is_read_or_refused_as_the_clients_mistake(datatype, damages):
    message = infer_request("mirror", {datatype: (array := extremes(datatype))})
    message.parameters["padding"].string_param = "." * 9999  # enough to have its outline checked
    wire = message.SerializeToString()
    for place, new in damages:
        wire = (
            wire[:place] + new + wire[place + 1 :]
            if place % 2
            else wire[: -place - 1] + new + wire[len(wire) - place :]
        )
    try:
        inputs = read_request(Mirror().signature, parse_message(type(message), wire)).inputs
    except (RequestError, TooLargeError):
        assert damages
    else:
        assert damages or inputs[datatype].tolist() == array.tolist()


SCALARS = st.none() | st.booleans() | st.integers(-2, 2**64 - 1) | st.floats() | st.text(max_size=3)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=4)
TENSORS = st.sampled_from(list(DTYPES)).flatmap(
    lambda datatype: st.fixed_dictionaries(
        {
            "name": st.just(datatype),
            "datatype": st.just(datatype),
            "shape": st.lists(st.sampled_from([0, 1, 2, 2**62]), min_size=2, max_size=2) | JSON,
            "data": JSON,
        },
        optional={"parameters": st.fixed_dictionaries({"binary_data_size": st.integers(-1, 9) | JSON})},
    )
)


@given(st.lists(TENSORS | JSON, max_size=2), st.binary(max_size=8), st.dictionaries(st.sampled_from([*DTYPES]), JSON))
def test_any_body_is_read_or_refused_as_the_clients_mistake(inputs, tail, flat):
    signature, head = Mirror().signature, orjson.dumps({"inputs": inputs})
    with suppress(RequestError):
        read = read_inference(signature, head + tail, str(len(head))).request.inputs
        assert [list(array.shape) for array in read.values()] == [tensor["shape"] for tensor in inputs]
    with suppress(RequestError):
        read = read_generation(signature, orjson.dumps(flat))[0].inputs
        assert all(array.dtype == DTYPES[name] for name, array in read.items())
