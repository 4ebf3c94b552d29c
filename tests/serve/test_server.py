import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.serve.clients import (
    connect,
    events,
    generate,
    grpc_stream,
    open_request,
    request,
    scrape,
    stream,
    tensors,
    until_final,
)
from tests.serve.toys import Echo, Words, eventually
from unmoor.errors import CheckpointError, OverloadedError, UnmoorError
from unmoor.serve.kserve.bodies import read_generation
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def broken():
    raise CheckpointError("The file is truncated.")


def index(ports):
    return {entry.pop("name"): entry for entry in request(ports, "POST", "/v2/repository/index").json()}


@pytest.mark.parametrize("protocol", ["http", "grpc", "metrics"])
def test_a_port_in_use_is_reported_before_any_model_loads(serve, protocol):
    port, loads = getattr(serve({}).ports, protocol), []
    with pytest.raises(UnmoorError, match=f"port {port} .*in use.*--{protocol}-port"):
        serve({"echo": lambda: loads.append(1)}, **{f"{protocol}_port": port})
    assert not loads


def test_stopping_closes_the_models_and_frees_the_ports(serve):
    first = serve({"echo": (model := Echo())})
    assert generate(first.ports, "echo", text_input="a").status_code == 200
    first.stop()
    assert model.closed
    ports = {f"{protocol}_port": port for protocol, port in vars(first.ports).items()}
    assert serve({}, **ports).ports == first.ports


def test_the_latest_version_answers_unless_one_is_named(serve):
    ports = serve({"echo": {10: Echo, 2: Echo}}).ports
    assert request(ports, "GET", "/v2/models/echo").json()["versions"] == ["2", "10"]
    assert generate(ports, "echo", text_input="a").json()["model_version"] == "10"
    assert generate(ports, "echo/versions/2", text_input="a").json()["model_version"] == "2"
    stats = request(ports, "GET", "/v2/models/stats").json()["model_stats"]
    assert [(entry["version"], entry["inference_count"]) for entry in stats] == [("2", 1), ("10", 1)]


def test_others_serve_and_stay_ready_while_a_model_loads_and_after_it_fails(serve):
    loading, released = threading.Event(), threading.Event()

    def slow():
        loading.set()
        released.wait()
        broken()

    ports = serve({"echo": Echo, "slow": slow}, load=["echo"]).ports
    with ThreadPoolExecutor() as pool:
        load = pool.submit(request, ports, "POST", "/v2/repository/models/slow/load")
        try:
            assert loading.wait(60)
            assert index(ports)["slow"] == {"state": "LOADING"}
            assert request(ports, "GET", "/v2/health/ready").status_code == 200
            assert generate(ports, "echo", text_input="a").status_code == 200
            early = generate(ports, "slow", text_input="a")
            assert (early.status_code, early.headers["retry-after"]) == (503, "1")
        finally:
            released.set()
    assert load.result().status_code == 500 and "truncated" in load.result().json()["error"]
    assert index(ports)["slow"] == {"state": "UNAVAILABLE", "reason": "The file is truncated."}
    assert request(ports, "GET", "/v2/health/ready").status_code == 200


def test_start_fails_only_if_no_model_loads(serve):
    assert index(serve({"bad": broken, "echo": Echo}).ports)["echo"]["state"] == "READY"
    with pytest.raises(UnmoorError, match="Could not load bad: The file is truncated"):
        serve({"bad": broken})


def test_a_starting_server_is_live_but_not_ready_and_can_be_stopped():
    released = threading.Event()
    options = ServerOptions(http_port=0, grpc_port=None, metrics_port=None)
    server = Server(FixedRepository({"a": {1: released.wait}, "b": {1: Echo}}), options)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(server.start)
        try:
            eventually(lambda: server.ports.http and index(server.ports)["b"] == {"state": "LOADING"})
            assert request(server.ports, "GET", "/v2/health/live").status_code == 200
            assert request(server.ports, "GET", "/v2/health/ready").status_code == 400
        finally:
            server.stop(drain=False)
            starting.result(60)
            released.set()


@both_protocols
def test_reloading_and_unloading_free_the_model(serve, protocol):
    alive = weakref.WeakSet()

    def load():
        alive.add(model := Echo())
        return model

    with connect(serve({"echo": load}).ports, protocol) as client:
        client.infer("echo", tensors(protocol, text_input=["a"]))
        client.load_model("echo")
        assert len(alive) == 1 and client.is_model_ready("echo")
        client.unload_model("echo")
        assert not alive and not client.is_model_ready("echo")


def test_a_failed_reload_leaves_the_old_model_serving(serve):
    loaders = [broken, Echo]
    ports = serve({"echo": lambda: loaders.pop()()}).ports
    assert request(ports, "POST", "/v2/repository/models/echo/load").status_code == 500
    assert generate(ports, "echo", text_input="a").status_code == 200


def test_unloading_waits_for_requests_in_flight(serve):
    ports = serve({"llm": (model := Words())}).ports
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, ports, "llm", text_input="!hold")
        assert model.holding.wait(60)
        unload = pool.submit(request, ports, "POST", "/v2/repository/models/llm/unload")
        eventually(lambda: index(ports)["llm"]["state"] == "UNLOADING")
        assert not model.closed
        model.released.set()
    assert answer.result().status_code == unload.result().status_code == 200 and model.closed


