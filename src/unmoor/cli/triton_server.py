"""`unmoor start` and `unmoor stop`."""

import dataclasses
import json
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import typer

from unmoor.cli.options import flattened
from unmoor.cli.serve import Listening
from unmoor.cli.triton_repository import RepositoryPath
from unmoor.errors import RepositoryError, ServerError
from unmoor.serve.access import check_key
from unmoor.serve.repository.folder import Repository

logger = logging.getLogger(__name__)

_HTTP_PORTS = {"kserve": 8000, "openai": 9000}  # Triton's


@dataclass(frozen=True)
class _Listening(Listening):
    http_port: Annotated[
        int | None,
        typer.Option(
            help="For Triton's and OpenAI's HTTP routes; 0 is any free port.",
            min=0,
            max=65535,
            rich_help_panel="Server",
            show_default="8000, or 9000 with --frontend openai",
        ),
    ] = None  # type: ignore[assignment]


@flattened
def start(
    listening: _Listening,
    repo: RepositoryPath = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once ready, and serve on.")] = False,
    mode: Annotated[Literal["local", "docker"], typer.Option(help="Serve from here, or from a container.")] = "local",
    image: Annotated[
        str | None, typer.Option(help="For --mode docker: an image with Unmoor installed.", show_default="Unmoor's own")
    ] = None,
    server_timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Give up if not ready by then.")
    ] = None,
    frontend: Annotated[
        Literal["kserve", "openai"], typer.Option(help="Chooses the default HTTP port; both are always served.")
    ] = "kserve",
    openai_chat_template_tokenizer: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve every model in the repository. Once ready, prints the ports as one line of JSON."""
    from unmoor.serve.launching import lifetime

    if openai_chat_template_tokenizer:
        raise ServerError(
            "--openai-chat-template-tokenizer does not apply: each model has its own chat template. "
            "To change one, import that model with --chat-template or --tokenizer."
        )
    check_key(listening.api_key)  # another process would take an empty one for none
    if image and mode != "docker":
        raise ServerError("--image goes with --mode docker.")
    repository = Repository(repo)
    if not repository.path.is_dir():
        raise RepositoryError(f"There is no folder {repository.path}. Add a model with: unmoor import -m gpt2")
    http_port = _HTTP_PORTS[frontend] if listening.http_port is None else listening.http_port
    listening = replace(listening, http_port=http_port)
    if detach:
        arguments = _arguments(listening, repo=repository.path, server_timeout=server_timeout, mode=mode, image=image)
        if not (ready := lifetime.detach(arguments, _environment(listening))):
            raise typer.Exit(1)
        print(ready)
        return
    with lifetime.recorded(http_port):
        if mode == "docker":
            _start_container(repository, listening, server_timeout, image)
        else:
            _start_here(repository, listening, server_timeout)


def stop(
    http_port: Annotated[
        int | None, typer.Option("--http-port", "--port", "-p", help="Which server, if there are several.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Stop all of them.")] = False,
) -> None:
    """Stop a server that `unmoor start` began. Requests in flight finish first."""
    from unmoor.serve.launching.lifetime import started_servers

    servers = [server for server in started_servers() if http_port in (None, server.http_port)]
    if not servers:
        where = "" if http_port is None else f" on HTTP port {http_port}"
        raise ServerError(f"No server that `unmoor start` began is running{where}.")
    if len(servers) > 1 and not every:
        ports = ", ".join(str(server.http_port) for server in servers)
        raise ServerError(f"Servers are running on HTTP ports {ports}. Choose one with --http-port, or pass --all.")
    for server in servers:
        server.stop()
        logger.info("Stopped the server, process %d", server.process.pid)


def _start_here(repository: Repository, listening: Listening, timeout: float | None) -> None:
    from unmoor.serve.launching.lifetime import recorded, run_in_time
    from unmoor.serve.server import Server

    if not repository.names():
        logger.warning("%s has no models. Add one with `unmoor import`, then `unmoor load` it.", repository.path)
    server = Server(repository, listening.options())
    with ExitStack() as stack:

        def announce() -> None:
            if not listening.http_port and server.ports.http:
                stack.enter_context(recorded(server.ports.http))
            print(json.dumps(dataclasses.asdict(server.ports)), flush=True)

        run_in_time(server, timeout, announce)


def _start_container(repository: Repository, listening: Listening, timeout: float | None, image: str | None) -> None:
    from unmoor.serve.launching.container import run_container

    tls = {name: path.absolute() for name in ("tls_cert", "tls_key") if (path := getattr(listening, name))}
    inside = replace(listening, host="0.0.0.0", **tls)  # Docker decides who can reach it
    linked = [folder.resolve() for name in repository.names() if (folder := repository.path / name).is_symlink()]
    run_container(
        image,
        _arguments(inside, repo=repository.path, server_timeout=timeout),
        listening.host,
        (listening.http_port, listening.grpc_port, listening.metrics_port),
        [repository.path, *linked, *repository.local_sources(), *tls.values()],
        _environment(listening),
    )


def _arguments(listening: Listening, **flags: object) -> list[str]:
    """The command line of a `start` in another process."""
    flags |= dataclasses.asdict(listening) | {"api_key": None}
    verbose = ["-v"] if logger.isEnabledFor(logging.DEBUG) else []
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
    return [*verbose, "start", *given]


def _environment(listening: Listening) -> dict[str, str]:
    """Anyone on the machine can read a command line, so the key travels apart from it."""
    return {"UNMOOR_API_KEY": listening.api_key} if listening.api_key else {}
