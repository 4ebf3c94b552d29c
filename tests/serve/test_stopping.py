"""A request to stop may come at any moment, and on any thread."""

import asyncio
import gc
import signal
import socket
import threading

import pytest

from tests.serve.toys import Echo
from unmoor.errors import CheckpointError
from unmoor.serve.registry import FixedRepository, Registry
from unmoor.serve.server import Server, ServerOptions


def server_of(load):
    return Server(FixedRepository({"m": {1: load}}), ServerOptions(http_port=0, grpc_port=None, metrics_port=None))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "loading"), (signal.SIGTERM, "serving")])
def test_a_signal_that_lands_on_another_thread_stops_the_server(number, moment, monkeypatch):
    """As when a suspended job is killed: the thread that resumes first takes the signal."""
    monkeypatch.setattr("unmoor.serve.server._SIGNAL_SECONDS", 0.1)
    released = threading.Event()

    def signal_a_thread():
        threading.Timer(0.05, lambda: signal.pthread_kill(threading.get_ident(), number)).start()

    def load():
        if moment == "loading":
            signal_a_thread()
            released.wait()
        return Echo()

    server = server_of(load)
    server.run(signal_a_thread)
    released.set()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.ports.http))


@pytest.mark.timeout(60)
def test_a_stop_that_comes_before_the_start_is_not_lost():
    server = server_of(Echo)
    server.stop()
    server.run(on_ready=pytest.fail)


def test_a_load_that_fails_once_nobody_waits_for_it_logs_no_traceback(caplog):
    """Ctrl-C ends the kernels' compilers too, and so fails the load that it interrupts."""
    loading, released = threading.Event(), threading.Event()

    def load():
        loading.set()
        released.wait()
        raise CheckpointError("The file is truncated.")

    async def abandon():
        registry = Registry(FixedRepository({"m": {1: load}}))
        waiting = asyncio.create_task(registry.load("m"))
        await asyncio.to_thread(loading.wait)
        waiting.cancel()
        await asyncio.wait([waiting])
        released.set()
        await registry.unload("m")  # which waits its turn
        return await registry.index()

    assert asyncio.run(abandon()) == [{"name": "m", "state": "UNAVAILABLE", "reason": "The file is truncated."}]
    gc.collect()
    assert "Traceback" not in caplog.text
