import asyncio
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from unmoor.errors import OverloadedError, ServerError
from unmoor.nemo import DeployPyTriton, ITritonDeployable, Tensor, batch, first_value
from unmoor.serve.hosting import batching
from unmoor.serve.hosting.deployable import specs_of
from unmoor.serve.tensors import Signature, TensorRequest


class Scale(ITritonDeployable):
    """Holds its first call until `go` is set, so that a test can queue requests behind it."""

    get_triton_input = (
        Tensor(name="x", shape=(-1,), dtype=np.int64),
        Tensor(name="factor", shape=(1,), dtype=np.int64, optional=True),
    )
    get_triton_output = (Tensor(name="y", shape=(-1,), dtype=np.int64),)

    def __init__(self):
        self.batches, self.busy, self.go, self.closed = [], threading.Event(), threading.Event(), threading.Event()

    def triton_infer_fn(self, **inputs):
        self.busy.set()
        self.go.wait(60)
        self.batches.append(len(inputs["x"]))
        if (inputs["x"] < 0).any():
            raise ValueError("x is negative")
        return {"y": inputs["x"] * inputs.get("factor", [[2]])[0][0]}

    def triton_infer_fn_streaming(self, x):
        try:
            for step in itertools.count() if x[0, 0] < 0 else range(3):
                time.sleep(0.001)
                yield {"y": x + step}
        finally:
            self.closed.set()


def infer(deployment, protocol=tritonclient.http, output="y", **arrays):
    port = deployment.ports.http if protocol is tritonclient.http else deployment.ports.grpc
    inputs = [
        protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in ((name, np.asarray(rows)) for name, rows in arrays.items())
    ]
    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
        return client.infer("model", inputs).as_numpy(output).tolist()


def queued_together(deployment, requests):
    """The answer or the error for each request, all of which waited while the function was busy."""
    scale, waiting = (
        deployment.model,
        f'nv_inference_pending_request_count{{model="model",version="1"}} {len(requests)}',
    )
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        pool.submit(infer, deployment, tritonclient.grpc, x=[[0]])
        assert scale.busy.wait(60)
        calls = [pool.submit(infer, deployment, tritonclient.grpc, **request) for request in requests]
        while waiting not in httpx2.get(f"http://127.0.0.1:{deployment.ports.metrics}/metrics").text:
            time.sleep(0.01)
        scale.go.set()
    return [call.exception() or call.result() for call in calls]


def test_waiting_requests_are_merged_up_to_the_batch_size(deployed):
    deployment = deployed(Scale(), max_batch_size=4)
    answers = queued_together(deployment, [{"x": [[number], [10]]} for number in range(5)])
    assert answers == [[[2 * number], [20]] for number in range(5)]
    assert deployment.model.batches == [1, 4, 4, 2]


def test_requests_with_other_shapes_or_settings_get_their_own(deployed):
    deployment = deployed(Scale())
    requests = [{"x": [[1]], "factor": [[factor]]} for factor in (3, 4, 3)] + [{"x": [[1]]}, {"x": [[1, 2]]}]
    assert queued_together(deployment, requests) == [[[3]], [[4]], [[3]], [[2]], [[2, 4]]]
    assert sorted(deployment.model.batches) == [1, 1, 1, 1, 2]


def test_a_request_that_fails_takes_no_other_with_it(deployed):
    good, bad, other = queued_together(deployed(Scale()), [{"x": [[number]]} for number in (1, -1, 3)])
    assert (good, other) == ([[2]], [[6]])
    assert "x is negative" in str(bad)


class Decorated(Scale):
    @batch
    @first_value("factor")
    def triton_infer_fn(self, x, factor):
        return {"y": x * int(factor)}


class OverRequests(Scale):
    def triton_infer_fn(self, requests):
        return [{"y": request["x"] * request.data["factor"]} for request in requests]


class Asynchronous(Scale):
    async def triton_infer_fn(self, requests):
        await asyncio.sleep(0)
        return OverRequests.triton_infer_fn(self, requests)


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
@pytest.mark.parametrize("kind", [Decorated, OverRequests, Asynchronous])
def test_each_way_of_writing_the_function_is_served(deployed, kind, protocol):
    assert infer(deployed(kind()), protocol, x=[[1, 2], [3, 4]], factor=[[5], [5]]) == [[5, 10], [15, 20]]


