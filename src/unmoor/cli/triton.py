"""The Triton CLI's commands, and the ones that it lacks."""

import typer

from unmoor.cli.triton_client import config, infer, load, metrics, status, unload
from unmoor.cli.triton_profile import profile
from unmoor.cli.triton_repository import import_, list_, remove
from unmoor.cli.triton_server import start, stop

app = typer.Typer()
for command in (import_, remove, list_, start, stop, load, unload, infer, profile, config, status, metrics):
    app.command(command.__name__.rstrip("_"), rich_help_panel="Model repository and server")(command)
