"""The Triton CLI's commands that talk to a running server, Unmoor's or a real Triton."""

import json
import logging
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from unmoor.cli.options import flattened
from unmoor.cli.triton_repository import ModelName
from unmoor.client.address import Address
from unmoor.client.connection import Connection, connect, is_decoupled
from unmoor.errors import ServerError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Location:
    url: Annotated[str, typer.Option("--url", "-u", help="The server: HOST, HOST:PORT or a URL.")] = "127.0.0.1"
    port: Annotated[
        int | None,
        typer.Option("--port", "-p", min=1, max=65535, show_default="8001 for gRPC, 8000 for HTTP, 8002 for metrics"),
    ] = None
    api_key: Annotated[str | None, typer.Option(envvar="UNMOOR_API_KEY", help="The server's key.")] = None

    def address(self, protocol: str | None) -> Address:
        return Address.parse(protocol, self.url, self.port, self.api_key)


@dataclass(frozen=True)
class Remote(Location):
    protocol: Annotated[
        Literal["grpc", "http"] | None, typer.Option("--protocol", "-i", case_sensitive=False, show_default="grpc")
    ] = None

    def connect(self) -> Connection:
        return connect(self.address(self.protocol))


@flattened
def status(remote: Remote) -> None:
    """Say whether a server is live and ready. Fails unless it is both."""
    with remote.connect() as connection:
        health = connection.health()
    print(json.dumps(health))
    if not all(health.values()):
        raise ServerError("The server is not ready. Its log says why.")


@flattened
def config(model: ModelName, remote: Remote) -> None:
    """Print a served model's config as JSON."""
    with remote.connect() as connection:
        print(json.dumps(connection.config(model), indent=2))


@flattened
def metrics(remote: Remote) -> None:
    """Print a server's Prometheus metrics as JSON. They always come over HTTP."""
    from unmoor.client.over_http import HttpConnection

    with HttpConnection(remote.address("metrics")) as connection:
        print(json.dumps(connection.metrics(), indent=2))


@flattened
def load(model: ModelName, remote: Remote) -> None:
    """Have a running server load, or load afresh, a model in its repository."""
    with remote.connect() as connection:
        connection.load(model)
    logger.info("Loaded %s", model)


@flattened
def unload(model: ModelName, remote: Remote) -> None:
    """Have a running server free a model."""
    with remote.connect() as connection:
        connection.unload(model)
    logger.info("Unloaded %s", model)


@flattened
def infer(
    model: ModelName,
    remote: Remote,
    prompt: Annotated[str | None, typer.Option(help="The text for a language model.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 always takes the likeliest token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every output tensor, as JSON.")] = False,
) -> None:
    """Send one request, and print the text of the answer."""
    from unmoor.client.tensors import prompt_inputs, whole_text

    with remote.connect() as connection:
        model_config = connection.config(model)
        inputs = prompt_inputs(model_config, prompt, max_tokens, temperature)
        logger.debug("Sending %s", {name: array.shape for name, array in inputs.items()})
        responses = list(connection.infer(model, inputs, is_decoupled(model_config)))
    if not as_json and (text := whole_text(responses)) is not None:
        print(text)
        return
    for outputs in responses:
        print(json.dumps({name: array.tolist() for name, array in outputs.items()}, ensure_ascii=False))
