"""Servers that `unmoor start` began: starting one in time or in the background, and finding it again to stop it."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from unmoor.errors import ServerError

if TYPE_CHECKING:
    from unmoor.serve.server import Server

logger = logging.getLogger(__name__)

STOP_SECONDS = 45  # a server drains for up to 30, and a container is given 40
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Started:
    process: psutil.Process
    http_port: int

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
            if not self._ends_within(STOP_SECONDS):
                logger.warning("The server did not stop within %d seconds, and was killed.", STOP_SECONDS)
                self.process.kill()
                self._ends_within(STOP_SECONDS)

    def _ends_within(self, seconds: float) -> bool:
        """Unlike `Process.wait`, does not depend on the process's parent to reap it."""
        deadline = time.monotonic() + seconds
        while self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def _records() -> Path:
    """A folder for each machine, since a home folder may be shared."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    folder = state / "unmoor" / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


@contextmanager
def recorded(http_port: int) -> Iterator[None]:
    """Lets `started_servers` find this process. It holds its record open, which a later owner of its id will not.

    A server that takes any free port is recorded again once it knows which.
    """
    try:
        record = _records() / f"{os.getpid()}-{http_port}.server"
        held = record.open("w")
    except OSError as error:
        logger.warning("`unmoor stop` will not find this server: %s", error)
        yield
        return
    try:
        with held:
            yield
    finally:
        record.unlink(missing_ok=True)


def started_servers() -> list[Started]:
    """The ones still running. Records that others left behind are deleted."""
    servers: dict[int, Started] = {}
    for record in sorted(_records().glob("[0-9]*-[0-9]*.server")):
        pid, port = map(int, record.stem.split("-"))
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if any(Path(file.path) == record for file in process.open_files()):
                servers[pid] = Started(process, port)  # port 0 sorts first
                continue
        record.unlink(missing_ok=True)
    return list(servers.values())


def run_in_time(server: "Server", timeout: float | None, on_ready: Callable[[], None]) -> None:
    """Serves until stopped. Reports progress until the server is ready, and gives up if that takes too long."""
    began, settled, late = time.monotonic(), threading.Event(), threading.Event()
    deadline = began + (timeout or float("inf"))

    def watch() -> None:
        while not settled.wait(min(_PROGRESS_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                late.set()
                server.stop(drain=False)
                return
            logger.info("Still loading, after %.0f seconds", time.monotonic() - began)

    def ready() -> None:
        settled.set()
        on_ready()

    threading.Thread(target=watch, name="unmoor-progress", daemon=True).start()
    try:
        server.run(ready)
    finally:
        settled.set()
    if late.is_set():
        raise ServerError(f"The server was not ready within {timeout:g} seconds. Raise --server-timeout.")


def detach(arguments: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Runs `unmoor ARGUMENTS` in the background, and relays its log until it prints the line that says it is ready.

    Gives that line, or None if the command ended first; its log has then said why.
    """
    log = _records() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    command = [sys.executable, "-P", "-c", "from unmoor.cli.main import main; main()", *arguments]
    with log.open("ab") as sink, log.open(encoding="utf-8", errors="replace") as source, ThreadPoolExecutor(1) as pool:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=sink,
            env={**os.environ, **environment},
            start_new_session=True,
            text=True,
        )
        assert child.stdout
        line = pool.submit(child.stdout.readline)
        try:
            while wait([line], timeout=0.05).not_done:
                sys.stderr.write(source.read())
        except BaseException:
            child.terminate()
            raise
        if not line.result():
            child.wait()
        sys.stderr.write(source.read())
    if not line.result():
        log.unlink()
        return None
    logger.info("Running as process %d, with its log in %s. End it with `unmoor stop`.", child.pid, log)
    return line.result().rstrip()
