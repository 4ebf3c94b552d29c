"""Runs `unmoor` as a shell does: in a process group of its own, all of which gets Ctrl-C."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

_MAIN = "from unmoor.cli.main import main; main()"
UNMOOR = [sys.executable, "-c", _MAIN]
HUNG_SECONDS = 30


@contextmanager
def job(*arguments, first="", **options):
    """`first` is Python that runs before the command."""
    script = f"import os, signal, sys\n{first}\n{_MAIN}"
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def signal_at(event, ending, number):
    """Python that signals its own process at an audit event whose first argument has this ending."""
    condition = f"event == {event!r} and str(arguments[0]).endswith({ending!r})"
    return f"sys.addaudithook(lambda event, arguments: {condition} and os.kill(os.getpid(), {int(number)}))"


def ending(process):
    """The exit status and the log, which has no traceback."""
    process.wait(HUNG_SECONDS)
    log = process.stderr.read()
    assert "Traceback" not in log and "Exception" not in log, log
    return process.returncode, log


def ctrl_c(process):
    """The exit status, once the command and all that it started have ended with no complaint."""
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    status, log = ending(process)
    assert "Error" not in log, log
    wait_until(lambda: not any(map(is_alive, children)))
    return status


def wait_until(condition):
    deadline = time.monotonic() + HUNG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
