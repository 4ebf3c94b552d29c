"""`unmoor serve`, and the flags of every command that starts a server."""

import dataclasses
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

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
Backend = Annotated[
    Literal["vllm", "tensorrtllm", "nemo"], typer.Option(help="Whose tensor names Triton clients will use.")
]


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


@flattened
def serve(
    source: Source,
    listening: Listening,
    loading: Loading,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model; by default, SOURCE's last part.")
    ] = None,
    backend: Backend = "vllm",
) -> None:
    """Serve one model to Triton and OpenAI clients."""
    from unmoor.serve.dialects import tensor_model
    from unmoor.serve.registry import FixedRepository
    from unmoor.serve.server import Server

    name = _default_name(source) if name is None else name
    if not name or "/" in name:
        raise UnmoorError(f"A model's name is one part of a URL's path, so it cannot be {name!r}. Pass another --name.")
    repository = FixedRepository({name: {1: lambda: tensor_model(loading.load(source), backend)}})
    Server(repository, listening.options()).run()


def _default_name(source: str) -> str:
    location = re.sub(r"^(?:hf|ngc):([^@:]*).*|^local:(.*)", r"\1\2", source)
    return Path(os.path.abspath(location)).name.removesuffix(".nemo")  # noqa: PTH100 (resolve() would follow links)
