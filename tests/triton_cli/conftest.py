import os
import socket
import subprocess
from contextlib import ExitStack

import pytest
from huggingface_hub.constants import HF_HOME

from tests.cli.processes import UNMOOR
from tests.serve.conftest import serve  # noqa: F401
from unmoor.cli.main import run
from unmoor.paths import cache_folder
from unmoor.serve.launching.lifetime import started_servers


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A new user's home folder. Downloads and compiled kernels are kept, to save time."""
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("UNMOOR_CACHE", str(cache_folder("")))
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("XDG_STATE_HOME", "UNMOOR_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    assert os.environ["HOME"] == str(tmp_path)
    for server in started_servers():
        server.stop()


@pytest.fixture
def unmoor():
    """Runs the command in a process of its own."""

    def call(*arguments, status=0):
        done = subprocess.run([*UNMOOR, *map(str, arguments)], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return call


@pytest.fixture
def printed(capsys):
    """Runs the command in this process, and gives its standard output."""

    def call(*arguments):
        capsys.readouterr()
        assert run([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture
def free_ports():
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
