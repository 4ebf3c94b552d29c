"""`unmoor serve --replicas`: deploys the application, reports on it, and takes it down at a signal."""

import contextlib
import ipaddress
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve._private.common import ReplicaState
from ray.serve.context import _get_global_client

from unmoor.backends.cpu.machine import usable_cores
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.sources import is_local
from unmoor.errors import ServerError
from unmoor.serve.listeners import address, bind
from unmoor.serve.ray import replicas
from unmoor.serve.ray.cluster import joined_ray, local_ray
from unmoor.serve.ray.plan import Plan
from unmoor.serve.server import ServerOptions, warn_if_open

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RAY_ERRORS = (ray.exceptions.RayError, serve.exceptions.RayServeException)


def run_locally(plan: Plan, options: ServerOptions, dashboard_port: int | None = None) -> None:
    with _as_a_command():
        # What would fail in every replica fails here, before Ray starts; and a download is made once.
        with bind(options.host, options.http_port or 0, "HTTP") as sock:
            host, port = sock.getsockname()[:2]
        http = _http_options(replace(options, host=host, http_port=port))
        open_checkpoint(plan.source, *map(plan.loading.get, ("tokenizer", "adapter", "heads")))
        warn_if_open(options, ipaddress.ip_address(host).is_loopback)
        cpus = max(usable_cores(), plan.most * (plan.loading.get("threads") or 1))
        if cpus > usable_cores():
            logger.warning("The replicas' %d threads will share %d cores, which slows them all.", cpus, usable_cores())
        with local_ray(cpus, dashboard_port):
            if dashboard_port:
                logger.info("Ray's dashboard is on 127.0.0.1:%d", dashboard_port)
            stop_asked = _catch_sigterm()
            machine = ray.cluster_resources()
            if (needed := plan.most * plan.gpus([machine])) > (present := int(machine.get("GPU", 0))):
                raise ServerError(f"The replicas need {needed} GPUs, and this machine has {present}. Ask for fewer.")
            _deploy(plan, options, http)
            _watch(plan.name, http, stop_asked)
            serve.delete(plan.name)


def run_on_cluster(plan: Plan, options: ServerOptions, ray_address: str) -> None:
    if not options.http_port:
        raise ServerError("Every node of a cluster listens on the same port, so --http-port cannot be 0.")
    http = _http_options(options)
    paths = {name: _absolute(value) for name in ("tokenizer", "adapter") if (value := plan.loading.get(name))}
    plan = replace(plan, source=_absolute(plan.source), loading={**plan.loading, **paths})
    with _as_a_command(), joined_ray(ray_address), _guest_of_serve(plan.name, http):
        stop_asked = _catch_sigterm()
        warn_if_open(options, options.host in ("127.0.0.1", "::1", "localhost"))
        _deploy(plan, options, http)
        _watch(plan.name, http, stop_asked)


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Ctrl-C is an ordinary end, what Ray prints is a log, and its failures are one message."""
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(sys.stderr):
            yield
    except _RAY_ERRORS as error:
        raise ServerError(f"Ray Serve failed: {_cause(str(error))}") from error


def _absolute(source: str) -> str:
    return os.path.abspath(source.removeprefix("local:")) if is_local(source) else source  # noqa: PTH100


def _http_options(options: ServerOptions) -> dict[str, Any]:
    certificate, key = (str(path.absolute()) for path in tls) if (tls := options.tls()) else (None, None)
    return {"host": options.host, "port": options.http_port, "ssl_certfile": certificate, "ssl_keyfile": key}


def _catch_sigterm() -> threading.Event:
    """To be called once Ray has started, which sets a handler of its own."""
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    return asked


@contextlib.contextmanager
def _guest_of_serve(name: str, http: dict[str, Any]) -> Iterator[None]:
    """Leaves a cluster's Ray Serve as it was found."""
    if running := _get_global_client(raise_if_no_controller_running=False):
        if name in serve.status().applications:
            raise ServerError(f"This cluster already has an application named {name}. Delete it, or pass --name.")
        for option, wanted in http.items():  # Ray would only warn, and serve without TLS or on another address
            if (actual := getattr(running.http_config, option)) != wanted:
                raise ServerError(
                    f"Ray Serve already runs on this cluster with the {option} {actual}, not {wanted}. "
                    "Pass flags that match it."
                )
    try:
        yield
    finally:
        with contextlib.suppress(*_RAY_ERRORS):  # the cluster has gone
            serve.delete(name)
            if not running and not serve.status().applications:
                serve.shutdown()


def _deploy(plan: Plan, options: ServerOptions, http: dict[str, Any]) -> None:
    logging.getLogger("ray.serve").disabled = True
    logger.info("Loading %s", plan.name)
    serve.start(http_options=http, logging_config={"enable_access_log": False})
    target = serve.RunTarget(replicas.bind(plan, options.api_key), name=plan.name)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def _watch(name: str, http: dict[str, Any], stop_asked: threading.Event) -> None:
    """Logs each change in the replicas until asked to stop."""
    ready, count, message = False, 0, ""
    while not stop_asked.is_set():
        if not (status := serve.status().applications.get(name)):
            raise ServerError(f"The application {name} is no longer on the cluster.")
        deployment = status.deployments.get(replicas.DEPLOYMENT)
        if status.status == "DEPLOY_FAILED" and not ready:
            raise ServerError(_cause((deployment and deployment.message) or status.message))
        if deployment and count != (count := deployment.replica_states.get(ReplicaState.RUNNING, 0)):
            logger.info("Replicas running: %d", count)
        if deployment and message != (message := deployment.message) and message:
            logger.info("Ray: %s", _cause(message))
        if not ready and (ready := status.status == "RUNNING"):
            logger.info("Ready: HTTP on %s", address(http["host"], http["port"]))
        time.sleep(_POLL_SECONDS)


def _cause(message: str) -> str:
    """Ray reports a failure as a traceback."""
    return re.split(r"(?m)^[\w.]+(?:Error|Exception): ", message)[-1].strip()
