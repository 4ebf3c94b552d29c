"""Every command. Their modules import what is heavy only inside the command that needs it."""

import logging
from typing import Annotated

import typer

import unmoor
from unmoor.cli import checkpoints, deploy, generate, ptq, quantize, serve
from unmoor.cli.triton_client import config, infer, load, metrics, status, unload
from unmoor.cli.triton_profile import profile
from unmoor.cli.triton_repository import import_, list_, remove
from unmoor.cli.triton_server import start, stop

app = typer.Typer(help=unmoor.__doc__, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})

app.command()(generate.generate)
app.command()(generate.chat)
app.command()(checkpoints.inspect)
app.command()(checkpoints.convert)
app.command()(checkpoints.catalog)
app.command()(quantize.quantize)
app.command()(quantize.evaluate)
app.command()(serve.serve)
app.command(context_settings=deploy.DEPLOY_CONTEXT)(deploy.deploy)
app.command()(deploy.query)

for command in (import_, remove, list_, start, stop, load, unload, infer, profile, config, status, metrics):
    app.command(command.__name__.rstrip("_"), rich_help_panel="Model repository and server")(command)

llm = typer.Typer(help="NeMo's `nemo llm` commands.", no_args_is_help=True)
llm.command("generate")(generate.llm_generate)
llm.command("ptq")(ptq.llm_ptq)
app.add_typer(llm, name="llm")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"unmoor {unmoor.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log details, and tracebacks of errors.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    logging.getLogger("unmoor").setLevel(logging.DEBUG if verbose else logging.INFO)
