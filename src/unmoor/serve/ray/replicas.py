"""The Ray Serve application: each replica is one engine behind the single server's own HTTP routes."""

import dataclasses
import ipaddress
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import unmoor
from unmoor.backends.cpu.machine import usable_cores
from unmoor.errors import EngineError
from unmoor.serve.access import Access
from unmoor.serve.dialects import tensor_model
from unmoor.serve.failures import UnsupportedError
from unmoor.serve.http import Application
from unmoor.serve.memory import Bodies
from unmoor.serve.ray.cluster import keep_replica_on_loopback
from unmoor.serve.ray.plan import Plan, Resources
from unmoor.serve.registry import DRAIN_SECONDS, FixedRepository, Registry
from unmoor.serve.server import ServerOptions, http_routes

DEPLOYMENT = "Replica"
MAX_REQUESTS = 4096  # in a replica, and waiting in a proxy. Ray's default of 5 would starve the engine's batches
TARGET_REQUESTS = 16


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run` and KubeRay. docs/clusters.md lists the arguments."""
    return bind(Plan.parse(arguments))


def bind(plan: Plan, api_key: str | None = None) -> serve.Application:
    machines = list(_machines().values()) if ray.is_initialized() else [{"CPU": usable_cores()}]
    scaling: dict[str, Any] = {"num_replicas": plan.replicas}
    if plan.most > plan.replicas:
        bounds = {"min_replicas": plan.replicas, "max_replicas": plan.most}
        scaling = {"autoscaling_config": bounds | {"target_ongoing_requests": plan.target_requests or TARGET_REQUESTS}}
    deployment = serve.deployment(
        name=DEPLOYMENT,
        ray_actor_options={"num_cpus": plan.cpus(machines), "num_gpus": plan.gpus(machines)},
        max_ongoing_requests=MAX_REQUESTS,
        max_queued_requests=MAX_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
        **scaling,
    )
    return deployment(serve.ingress()(Replica)).bind(plan, api_key)


def _machines() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _share_of_machine() -> dict[str, Any]:
    """Keywords that give a replica the part of the cores and the cache memory that it reserved of the CPUs."""
    context = ray.get_runtime_context()
    reserved, machine = context.get_assigned_resources(), _machines()[context.get_node_id()]
    share = reserved.get("CPU", 0) / machine["CPU"] if "CPU" in reserved else 1.0
    threads = min(reserved.get("CPU", usable_cores()), usable_cores() * share)
    return {"threads": max(1, int(threads)), "memory_share": 1.0 if reserved.get("GPU") else share}


class Replica:
    async def __init__(self, plan: Plan, api_key: str | None) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        key = ServerOptions(api_key=api_key or os.environ.get("UNMOOR_API_KEY")).api_key
        loading = _share_of_machine() | {name: value for name, value in plan.loading.items() if value is not None}
        versions = {1: lambda: tensor_model(unmoor.load(plan.source, **loading), plan.backend)}
        self._registry = Registry(FixedRepository({plan.name: versions}))
        self._application = _BehindProxy(self._registry, key)
        await self._registry.start(None)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._application

    async def check_health(self) -> None:
        if not self._registry.live:
            raise EngineError("The engine has failed.")  # so Ray replaces this replica


class _BehindProxy:
    """The server's routes and guards, fitted to Ray's proxy."""

    def __init__(self, registry: Registry, api_key: str | None) -> None:
        routes = [
            dataclasses.replace(route, handler=_refuse_control, needs="key") if route.needs == "control" else route
            for route in http_routes(registry)
        ]
        self._registry = registry
        bodies = Bodies()
        self._by_loopback = {local: Application(routes, Access(api_key, local), bodies) for local in (False, True)}
        self._header = (b"unmoor-replica", serve.get_replica_context().replica_id.unique_id.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http":

            async def send_signed(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], self._header]
                await send(message)

            scope["path"] = scope["path"].removeprefix(scope["root_path"]) or "/"  # Ray's route prefix
            # A replica is not told where the proxies listen, but each request names the address that it reached.
            await self._by_loopback[_is_loopback(scope["server"][0])](scope, receive, send_signed)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._registry.close()
        await send({"type": "lifespan.shutdown.complete"})


async def _refuse_control(request: Request, body: bytes) -> Response:
    raise UnsupportedError("Replicas do not load or unload on request, which would reach only one. Deploy afresh.")


@lru_cache(16)
def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