def test_a_reload_leaves_the_old_model_open_for_a_request_that_is_still_being_read(serve, monkeypatch):
    reading, released, models = threading.Event(), threading.Event(), [Echo(), old := Echo()]

    def read_slowly(*arguments):
        reading.set()
        released.wait()
        assert not old.closed
        return read_generation(*arguments)

    monkeypatch.setattr("unmoor.serve.kserve.http_routes.read_generation", read_slowly)
    ports = serve({"echo": models.pop}).ports
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, ports, "echo", text_input="a" * 2**19)
        assert reading.wait(60)
        reload = pool.submit(request, ports, "POST", "/v2/repository/models/echo/load")
        try:
            eventually(lambda: not models)
            assert wait([reload], timeout=0.3).not_done
        finally:
            released.set()
    assert answer.result().status_code == reload.result().status_code == 200 and old.closed


def test_health_reports_a_dead_model_on_every_protocol(serve):
    ports = serve({"echo": (model := Echo()), "other": Echo}).ports
    model.healthy = False
    for protocol in ("http", "grpc"):
        with connect(ports, protocol) as client:
            assert not (client.is_server_live() or client.is_server_ready() or client.is_model_ready("echo"))
            assert client.is_model_ready("other")
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.NOT_SERVING
    assert index(ports)["echo"]["state"] == "UNAVAILABLE"


@pytest.mark.parametrize(
    ("route", "text"), [("generate", "!hold"), ("generate_stream", "!hold"), ("generate_stream", "a !hold")]
)
def test_a_disconnect_cancels_the_work(serve, route, text):
    ports = serve({"llm": (model := Words())}).ports
    with open_request(ports, route, text_input=text, stream=True):
        assert model.holding.wait(60)
    assert model.cancelled.wait(60)
    assert scrape(ports)['nv_inference_request_failure{model="llm",reason="CANCELED",version="1"}'] == 1


def test_cancelling_a_grpc_stream_cancels_its_requests(serve):
    with grpc_stream(serve({"llm": (model := Words())}).ports) as (client, _):
        client.async_stream_infer("llm", tensors("grpc", text_input=["a !hold"], stream=[True]))
        assert model.holding.wait(60)
    assert model.cancelled.wait(60)


def test_cancelling_a_grpc_call_cancels_its_request(serve):
    model = Words()
    model.signature = Echo.signature
    with connect(serve({"llm": model}).ports, "grpc") as client:
        call = client.async_infer("llm", tensors("grpc", text_input=["!hold"]), lambda result, error: None)
        assert model.holding.wait(60)
        call.cancel()
        assert model.cancelled.wait(60)


def test_requests_on_one_grpc_stream_run_side_by_side(serve):
    with grpc_stream(serve({"llm": (model := Words())}).ports) as (client, replies):
        for text in ("!hold", "quick"):
            client.async_stream_infer("llm", tensors("grpc", text_input=[text]))
        assert until_final(replies)[0]["text_output"] == [b"quick"]
        model.released.set()
        assert until_final(replies)[0]["text_output"] == [b"!hold"]


def test_draining_finishes_the_streams_in_flight_and_refuses_new_requests(serve):
    models = {"llm": Words(), "second": Words()}
    server = serve(models)
    with ThreadPoolExecutor() as pool, grpc_stream(server.ports) as (client, replies):
        answer = pool.submit(generate, server.ports, "llm", "generate_stream", text_input="a !hold b", stream=True)
        client.async_stream_infer("second", tensors("grpc", text_input=["!hold"]))
        assert all(model.holding.wait(60) for model in models.values())
        stopping = pool.submit(server.stop)

        def refused():
            client.async_stream_infer("second", tensors("grpc", text_input=["late"]))
            return "stopping" in str(replies.get(timeout=60)[1])

        eventually(refused)
        assert not stopping.done()
        for model in models.values():
            model.released.set()
        assert until_final(replies)[0]["text_output"] == [b"!hold"]
    assert [event["text_output"] for event in events(answer.result())] == ["a", "!hold", "b"]


def test_stopping_without_draining_cancels_the_work(serve):
    server = serve({"llm": (model := Words())})
    with open_request(server.ports, "generate", text_input="!hold"):
        assert model.holding.wait(60)
        server.stop(drain=False)
        assert model.cancelled.is_set() and model.closed


class Raising(Echo):
    def __init__(self, error):
        self.error = error

    async def infer(self, request):
        raise self.error
        yield


@pytest.mark.parametrize(
    ("error", "status", "code", "reason"),
    [
        (OverloadedError("The queue is full."), 429, "RESOURCE_EXHAUSTED", "REJECTED"),
        (ZeroDivisionError("long " * 9999), 500, "INTERNAL", "BACKEND"),
    ],
    ids=["overloaded", "bug"],
)
def test_a_failure_has_an_error_status_on_every_route(serve, error, status, code, reason):
    ports = serve({"echo": Raising(error)}).ports
    for route in ("generate", "generate_stream"):
        response = generate(ports, "echo", route, text_input="a")
        assert (response.status_code, "retry-after" in response.headers) == (status, status == 429)
    with connect(ports, "grpc") as client, pytest.raises(InferenceServerException, match=code):
        client.infer("echo", tensors("grpc", text_input=["a"]))
    with pytest.raises(InferenceServerException, match=str(error)[:10]):
        stream(ports, "echo", text_input=["a"])
    assert scrape(ports)[f'nv_inference_request_failure{{model="echo",reason="{reason}",version="1"}}'] == 4


def test_a_models_name_stays_text_in_the_metrics(serve):
    assert scrape(serve({'a"b\\': Echo}).ports)[r'nv_inference_count{model="a\"b\\",version="1"}'] == 0


def test_null_stands_for_an_optional_key_of_an_infer_request(serve):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"], "parameters": None}
    body = {"id": None, "parameters": None, "outputs": None, "inputs": [tensor]}
    reply = request(serve({"m": Echo()}).ports, "POST", "/v2/models/m/infer", json=body)
    assert reply.json()["outputs"][0]["data"] == ["a"]
