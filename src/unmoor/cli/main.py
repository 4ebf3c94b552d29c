"""The `unmoor` process, and how it ends. It imports little, so that Ctrl-C is handled from the start."""

import atexit
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from unmoor.errors import UnmoorError

_INTERRUPTED = 128 + signal.SIGINT


def run(argv: Sequence[str]) -> int:
    """Runs a command and returns its exit status. Errors are raised."""
    return _command().main(list(argv), "unmoor", standalone_mode=False) or 0


def main() -> NoReturn:
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write what the locale cannot spell. A closed pipe has to show while the command still runs.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    status = _outcome()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C would otherwise be a traceback from an exit hook
    if isinstance(status, str):
        print(status, file=sys.stderr)
    # Python's own exit waits for thread pools, such as those of a model that a stopped server was still loading.
    atexit._run_exitfuncs()
    os._exit(1 if isinstance(status, str) else status or 0)


def _outcome() -> int | str | None:
    """Runs the command line, and gives an exit status or the message of a failure."""
    try:
        _command().main(prog_name="unmoor")
    except SystemExit as ending:
        return ending.code
    except BaseException as error:
        if _came_from_ctrl_c(error):
            return _INTERRUPTED
        if not isinstance(error, UnmoorError | OSError | MemoryError):
            raise
        logging.getLogger(__name__).debug("The error came from here:", exc_info=True)
        return f"Error: {str(error) or 'Out of memory.'}"
    return 0


def _command() -> Any:
    from typer.main import get_command

    from unmoor.cli.commands import app

    return get_command(app)


def _came_from_ctrl_c(error: BaseException | None) -> bool:
    """Python and extension modules wrap an interrupt that strikes while a class or a module is being made."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _came_from_ctrl_c(error.__context__))
