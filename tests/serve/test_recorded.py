"""Replays requests that were put to a real Triton, and compares the answers."""

import gzip
import http.client
import json
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.serve.toys import Batched, Echo, Words
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions

RECORDED = json.loads(Path(__file__).with_name("triton_observed.json").read_text(encoding="utf-8"))

# The status that Unmoor gives where it differs. docs/migrating.md lists these.
HTTP_DIFFERENCES = {
    "unknown_path": 200,  # /v1/models, which is OpenAI's
    "infer_bad_json": 400,
    "infer_no_inputs_key": 400,
    "infer_required_input_missing": 400,
    "infer_number_for_string": 400,
    "infer_int32_overflow": 400,
    "infer_non_utf8_as_json": 400,
    "generate_list_parameter": 200,
    "generate_object_for_string_input": 200,
    "generate_string_for_number": 200,
    "generate_null_value": 200,
    "generate_missing_input": 400,
    "generate_decoupled_many_responses": 400,
    "generate_stream_error_first": 500,
    "generate_stream_missing_input": 400,
    "repository_load_unknown": 404,
    "repository_unload_unknown": 404,
    "log_settings": 404,
    "trace_settings": 404,
}
# These describe the server itself, or count and time its requests.
SHAPE_ONLY = {"server_metadata", "statistics"}
HOST_CONFIG = ("optimization", "default_model_filename")


@pytest.fixture(scope="module")
def answers():
    """The cases depend on their order, so they all run here."""
    models = {"batched": Batched, "echo": Echo, "llm": Words, "spare": Echo}
    repository = FixedRepository({name: {1: model} for name, model in models.items()})
    with Server(repository, ServerOptions(http_port=0, grpc_port=0, metrics_port=0), list(models)[:3]) as server:
        found = {("http", case["id"]): over_http(server.ports, case) for case in RECORDED["http"]}
        with grpc.insecure_channel(f"127.0.0.1:{server.ports.grpc}") as channel:
            return found | {("grpc", case["id"]): over_grpc(channel, case) for case in RECORDED["grpc"]}


def over_http(ports, case):
    request = case["request"]
    headers = request.get("headers", {})
    text = json.dumps(request["json"], separators=(",", ":")) if "json" in request else request.get("text", "")
    body = text.encode() + bytes.fromhex(request.get("binary_tail_hex", ""))
    connection = http.client.HTTPConnection("127.0.0.1", ports.metrics if case["id"] == "metrics" else ports.http)
    connection.request(
        request["method"], request["path"], gzip.compress(body) if "Content-Encoding" in headers else body, headers
    )
    response = connection.getresponse()
    body = response.read()
    connection.close()
    return response, gzip.decompress(body) if response.getheader("Content-Encoding") else body


def over_grpc(channel, case):
    if case["id"] == "standard_health_check":
        call, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
    else:
        call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), case["rpc"])
        kind = getattr(service_pb2, case["rpc"].replace("Stream", "") + "Request")
        requests = [ParseDict(each, kind()) for each in case.get("requests") or [case["request"]]]
        request = iter(requests) if "requests" in case else requests[0]
    messages = []
    try:
        timeout = 0.1 if case["id"] == "infer_deadline" else 60
        result = call(request, metadata=list(case.get("metadata", {}).items()), timeout=timeout)
        for message in result if "requests" in case else [result]:
            messages.append(MessageToDict(message, preserving_proto_field_name=True))
    except grpc.RpcError as error:
        return error.code().name, messages
    return "OK", messages


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(value[0])] if isinstance(value, list) and value else type(value)


def events(text):
    return [event and (event[:6], json.loads(event[6:])) for event in text.split("\n\n")]


def cases(protocol):
    return pytest.mark.parametrize("case", RECORDED[protocol], ids=lambda case: case["id"])


