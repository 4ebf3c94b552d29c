"""Models that `unmoor import --runtime triton` wrote, in the tritonserver that NVIDIA ships."""

import json
import queue

import httpx2
import numpy as np
import pytest
import tritonclient.grpc as triton

from benchmarks.serving.processes import free_ports, server
from tests import pytriton_env
from tests.fixtures import checkpoint_path, expected
from unmoor.cli.main import run
from unmoor.errors import ServerError
from unmoor.nemo import NemoQueryLLM

pytestmark = pytest.mark.skipif(not pytriton_env.AVAILABLE, reason="Triton does not run on this platform")
PROMPT = expected("nemo1-gpt2b-style")["cases"][0]["text"]


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    repository, (http_port, grpc_port) = tmp_path_factory.mktemp("models"), free_ports(2)
    for dialect in ("vllm", "tensorrtllm", "nemo"):
        flags = f"-m {dialect} --backend {dialect} --runtime triton --dtype float32 --threads 1".split()
        run(["import", "--repo", str(repository), "-s", str(checkpoint_path("nemo1-gpt2b-style")), *flags])
    command = pytriton_env.tritonserver(repository, http_port, grpc_port)
    with server(command, http_port, "/v2/health/ready", pytriton_env.variables()):
        yield http_port, grpc_port


@pytest.fixture(scope="module")
def text(model):
    return model.generate([PROMPT], max_tokens=8, temperature=0)[0].text


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [("vllm", {"parameters": {"max_tokens": 8, "temperature": 0}}), ("tensorrtllm", {"max_tokens": 8, "top_k": 1})],
)
def test_it_streams(ports, text, dialect, settings):
    body = {"text_input": PROMPT, "stream": True, "exclude_input_in_output": True, **settings}
    events = httpx2.post(f"http://127.0.0.1:{ports[0]}/v2/models/{dialect}/generate_stream", json=body).text
    assert "".join(json.loads(event)["text_output"] for event in events.split("data: ")[1:]) == text


def test_a_model_that_does_not_stream_answers_and_refuses(ports, text):
    query = NemoQueryLLM(f"127.0.0.1:{ports[0]}", "nemo")
    assert query.query_llm([PROMPT] * 2, max_output_len=8).tolist() == [[text]] * 2
    with pytest.raises(ServerError, match=r"400.*max_output_len"):
        query.query_llm([PROMPT], max_output_len=-1)


def test_a_short_request_overtakes_a_long_one(ports):
    replies = queue.SimpleQueue()
    with triton.InferenceServerClient(f"127.0.0.1:{ports[1]}") as client:
        client.start_stream(lambda result, error: replies.put(error or result.get_response().id))
        for name, settings in {"long": {"max_tokens": 9999, "n": 128}, "short": {"max_tokens": 1}}.items():
            values = {"text_input": "a", "sampling_parameters": json.dumps({**settings, "ignore_eos": True})}
            inputs = [
                triton.InferInput(key, [1], "BYTES").set_data_from_numpy(np.array([value], object))
                for key, value in values.items()
            ]
            client.async_stream_infer("vllm", inputs, request_id=name)
        assert replies.get(timeout=60) == "short"
        client.stop_stream(cancel_requests=True)