def test_text_goes_in_as_bytes_and_out_as_any_kind_of_string(deployed):
    class Shout:
        def get_triton_input(self):
            return [Tensor((1,), bytes)]

        def get_triton_output(self):
            return [Tensor((1,), bytes)]

        def triton_infer_fn(self, **inputs):
            return {"OUTPUT_1": np.char.upper(np.char.decode(inputs["INPUT_1"].astype(bytes)))}

    assert infer(deployed(Shout()), output="OUTPUT_1", INPUT_1=[["é".encode()]]) == [["É".encode()]]


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [({"z": np.ones((1, 1))}, "not one of its declared"), ({"y": np.ones((2, 1))}, "a row for each"), (None, "dict")],
)
def test_a_wrong_result_is_an_error_that_says_so(deployed, outputs, reason):
    class Wrong(Scale):
        def triton_infer_fn(self, **inputs):
            return outputs

    with pytest.raises(InferenceServerException, match=reason):
        infer(deployed(Wrong()), x=[[1]])


def test_streams_take_turns_and_end_when_their_client_leaves(deployed):
    deployment = deployed(Scale(), streaming=True)
    url = f"http://127.0.0.1:{deployment.ports.http}/v2/models/model/generate_stream"
    with httpx2.stream("POST", url, json={"x": -1}):
        events = httpx2.post(url, json={"x": 5}).text.split("data: ")[1:]
        assert [json.loads(event)["y"] for event in events] == [5, 6, 7]
        deployment.model.closed.clear()
    assert deployment.model.closed.wait(60)


def test_a_full_queue_and_a_client_that_does_not_read_are_shed(monkeypatch):
    monkeypatch.setattr(batching, "MAX_WAITING", 1)
    monkeypatch.setattr(batching, "MAX_BACKLOG", 5)
    scale = Scale()
    signature = Signature(
        "python", specs_of(scale.get_triton_input, ""), specs_of(scale.get_triton_output, ""), 8, True
    )
    served = batching.BatchedFunction(scale.triton_infer_fn_streaming, signature)

    async def overload():
        first, second = (served.infer(TensorRequest({"x": np.array([[-1]])})) for _ in range(2))
        _, refusal = await asyncio.gather(anext(first), anext(second), return_exceptions=True)
        assert isinstance(refusal, OverloadedError)
        assert await asyncio.to_thread(scale.closed.wait, 60)
        with pytest.raises(OverloadedError, match="more slowly"):
            [reply async for reply in first]

    asyncio.run(overload())
    served.close()


def test_serve_blocks_until_stop_and_run_starts_it_again(deployed):
    deployment = deployed(Decorated(), triton_model_version=3)
    serving = threading.Thread(target=deployment.serve)
    serving.start()
    url = f"http://127.0.0.1:{deployment.ports.http}/v2/models/model/versions/3/ready"
    assert (httpx2.get(url).status_code, serving.is_alive()) == (200, True)
    deployment.stop()
    serving.join()
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(url)
    deployment.run()
    assert infer(deployment, x=[[2]], factor=[[2]]) == [[4]]


def test_mistakes_in_deploying_are_raised(deployed):
    with pytest.raises(ServerError, match=r"deploy\(\) before"):
        DeployPyTriton("model", model=Scale()).run()
    with pytest.raises(ServerError, match="no get_triton_input"):
        deployed(object())
    with pytest.raises(ServerError, match="max_batch_size"):
        deployed(Scale(), max_batch_size=0)
    with pytest.raises(ServerError, match="API key"):
        deployed(Scale(), api_key="")
    with pytest.raises(ServerError, match="Cannot listen"):
        deployed(Scale(), port=None, http_port=deployed(Scale()).ports.http, grpc_port=0, metrics_port=0)


def test_a_deployable_written_for_pytriton_runs_unchanged(with_pytriton):
    assert json.loads(with_pytriton("pytriton_decorators.py")) == [[[10, 20]], [[3, 6]], [[1, 2]], [[2, 3]], [[3, 4]]]


def test_a_quick_generator_that_reuses_its_array_waits_for_a_slow_client(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BACKLOG", 100)
    made = np.zeros((1, 1), np.int64)

    def count(x):
        for made[0, 0] in range(300):
            yield {"y": made}

    specs = specs_of(Scale.get_triton_input, ""), specs_of(Scale.get_triton_output, "")
    served = batching.BatchedFunction(count, Signature("python", *specs, 8, True))

    async def read():
        replies = served.infer(TensorRequest({"x": np.array([[0]])}))
        first = await anext(replies)
        await asyncio.sleep(0.3)
        return [outputs["y"].item() for outputs, _ in [first, *[reply async for reply in replies]]]

    assert asyncio.run(read()) == list(range(300))
    served.close()