@cases("http")
def test_http(answers, case):
    (response, body), recorded = answers["http", case["id"]], case["response"]
    assert "quirk" not in case or case["id"] in HTTP_DIFFERENCES
    assert response.status == HTTP_DIFFERENCES.get(case["id"], recorded["status"])
    if response.status >= 400:
        assert body.startswith(b"data: ") == case["request"]["path"].endswith("generate_stream")
        assert shape(json.loads(body.removeprefix(b"data: "))) == {"error": str}
        assert b"Traceback" not in body and b"AttributeError" not in body
        return
    if case["id"] in HTTP_DIFFERENCES or case["id"] == "metrics":
        return
    for name in recorded["headers"].keys() - {"Transfer-Encoding"}:
        assert response.getheader(name).partition(";")[0] == recorded["headers"][name].partition(";")[0]
    if "text" in recorded:
        assert events(body.decode()) == events(recorded["text"])
        return
    length = int(response.getheader("Inference-Header-Content-Length", len(body)))
    assert body[length:].hex() == recorded.get("binary_tail_hex", "")
    ours, theirs = json.loads(body[:length]), recorded["json"]
    if case["id"] in SHAPE_ONLY or case["id"].startswith("model_config"):
        assert shape(ours) == shape(theirs)
    if case["id"].startswith("model_config"):
        ours |= {key: theirs[key] for key in HOST_CONFIG}
    assert case["id"] in SHAPE_ONLY or ours == theirs


def test_statistics_count_what_triton_counts(answers):
    [recorded] = next(case for case in RECORDED["http"] if case["id"] == "statistics")["response"]["json"][
        "model_stats"
    ]
    [ours] = json.loads(answers["http", "statistics"][1])["model_stats"]

    def counts(stats):
        batches = [(batch["batch_size"], batch["compute_infer"]["count"]) for batch in stats["batch_stats"]]
        phases = {name: phase["count"] for name, phase in stats["inference_stats"].items()}
        return stats["inference_count"], stats["execution_count"], batches, phases

    assert counts(ours) == counts(recorded)


def test_metrics_have_tritons_names_types_and_labels(answers):
    recorded = next(case for case in RECORDED["http"] if case["id"] == "metrics")["response"]["text"]
    text = answers["http", "metrics"][1].decode()

    def without_values(text):
        return {line if line[0] == "#" else line.rpartition(" ")[0] for line in text.splitlines()}

    assert {line for line in without_values(recorded) if "pinned_memory" not in line} <= without_values(text)
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert {s.labels["model"]: s.value for s in families["nv_inference_count"].samples}["batched"] == 4


@cases("grpc")
def test_grpc(answers, case):
    (code, ours), recorded = answers["grpc", case["id"]], case["response"]
    assert code == ("NOT_FOUND" if case["id"] == "repository_load_unknown" else recorded["code"])
    theirs = [recorded["message"]] if "message" in recorded else recorded.get("messages", [])
    if case["id"] == "server_metadata":
        assert shape(ours) == shape(theirs)
    elif case["id"] == "statistics":
        assert shape(ours).pop().keys() == shape(theirs).pop().keys()
        assert ours[0]["model_stats"][0].keys() == theirs[0]["model_stats"][0].keys()
    elif case["id"] == "model_config":
        assert ours[0]["config"] | {key: theirs[0]["config"][key] for key in HOST_CONFIG} == theirs[0]["config"]
    elif "requests" in case:
        expected = [outline(message) for message in theirs]
        if case["id"].endswith("_then_good"):  # Triton's refusal has no final flag
            expected[0] = ("bad", True, None, None, True)
        assert [outline(message) for message in ours] == expected
    else:
        assert ours == theirs


def outline(message):
    response = message["infer_response"]
    final = response.get("parameters", {}).get("triton_final_response", {}).get("bool_param")
    return (
        response["id"],
        "error_message" in message,
        response.get("outputs"),
        response.get("raw_output_contents"),
        final,
    )
