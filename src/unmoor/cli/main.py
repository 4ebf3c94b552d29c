"""The `unmoor` command. Its modules import what is heavy only inside the command that needs it."""

import io
import logging
import os
import sys
import threading
from collections.abc import Sequence
from typing import Annotated

import typer

import unmoor
from unmoor.cli import checkpoints, deploy, generate, ptq, quantize, serve, triton
from unmoor.errors import UnmoorError
from unmoor.serve import LOADER_THREAD

app = typer.Typer(help=unmoor.__doc__, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})
app.add_typer(checkpoints.app)
app.add_typer(triton.app)

app.command()(generate.generate)
app.command()(generate.chat)
app.command()(quantize.quantize)
app.command()(quantize.evaluate)
app.command()(serve.serve)
app.command(context_settings=deploy.DEPLOY_CONTEXT)(deploy.deploy)
app.command()(deploy.query)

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


def run(argv: Sequence[str]) -> int:
    """Runs a command and returns its exit status. Errors are raised."""
    return typer.main.get_command(app).main(list(argv), "unmoor", standalone_mode=False) or 0


def main() -> None:
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot spell
    try:
        typer.main.get_command(app).main(prog_name="unmoor")
    except (UnmoorError, OSError, MemoryError) as error:
        logging.getLogger(__name__).debug("The error came from here:", exc_info=True)
        _exit(f"Error: {str(error) or 'Out of memory.'}")
    except SystemExit as ending:
        _exit(ending.code)


def _exit(status: int | str | None) -> None:
    """A server may be stopped while it loads a model, and Python would wait for that download's thread pool."""
    if not any(thread.name == LOADER_THREAD for thread in threading.enumerate()):
        sys.exit(status)
    if isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    os._exit(1 if isinstance(status, str) else status or 0)
