"""`unmoor serve`, and the flags of every command that starts a server."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unmoor.choices import DialectName
from unmoor.cli.options import Loading, Source, flattened
from unmoor.errors import UnmoorError

if TYPE_CHECKING:
    from unmoor.serve.server import ServerOptions


def _server_flag(text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Server", **details)


Host = Annotated[str, _server_flag("The address to listen on; 0.0.0.0 is every interface.")]
HttpPort = Annotated[int, _server_flag("For Triton's and OpenAI's HTTP routes; 0 is any free port.", min=0, max=65535)]
GrpcPort = Annotated[int, _server_flag("For Triton's gRPC service.", min=0, max=65535)]
MetricsPort = Annotated[int, _server_flag("For Prometheus metrics.", min=0, max=65535)]
ApiKey = Annotated[
    str | None, _server_flag("Require 'Authorization: Bearer KEY'.", envvar="UNMOOR_API_KEY", metavar="KEY")
]
TlsCert = Annotated[Path | None, _server_flag("A PEM certificate chain, for TLS on HTTP and gRPC.", metavar="FILE")]
TlsKey = Annotated[Path | None, _server_flag("The certificate's PEM private key.", metavar="FILE")]
Backend = Annotated[DialectName, typer.Option(help="Whose tensor names Triton clients will use.")]


@dataclass(frozen=True)
class Listening:
    host: Host = "127.0.0.1"
    http_port: HttpPort = 8000
    grpc_port: GrpcPort = 8001
    metrics_port: MetricsPort = 8002
    api_key: ApiKey = field(default=None, repr=False)
    tls_cert: TlsCert = None
    tls_key: TlsKey = None

    def options(self) -> "ServerOptions":
        from unmoor.serve.server import ServerOptions

        return ServerOptions(**dataclasses.asdict(self))


def _ray_flag(text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Replicas, on Ray", **details)


@dataclass(frozen=True)
class Replicating:
    replicas: Annotated[int | None, _ray_flag("Run this many copies behind one HTTP port.", min=1)] = None
    max_replicas: Annotated[int | None, _ray_flag("Add copies under load, up to this many.", min=1)] = None
    target_requests: Annotated[
        int | None, _ray_flag("Requests in flight that autoscaling aims at for each copy; by default, 16.", min=1)
    ] = None
    ray_address: Annotated[
        str | None, _ray_flag("A cluster's head, or auto; by default, a local Ray is started.", metavar="HOST:PORT")
    ] = None
    ray_dashboard_port: Annotated[
        int | None, _ray_flag("Run the local Ray's dashboard, on loopback.", min=1, max=65535)
    ] = None


@flattened
def serve(
    context: typer.Context,
    source: Source,
    listening: Listening,
    loading: Loading,
    replicating: Replicating,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model; by default, SOURCE's last part.")
    ] = None,
    backend: Backend = "vllm",
) -> None:
    """Serve one model to Triton and OpenAI clients."""
    from unmoor.backends.devices import Launch
    from unmoor.serve.dialects import tensor_model
    from unmoor.serve.registry import FixedRepository, model_name
    from unmoor.serve.server import Server

    name = model_name(source, name)
    if replicating == Replicating():
        launch = Launch.current()
        if launch and launch.rank and loading.tensor_parallel * loading.pipeline_parallel > 1:
            loading.load(source)  # works for rank 0, which alone listens, and exits when that has stopped
        repository = FixedRepository({name: {1: lambda: tensor_model(loading.load(source), backend)}})
        Server(repository, listening.options()).run()
        return

    _check_replica_flags(context, replicating)
    from unmoor.serve.ray.plan import Plan
    from unmoor.serve.ray.running import run_locally, run_on_cluster

    counts = replicating.replicas or 1, replicating.max_replicas, replicating.target_requests
    plan = Plan(source, name, backend, *counts, loading.keywords())
    if replicating.ray_address is None:
        run_locally(plan, listening.options(), replicating.ray_dashboard_port)
    else:
        run_on_cluster(plan, listening.options(), replicating.ray_address)


def _check_replica_flags(context: typer.Context, replicating: Replicating) -> None:
    for protocol in ("grpc", "metrics"):
        if (origin := context.get_parameter_source(f"{protocol}_port")) and origin.name != "DEFAULT":
            raise UnmoorError(f"Replicas answer only on the HTTP port. Leave out --{protocol}-port.")
    if replicating.ray_address is not None and replicating.ray_dashboard_port:
        raise UnmoorError("An existing cluster runs its own dashboard. Leave out --ray-dashboard-port.")
