"""Replicas on a real Ray. It is slow to start, so each of its two tests goes through several things."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
import pytest
from openai import OpenAI

import unmoor
from tests.fixtures import checkpoint_path
from tests.isolation import isolated, listeners_off_loopback, other_processes, outside_attempts
from tests.serve.clients import connect, tensors
from tests.serve.toys import eventually
from unmoor.cli.main import run
from unmoor.serve.ray.plan import Plan
from unmoor.serve.server import Ports

SOURCE = str(checkpoint_path("nemo2-llama3"))
BIN = Path(sys.executable).parent
URL = "http://127.0.0.1:8000"
PROMPT = "Deep learning is"
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 200, "ignore_eos": True}


def alone(max_tokens):
    with unmoor.load(SOURCE, threads=1) as model:
        return model.generate([PROMPT], max_tokens=max_tokens, temperature=0, ignore_eos=True)[0].text


@contextlib.contextmanager
def serving(*flags):
    command = [BIN / "unmoor", "serve", SOURCE, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            log = []
            while not (log and log[-1].startswith("Ready")):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            yield process
        finally:
            process.kill()


def replica_pids():
    return [pid for pid, command in other_processes().items() if command.startswith("ray::ServeReplica")]


def engines(client):
    """The figures of both replicas. Ray chooses which one answers, and may favour one for a while."""
    figures = {}

    def both_have_answered():
        reply = client.get("/v1/stats")
        figures[reply.headers["unmoor-replica"]] = reply.json()["models"][0]
        return len(figures) == 2

    eventually(both_have_answered)
    return figures


@dataclass
class Attempt:
    began: float
    replica: str | None = None
    text: str = ""
    whole: bool = False


def stream_once(client, attempts, n=8):
    attempts.append(attempt := Attempt(time.monotonic()))
    body = GREEDY | {"stream": True, "n": n}
    with contextlib.suppress(httpx2.TransportError), client.stream("POST", "/v1/completions", json=body) as reply:
        attempt.replica = reply.headers.get("unmoor-replica")
        for line in reply.iter_lines():
            attempt.whole |= line == "data: [DONE]"
            if line.startswith("data: {"):
                attempt.text += "".join(each["text"] for each in json.loads(line[6:])["choices"] if not each["index"])
    return attempt


@contextlib.contextmanager
def under_load(client, clients):
    attempts, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            stream_once(client, attempts)

    with ThreadPoolExecutor(clients) as pool:
        workers = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield attempts
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def check_routes_and_guards(client):
    text = alone(8)
    with OpenAI(base_url=f"{URL}/v1", api_key="sesame") as openai:
        options = {"max_tokens": 8, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
        pieces = openai.completions.create(model="model", prompt=PROMPT, **options)
        assert "".join(piece.choices[0].text for piece in pieces) == text
    with connect(Ports(http=8000), "http") as triton:
        assert triton.is_server_ready()
        inputs = tensors("http", prompts=[[PROMPT]], max_length=[[8]])
        result = triton.infer("model", inputs, headers={"authorization": "Bearer sesame"})
        assert result.as_numpy("sentences").item().decode() == text
    assert httpx2.get(f"{URL}/v1/models").status_code == 401
    assert client.get("/v1/models", headers={"origin": "http://other.example"}).status_code == 403
    assert client.post("/v1/completions", content="{").status_code == 400
    assert client.post("/v2/repository/models/model/unload").status_code == 501


def check_that_a_disconnect_cancels(client):
    def total(figure):
        return sum(engine[figure] for engine in engines(client).values())

    body, before = GREEDY | {"prompt": [PROMPT] * 16, "n": 128}, total("generated_tokens")
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        assert next(reply.iter_lines()).startswith("data: {")
    with pytest.raises(httpx2.ReadTimeout):
        client.post("/v1/completions", json=body, timeout=0.3)
    eventually(lambda: total("running") + total("waiting") == 0)
    assert total("generated_tokens") - before < 16 * 128 * 200


@isolated
def test_killing_one_of_two_local_replicas_fails_only_its_own_requests():
    text = alone(200)
    with (
        serving("--replicas", "2", "--backend", "nemo", "--api-key", "sesame") as process,
        httpx2.Client(base_url=URL, headers={"authorization": "Bearer sesame"}, timeout=60) as client,
    ):
        check_routes_and_guards(client)
        check_that_a_disconnect_cancels(client)
        first, (victim, survivor) = set(engines(client)), replica_pids()

        with under_load(client, clients=12) as attempts:
            eventually(lambda: {each.replica for each in attempts if each.text and not each.whole} == first)
            os.kill(victim, signal.SIGKILL)
            eventually(lambda: not psutil.pid_exists(victim))
            killed = time.monotonic()
            eventually(lambda: sum(each.whole for each in attempts if each.began > killed) >= 24)

        [dead] = first - set(engines(client))
        failed = [each for each in attempts if not each.whole]
        assert failed and all(each.replica in (dead, None) and each.began < killed for each in failed)
        assert {each.text for each in attempts if each.whole} == {text}
        assert len(replica_pids()) == 2 and survivor in replica_pids()
        assert listeners_off_loopback() == []

        with ThreadPoolExecutor(1) as pool:
            last = pool.submit(stream_once, client, started := [], n=128)
            eventually(lambda: started and started[0].text)
            process.terminate()
            assert last.result().whole
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
    assert other_processes() == {}
    assert outside_attempts() == 0


@isolated
def test_an_existing_cluster_takes_the_command_and_the_importable_application():
    import ray
    from ray import serve

    from unmoor.serve.ray.cluster import local_ray

    with local_ray(cpus=2), httpx2.Client(base_url=URL, timeout=60) as client:
        head = ray.get_runtime_context().gcs_address
        flags = ["--address", head, "--non-blocking", "--name", "imported", "--route-prefix", "/tiny"]
        arguments = [f"source={SOURCE}", "name=tiny", "max_context=64", "max_replicas=2", "threads=1"]
        subprocess.run([BIN / "serve", "run", *flags, "unmoor.serve.ray.replicas:application", *arguments], check=True)
        assert client.get("/tiny/v1/models/tiny").json()["max_model_len"] == 64
        assert client.get("/tiny/v1/models", headers={"host": "other.example"}).status_code == 403
        scaling = serve.context._get_global_client().get_serve_details()["applications"]["imported"]
        bounds = scaling["deployments"]["Replica"]["deployment_config"]["autoscaling_config"]
        assert (bounds["min_replicas"], bounds["max_replicas"]) == (1, 2)

        with serving("--ray-address", head, "--threads", "1") as process:
            assert client.post("/v1/completions", json=GREEDY).json()["choices"][0]["text"] == alone(200)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        assert list(serve.status().applications) == ["imported"]
    assert other_processes() == {}
    assert outside_attempts() == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--grpc-port", "8001"], "Leave out --grpc-port"),
        (["--metrics-port", "9"], "Leave out --metrics-port"),
        (["--max-replicas", "1"], "cannot be below"),
        (["--target-requests", "4"], "autoscaling"),
        (["--device", "cuda:1"], "its own GPUs"),
        (["--ray-address", "auto", "--ray-dashboard-port", "8265"], "its own dashboard"),
        (["--ray-address", "auto", "--http-port", "0"], "cannot be 0"),
        (["--http-port", "0"], "absent"),
    ],
)
def test_what_replicas_cannot_do_is_refused_before_ray_starts(flags, complaint, tmp_path):
    with pytest.raises(unmoor.UnmoorError, match=complaint):
        run(["serve", str(tmp_path / "absent"), "--replicas", "2", *flags])


def test_a_port_in_use_is_refused_before_ray_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(unmoor.UnmoorError, match="--http-port"):
        run(["serve", str(tmp_path / "absent"), "--replicas", "2", "--http-port", str(taken.getsockname()[1])])


def test_arguments_given_as_text_get_their_types():
    plan = Plan.parse({"source": "hf:a/b@main", "replicas": "2", "speculate": "false", "quantize": "int8"})
    assert plan == Plan("hf:a/b@main", "b", replicas=2, loading={"speculate": False, "quantize": "int8"})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "`source`"),
        ({"source": "m", "replica": 2}, "Did you mean replicas"),
        ({"source": "m", "replicas": "0"}, "`replicas`"),
        ({"source": "m", "dtype": "int3"}, "`dtype`"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    with pytest.raises(unmoor.UnmoorError, match=complaint):
        Plan.parse(arguments)


@pytest.mark.parametrize(
    ("machines", "most", "each"), [([16], 2, 8), ([16], 3, 5), ([0, 8, 8], 3, 4), ([4, 32], 2, 16), ([2], 4, 1)]
)
def test_replicas_get_as_many_cpus_as_leave_room_for_all(machines, most, each):
    assert Plan("m", "m", max_replicas=most).cpus([{"CPU": count} for count in machines]) == each


@pytest.mark.parametrize(("device", "present", "each"), [("auto", 0, 0), ("auto", 8, 2), ("cpu", 8, 0), ("cuda", 0, 2)])
def test_a_replica_reserves_a_gpu_for_each_rank(device, present, each):
    assert Plan("m", "m", loading={"device": device, "tensor_parallel": 2}).gpus([{"GPU": present}]) == each
