"""Starts a server on this machine, waits for it, and stops it."""

import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx2

UNMOOR = Path(sysconfig.get_path("scripts")) / "unmoor"
READY_WITHIN_SECONDS = 600


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def server(
    command: Sequence[object],
    port: int,
    ready_path: str,
    environment: Mapping[str, str] | None = None,
    log: IO[bytes] | None = None,
) -> Iterator[int]:
    """Run a server for the length of the block, which starts once it is ready. Gives its process id."""
    arguments = [str(part) for part in command]
    with log or tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            if not _becomes_ready(process, f"http://127.0.0.1:{port}{ready_path}"):
                log.seek(0)
                raise SystemExit(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
            yield process.pid
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


def _becomes_ready(process: "subprocess.Popen[bytes]", url: str) -> bool:
    deadline = time.monotonic() + READY_WITHIN_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if client.get(url).status_code == 200:
                    return True
            time.sleep(0.02)
    return False
