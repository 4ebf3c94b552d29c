"""The commands in turn, each in its own process."""

import json
import shutil

import pytest

from tests.fixtures import checkpoint_path, expected

ANY_PORTS = ("--http-port", 0, "--grpc-port", 0, "--metrics-port", 0)
NEMO = expected("nemo1-gpt2b-style")["cases"][0]


@pytest.mark.parametrize(
    ("name", "source", "prompt", "continuation"),
    [
        ("gpt2", (), "Hello, my name is", " John. I'm a"),  # as transformers continues it
        ("mine", ("-s", "local:my model.nemo", "--dtype", "float32"), NEMO["text"], NEMO["greedy_text"][:10]),
    ],
    ids=["gpt2", "nemo"],
)
def test_from_import_to_remove(unmoor, home, name, source, prompt, continuation):
    checkpoint = shutil.copy(checkpoint_path("nemo1-gpt2b-style"), home / "my model.nemo")
    assert f"{name}: version 1, vllm" in unmoor("import", "-m", name, *source, "--threads", 1).stdout
    assert (home / "models" / name / "config.pbtxt").exists()

    started = unmoor("start", "--detach", *ANY_PORTS)
    ports = json.loads(started.stdout)
    assert f"Loading {name}" in started.stderr
    grpc = ("-p", ports["grpc"])

    answer = unmoor("infer", "-m", name, "--prompt", prompt, "--temperature", 0, *grpc).stdout
    assert answer.startswith(prompt + continuation)

    lengths = ("--input-length", 24, "--output-length", 4, "--requests", 4)
    [run] = json.loads(unmoor("profile", "-m", name, "-b", 2, *lengths, "--json", *grpc).stdout)["runs"]
    assert (run["requests"], run["failed"], run["output_tokens"]) == (4, 0, 4)
    assert run["input_tokens"] == 24

    [successes] = json.loads(unmoor("metrics", "-p", ports["metrics"]).stdout)["nv_inference_request_success"][
        "metrics"
    ]
    assert successes["labels"] == {"model": name, "version": "1"}
    assert successes["value"] >= 5
    assert json.loads(unmoor("config", "-m", name, *grpc).stdout)["backend"] == "vllm"
    assert unmoor("status", *grpc).stdout == '{"live": true, "ready": true}\n'

    unmoor("stop")
    assert "unmoor start" in unmoor("status", *grpc, status=1).stderr
    assert "has no models" in unmoor("remove", "-m", name).stdout
    assert list((home / "models").iterdir()) == []
    assert checkpoint.read_bytes() == checkpoint_path("nemo1-gpt2b-style").read_bytes()
