import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.cli.processes import UNMOOR
from tests.fixtures import checkpoint_path
from tests.serve.toys import Echo
from unmoor import __version__
from unmoor.errors import ServerError
from unmoor.serve.launching import lifetime
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions

NEMO = checkpoint_path("nemo1-gpt2b-style")
ANY_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")

# It notes its calls, and runs the container's command here, on loopback.
MOCK_DOCKER = """#!{python}
import json, os, signal, sys
from pathlib import Path

arguments, home = sys.argv[1:], Path.home()
with (home / "docker-calls").open("a") as calls:
    print(json.dumps(arguments), file=calls)
if arguments[0] == "image":
    sys.exit("No such image")
if arguments[0] == "stop":
    os.kill(int((home / arguments[-1]).read_text()), signal.SIGTERM)
if arguments[0] == "run":
    (home / arguments[arguments.index("--name") + 1]).write_text(str(os.getpid()))
    command = [word.replace("0.0.0.0", "127.0.0.1") for word in arguments[arguments.index("unmoor") + 1 :]]
    os.execve(sys.executable, {command!r} + command, os.environ | {{"HOME": str(home / "container")}})
"""


@pytest.fixture
def empty(home):
    (home / "models").mkdir()


def write_vllm_model(folder, **arguments):
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text('backend: "vllm"\ninstance_group [{kind: KIND_MODEL}]')
    (folder / "1/model.json").write_text(json.dumps({"gpu_memory_utilization": 0.85, **arguments}))


def test_a_triton_cli_repository_serves_beside_a_broken_model_and_a_later_one(printed, unmoor, home):
    printed("convert", checkpoint_path("nemo2-llama3"), home / "llama")
    write_vllm_model(home / "models/llama", model=str(home / "llama"), max_model_len=32)
    write_vllm_model(home / "models/broken", model=str(home / "llama"), quantization="awq")
    started = unmoor("start", "--detach", "--api-key", "sesame", *ANY_PORTS)
    assert 'quantization="awq"' in started.stderr
    assert "sesame" not in " ".join(lifetime.started_servers()[0].process.cmdline())
    ports = json.loads(started.stdout)

    printed("import", "-m", "later", "-s", NEMO, "--backend", "nemo")
    for protocol in ("grpc", "http"):
        remote = ("-i", protocol, "-p", ports[protocol], "--api-key", "sesame")
        assert printed("infer", "-m", "llama", "--prompt", "The value", *remote).startswith("The value")
        with pytest.raises(ServerError, match="32"):
            printed("infer", "-m", "llama", "--prompt", "value " * 40, *remote)
        with pytest.raises(ServerError, match="--api-key"):
            printed("load", "-m", "later", *remote[:4])
        printed("load", "-m", "later", *remote)
        assert printed("infer", "-m", "later", "--prompt", "The value", "--max-tokens", 4, *remote).strip()
        printed("unload", "-m", "later", *remote)
        with pytest.raises(ServerError, match="unloaded"):
            printed("config", "-m", "later", *remote)
    printed("stop", "-p", ports["http"])


def test_a_taken_port_fails_the_start(unmoor, empty):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = unmoor("start", "--detach", *ANY_PORTS, f"--http-port={port}", status=1)
    assert failed.stderr.count("Error:") == 1
    assert str(port) in failed.stderr
    assert lifetime.started_servers() == []


def test_a_start_that_takes_too_long_is_given_up():
    released = threading.Event()
    repository = FixedRepository({"slow": {1: lambda: released.wait() and Echo()}})
    server = Server(repository, ServerOptions(http_port=0, grpc_port=0, metrics_port=0))
    with pytest.raises(ServerError, match="--server-timeout"):
        lifetime.run_in_time(server, 0.2, on_ready=pytest.fail)
    released.set()


def test_stop_ends_only_the_server_that_is_named(printed, empty, free_ports):
    commands = [[*UNMOOR, "start", *ANY_PORTS, f"--http-port={port}"] for port in free_ports[:2]]
    first, second = servers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert [json.loads(server.stdout.readline())["http"] for server in servers] == free_ports[:2]
    with pytest.raises(ServerError, match="--all"):
        printed("stop")
    printed("stop", "-p", free_ports[0])
    assert (first.wait(), second.poll()) == (0, None)
    second.send_signal(signal.SIGINT)
    second.wait()
    with pytest.raises(ServerError, match="No server"):
        printed("stop")


def test_stop_spares_a_process_that_inherited_a_servers_id(printed, home):
    with lifetime.recorded(8000):
        [record] = home.rglob("*.server")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        stale = record.with_name(record.name.replace(str(os.getpid()), str(bystander.pid), 1))
        stale.touch()
        with pytest.raises(ServerError, match="No server"):
            printed("stop")
        bystander.communicate(b"\n")
    assert bystander.returncode == 0
    assert not stale.exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--image", "mine"], "--mode docker"),
        (["--openai-chat-template-tokenizer", "gpt2"], "--chat-template"),
        (["--detach", "--api-key", ""], "API key"),
        (["--mode", "docker"], "Install Docker"),
    ],
)
def test_start_refuses_by_name(printed, empty, home, monkeypatch, flags, named):
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(ServerError, match=named):
        printed("start", *ANY_PORTS, *flags)


@pytest.mark.parametrize("image", [None, "mine:1"])
def test_docker_mode_with_a_mock_docker(printed, unmoor, home, monkeypatch, free_ports, image):
    (home / "docker").write_text(MOCK_DOCKER.format(python=sys.executable, command=UNMOOR))
    (home / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(home))
    printed("import", "-m", "m", "-s", shutil.copy(NEMO, home / "a,b.nemo"))
    ports = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports, strict=True)]
    unmoor("start", "--detach", "--mode=docker", "--api-key=sesame", *ports, *([f"--image={image}"] if image else []))
    with pytest.raises(ServerError, match="--api-key"):
        printed("config", "-m", "m", "-p", free_ports[1])
    printed("stop")

    log = (home / "docker-calls").read_text()
    *preparing, run, stop = map(json.loads, log.splitlines())
    assert [call[0] for call in preparing] == ([] if image else ["image", "build"])
    assert run[run.index("unmoor") - 1] == (image or f"unmoor:{__version__}")
    assert {f"--publish=127.0.0.1:{port}:{port}" for port in free_ports} < set(run)
    assert f"--mount=type=bind,source={home}/models,target={home}/models,readonly" in run
    assert f'--mount=type=bind,"source={home}/a,b.nemo","target={home}/a,b.nemo",readonly' in run
    assert "--env=UNMOOR_API_KEY" in run
    assert "sesame" not in log
    assert (stop[0], stop[-1]) == ("stop", run[run.index("--name") + 1])
