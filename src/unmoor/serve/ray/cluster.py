"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import ipaddress
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica

from unmoor.errors import ServerError
from unmoor.serve.listeners import address

logger = logging.getLogger(__name__)

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 512 << 20  # only large requests pass through it; the default is 30% of the memory
_PRIVATE = {
    # On Linux too, this makes 127.0.0.1 the node's address. Otherwise Ray finds one by opening a socket towards
    # a public DNS server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Either would make replicas listen on ports of their own.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # Whoever reaches Ray's ports can run code, and on loopback that is every user of the machine.
    "RAY_AUTH_MODE": "token",
}


@contextlib.contextmanager
def joined_ray(head: str) -> Iterator[None]:
    if "://" in head:
        raise ServerError(f"--ray-address takes the head's HOST:PORT or auto, not {head}. Run on a cluster node.")
    try:
        try:
            ray.init(head, **_QUIET)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ServerError(f"Cannot join the Ray cluster at {head}: {error}") from None
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def local_ray(cpus: int, dashboard_port: int | None = None) -> Iterator[None]:
    """A Ray that uses only loopback, asks nothing of the outside, and leaves no process."""
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    with patch.dict(os.environ, _PRIVATE, RAY_AUTH_TOKEN=token), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", 0):
        earlier = set(psutil.Process().children(recursive=True))
        try:
            _start(cpus, dashboard_port)
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier
            ray.shutdown()
            for process in started:  # Ray leaves its workers and agents to notice that it has gone
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=3)


def keep_replica_on_loopback() -> None:
    """Once built, a replica opens a gRPC port on every interface, even on a node that has only loopback."""
    if ipaddress.ip_address(host := ray.util.get_node_ip_address()).is_loopback:
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address(host, 0))


def _start(cpus: int, dashboard_port: int | None) -> None:
    try:
        with patch.object(Node, "start_api_server", _start_dashboard):
            context: Any = ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},  # Ray would ask the cloud's metadata service about any TPU that it found
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=dashboard_port is not None,
                dashboard_port=dashboard_port,
                **_QUIET,
            )
    except Exception as error:  # Ray raises the base class itself
        raise ServerError(f"Ray could not start: {error}") from error
    logger.info("Started Ray; its logs are in %s/logs", context.address_info["session_dir"])


_start_api_server = Node.start_api_server


def _start_dashboard(node: Node, *, include_dashboard: bool, **options: Any) -> None:
    """Ray starts this process even with the dashboard and usage reports off, and it then probes three clouds'
    metadata services, unless its home folder holds a cluster's config. No setting turns that off."""
    if include_dashboard:
        home = tempfile.mkdtemp(dir=node.get_session_dir_path())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
            _start_api_server(node, include_dashboard=True, **options)
