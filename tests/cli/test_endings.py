"""Ctrl-C, a kill, a full disk and a closed pipe, each against a real process."""

import os
import pty
import shutil
import signal
import socket
import threading
from contextlib import suppress

import psutil
import pytest

from tests.checkpoint.file_server import FileServer
from tests.cli.processes import HUNG_SECONDS, ctrl_c, ending, is_alive, job, signal_at, wait_until
from tests.fixtures import SMOL, checkpoint_path
from unmoor.checkpoint import open_checkpoint
from unmoor.cli.main import run
from unmoor.errors import CheckpointError

LLAMA, NEMO = checkpoint_path("nemo2-llama3"), checkpoint_path("nemo1-gpt2b-style")
ANY_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")
ENDLESS = (SMOL, "--max-tokens=8000", "--ignore-eos", "--threads=1")
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("module", ["typer", "numpy.linalg", "datetime"])
def test_ctrl_c_during_an_import(module):
    with job("inspect", NEMO, first=signal_at("import", module, signal.SIGINT)) as process:
        assert ending(process) == (130, "")


def is_compiling(process):
    """Until a child has its own command line, it shows its parent's memory. Other children come and go."""
    with suppress(psutil.Error):
        is_compiler = "unmoor.backends.cpu.kernels.build" in process.cmdline()
        return is_compiler and any("numpy" in part.path for part in process.memory_maps())
    return False


@pytest.mark.parametrize(("command", "status"), [(("generate", "-p", "a"), 130), (("serve", *ANY_PORTS), 0)])
def test_ctrl_c_while_the_kernels_compile(command, status, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"UNMOOR_CACHE": str(tmp_path), "TMPDIR": str(scratch)}
    with job(*command, LLAMA, "--device=cpu", env=environment) as process:
        wait_until(lambda: any(map(is_compiling, psutil.Process(process.pid).children())))
        assert ctrl_c(process) == status
    assert not [*scratch.iterdir(), *tmp_path.rglob("*.zip")]


def test_a_server_that_stops_while_the_kernels_compile_leaves_no_compiler(tmp_path):
    with job("serve", *ANY_PORTS, LLAMA, "--device=cpu", env=os.environ | {"UNMOOR_CACHE": str(tmp_path)}) as process:
        children = psutil.Process(process.pid).children
        wait_until(lambda: any(map(is_compiling, children())))
        compilers = children()
        try:
            for compiler in compilers:
                compiler.suspend()  # so that none ends by itself
            process.terminate()
            assert ending(process)[0] == 0
            wait_until(lambda: not any(map(is_alive, compilers)))
        finally:
            for compiler in compilers:
                with suppress(psutil.NoSuchProcess):
                    compiler.kill()


def test_ctrl_c_ends_a_stream():
    with job("generate", *ENDLESS, "-p", "Once") as process:
        assert process.stdout.read(1)
        assert ctrl_c(process) == 130


def test_ctrl_c_stops_a_chats_reply_and_then_the_chat():
    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(terminal, 1)

    terminal, device = pty.openpty()
    with job("chat", *ENDLESS, "--regex", "(la )+", stdin=device, stdout=device) as process:
        read_until(b"> ")
        os.write(terminal, b"Sing\n")
        read_until(b"la la")
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        # readline overlooks a signal that comes after it has written the prompt but before it waits for a key.
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        assert ctrl_c(process) == 130
    os.close(terminal)
    os.close(device)


@pytest.mark.parametrize("command", ["profile -i openai", "profile -i grpc", "infer -i http --prompt a"])
def test_ctrl_c_while_a_server_does_not_answer(command):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(HUNG_SECONDS)
        with job(*command.split(), "-m", "m", "-p", silent.getsockname()[1]) as process, silent.accept()[0] as client:
            client.recv(1)
            assert ctrl_c(process) == 130


