"""The same commands, against the Triton server in NVIDIA's PyTriton wheel."""

import json
import subprocess
from functools import partial

import httpx2
import pytest

from tests import pytriton_env
from tests.fixtures import checkpoint_path, expected
from tests.serve.toys import eventually
from unmoor.client.address import Address
from unmoor.client.connection import connect
from unmoor.errors import ServerError

pytestmark = pytest.mark.skipif(not pytriton_env.AVAILABLE, reason="PyTriton has no wheel for this platform")

CASE = expected("nemo1-gpt2b-style")["cases"][0]
PLUS_ONE_CONFIG = """
backend: "python" max_batch_size: 4 instance_group { kind: KIND_CPU }
input { name: "x" data_type: TYPE_FP16 dims: [2] } output { name: "y" data_type: TYPE_FP16 dims: [2] }
"""
PLUS_ONE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy() + 1)]) for request in requests]
"""


@pytest.fixture
def triton(printed, home, free_ports):
    source = checkpoint_path("nemo1-gpt2b-style")
    printed("import", "-m", "llm", "-s", source, "--dtype", "float32", "--runtime", "triton")
    (home / "models/plus_one/1").mkdir(parents=True)
    (home / "models/plus_one/config.pbtxt").write_text(PLUS_ONE_CONFIG)
    (home / "models/plus_one/1/model.py").write_text(PLUS_ONE)
    http, grpc, metrics = free_ports
    command = [*pytriton_env.tritonserver(home / "models", http, grpc), "--model-control-mode=explicit"]
    command += [
        "--allow-metrics=true",
        "--allow-gpu-metrics=false",
        "--metrics-address=127.0.0.1",
        f"--metrics-port={metrics}",
    ]

    def answers():
        assert server.poll() is None
        try:
            with connect(Address("http", "127.0.0.1", metrics)) as connection:
                return connection.metrics() is not None
        except ServerError:
            return False

    with subprocess.Popen(command, env=pytriton_env.variables()) as server:
        try:
            eventually(answers)
            yield {"http": http, "grpc": grpc, "metrics": metrics}
        finally:
            server.terminate()


def is_unloaded(port):
    index = httpx2.post(f"http://127.0.0.1:{port}/v2/repository/index", trust_env=False).json()
    return any(entry.get("reason") == "unloaded" for entry in index)


def test_every_client_command(printed, triton):
    printed("load", "-m", "llm", "-p", triton["grpc"])
    for protocol in ("grpc", "http"):
        remote = ("-i", protocol, "-p", triton[protocol])
        assert json.loads(printed("status", *remote)) == {"live": True, "ready": True}
        assert json.loads(printed("config", "-m", "llm", *remote))["backend"] == "python"

        answer = printed("infer", "-m", "llm", "--prompt", CASE["text"], "--temperature", 0, *remote)
        assert answer == CASE["text"] + CASE["greedy_text"] + "\n"
        for mode in ("online", "offline"):
            flags = ("-b", 2, "--input-length", 16, "--output-length", 6, "--profile-mode", mode, "--json")
            [run] = json.loads(printed("profile", "-m", "llm", *flags, *remote))["runs"]
            assert (run["failed"], run["output_tokens"], run["first_token_ms"] is None) == (0, 6, mode == "offline")

    # Triton is not ready while it unloads a model, so this comes last.
    for protocol in ("grpc", "http"):
        remote = ("-i", protocol, "-p", triton[protocol])
        printed("load", "-m", "plus_one", *remote)
        assert json.loads(printed("infer", "-m", "plus_one", *remote)) == {"y": [[1.0, 1.0]]}
        printed("unload", "-m", "plus_one", *remote)
        eventually(partial(is_unloaded, triton["http"]))
        with pytest.raises(ServerError, match="absent"):
            printed("infer", "-m", "absent", *remote)
    samples = json.loads(printed("metrics", "-p", triton["metrics"]))["nv_inference_request_success"]["metrics"]
    assert any(sample["labels"]["model"] == "llm" and sample["value"] > 0 for sample in samples)
