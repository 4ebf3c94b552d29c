"""`unmoor serve` as its users run it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.fixtures import SMOL, checkpoint_path, expected
from tests.serve.clients import connect, events, generate, grpc_stream, request, stream, tensors, until_final
from unmoor.checkpoint import open_checkpoint
from unmoor.serve.server import Ports

NEMO = "nemo1-gpt2b-style"
COMMAND = [str(Path(sys.executable).with_name("unmoor")), "serve"]
ANY_PORTS = ["--http-port", "0", "--grpc-port", "0", "--metrics-port", "0"]


@contextmanager
def running(source, *flags, **environment):
    command = [*COMMAND, str(source), *ANY_PORTS, "--threads", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            log = []
            while not (log and log[-1].startswith("Ready")):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            yield process, Ports(*map(int, re.findall(r"127\.0\.0\.1:(\d+)", log[-1])))
        finally:
            process.kill()


def test_a_nemo_file_answers_tritonclient_and_ctrl_c_ends_it_quietly():
    case, key = expected(NEMO)["cases"][0], {"authorization": "Bearer sesame"}
    [continuation] = re.findall(
        f"(?s){re.escape(case['text'])}(.*)",
        open_checkpoint(checkpoint_path(NEMO)).load_tokenizer().decode(case["token_ids"] + case["greedy_ids"][:8]),
    )
    flags = ["--backend", "nemo", "--dtype", "float32"]
    with running(checkpoint_path(NEMO), *flags, UNMOOR_API_KEY="sesame") as (process, ports):
        for protocol in ("http", "grpc"):
            inputs = tensors(protocol, prompts=[[case["text"]]], max_length=np.int64([[8]]))
            with connect(ports, protocol) as client:
                result = client.infer("model", inputs, headers=key.copy())
                assert result.as_numpy("sentences").item().decode() == continuation
                with pytest.raises(InferenceServerException, match="API key"):
                    client.infer("model", inputs)
        with grpc_stream(ports, key) as (client, replies):
            client.async_stream_infer("model", inputs)
            assert until_final(replies)[-1]["sentences"].item().decode() == continuation
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")


def test_smollm2_streams_on_both_protocols_and_sigterm_drains_it():
    prompt, sampling = "The capital of France is", {"temperature": 0, "max_tokens": 12}
    with running(SMOL) as (process, ports):
        name = "SmolLM2-135M-Instruct"
        body = {"text_input": prompt, "exclude_input_in_output": True, **sampling}
        whole = generate(ports, name, **body).json()["text_output"]
        assert whole.startswith(" Paris")
        over_http = events(generate(ports, name, "generate_stream", **body, stream=True))
        assert "".join(event["text_output"] for event in over_http) == whole and len(over_http) > 1
        over_grpc = stream(ports, name, text_input=[prompt], stream=[True], sampling_parameters=[json.dumps(sampling)])
        assert b"".join(reply["text_output"][0] for reply in over_grpc).decode() == whole
        completion = request(ports, "POST", "/v1/completions", json={"model": name, "prompt": prompt, **sampling})
        assert completion.json()["choices"][0]["text"] == whole

        with grpc_stream(ports) as (client, replies):
            inputs = tensors("grpc", text_input=[prompt], stream=[True], return_num_output_tokens=[True])
            client.async_stream_infer(name, inputs, parameters={"max_tokens": 100, "ignore_eos": True})
            first = replies.get(timeout=120)[0].as_numpy("num_output_tokens")
            process.terminate()
            assert first + sum(reply["num_output_tokens"] for reply in until_final(replies)) == [100]
        assert (process.wait(60), process.stderr.read()) == (0, "")


def failure(*arguments):
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert result.returncode == 1 and not result.stdout
    return result.stderr.splitlines()


def test_a_port_in_use_is_one_message():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = str(taken.getsockname()[1])
        [message] = failure(str(checkpoint_path(NEMO)), *ANY_PORTS, "--grpc-port", port)
    assert port in message and "--grpc-port" in message


def test_a_missing_checkpoint_is_one_message(tmp_path):
    assert "absent.nemo" in (lines := failure(str(tmp_path / "absent.nemo"), *ANY_PORTS))[-1]
    assert lines[:-1] == ["Loading absent"]


STUCK_DOWNLOAD = """
import concurrent.futures, threading, unmoor
from unmoor.cli.main import main

def load(*_, **__):
    waiting = concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)
    print("downloading", flush=True)
    waiting.result()

unmoor.load = load
main()
"""


def test_ctrl_c_does_not_wait_for_a_download():
    command = [sys.executable, "-c", STUCK_DOWNLOAD, "serve", "model", *ANY_PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