@pytest.mark.parametrize("command", [("catalog",), ("generate", *ENDLESS, "-p", "Once")], ids=lambda words: words[0])
def test_a_closed_pipe_ends_a_command_quietly(command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with job(*command) as process:
        process.stdout.close()
        status, log = ending(process)
    assert status == 1 and "Error" not in log


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_message(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "w") as full, job("catalog", stdout=full) as process:  # noqa: PTH123
        assert ending(process) == (1, "Error: [Errno 28] No space left on device\n")


@pytest.fixture
def out(tmp_path):
    run(["convert", str(NEMO), str(tmp_path / "out")])
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(signal_at("open", ".safetensors", signal.SIGINT), 130, ""), (SMALL_DISK, 1, "It is as it was.")],
    ids=["Ctrl-C", "full disk"],
)
def test_a_conversion_that_fails_leaves_the_old_model(fault, status, message, out):
    before = contents(out.parent)
    with job("convert", LLAMA, out, "--overwrite", first=fault) as process:
        assert (ended := ending(process))[0] == status and message in ended[1]
    assert contents(out.parent) == before


def test_the_next_conversion_clears_what_a_killed_one_left(out):
    before = contents(out)
    with job("convert", LLAMA, out, "--overwrite", first=signal_at("open", ".safetensors", signal.SIGKILL)) as process:
        assert process.wait() == -signal.SIGKILL
    assert contents(out) == before
    (out.parent / ".out.partial/new/stale").touch()
    run(["convert", str(LLAMA), str(out), "--overwrite"])
    assert open_checkpoint(out).spec.family == "llama"
    assert list(out.parent.iterdir()) == [out] and not (out / "stale").exists()


def test_a_kill_between_the_two_renames_loses_no_model(out):
    before = contents(out.parent)
    with job("convert", LLAMA, out, "--overwrite", first=signal_at("os.rename", "new", signal.SIGKILL)) as process:
        assert process.wait() == -signal.SIGKILL
    with pytest.raises(CheckpointError, match="already holds a model"):
        run(["convert", str(LLAMA), str(out)])
    assert contents(out.parent) == before


def test_a_mount_point_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "is_mount", lambda path: path == tmp_path)  # as a container's volume is
    with pytest.raises(CheckpointError, match="a new folder inside it"):
        run(["convert", str(LLAMA), str(tmp_path)])


@pytest.fixture
def server(tmp_path, monkeypatch):
    with FileServer() as server:
        settings = {"UNMOOR_CACHE": tmp_path / "cache", "HF_HUB_CACHE": tmp_path / "cache", "XDG_STATE_HOME": tmp_path}
        for name, value in (settings | {"HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        server.files["/model.nemo"] = NEMO.read_bytes()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["Ctrl-C", "kill", "kill at the end", "full disk"])
def test_a_download_that_is_cut_off_stays_hidden_and_is_resumed(fault, server, tmp_path):
    first = {"kill at the end": signal_at("os.rename", ".partial", signal.SIGKILL), "full disk": SMALL_DISK}
    server.stalled = None if fault in first else threading.Event()
    with job("inspect", source := f"{server.url}/model.nemo", first=first.get(fault, "")) as process:
        if server.stalled:
            wait_until(lambda: any(path.stat().st_size > 50_000 for path in tmp_path.rglob("*.partial")))
            process.send_signal(signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
        status, log = ending(process)
    assert status == {"Ctrl-C": 130, "full disk": 1}.get(fault, -signal.SIGKILL)
    assert ("disk is full" in log) == (fault == "full disk")
    assert not list(tmp_path.rglob("model.nemo"))
    server.stalled, server.sent = None, 0
    assert open_checkpoint(source).spec == open_checkpoint(NEMO).spec
    assert server.sent < NEMO.stat().st_size - 40_000
    assert not list(tmp_path.rglob("*.partial"))


def test_ctrl_c_while_the_hub_stalls_on_a_small_file(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
    server.add_repository("a/b", {"context/model.yaml": bytes(1000)})
    server.stalled = threading.Event()
    with job("inspect", "hf:a/b") as process:
        assert server.stalled.wait(HUNG_SECONDS)
        assert ctrl_c(process) == 130


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--detach",), 130)])
def test_ctrl_c_while_start_loads_a_model(flags, status, server, tmp_path):
    run(["import", "-m", "m", "-s", f"{server.url}/model.nemo", "--repo", str(tmp_path / "models")])
    shutil.rmtree(tmp_path / "cache")
    server.stalled = threading.Event()
    with job("start", "--repo", tmp_path / "models", *ANY_PORTS, *flags) as process:
        assert server.stalled.wait(HUNG_SECONDS)
        assert ctrl_c(process) == status
    assert not list(tmp_path.rglob("*.server"))
