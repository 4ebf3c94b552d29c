"""A folder for what the benchmarks build once: the peers, and models in their formats."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("UNMOOR_BENCHMARK_CACHE") or Path.home() / ".cache" / "unmoor-benchmarks")
PEER_ENVIRONMENT = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}

Run = Callable[..., None]


def once(name: str, make: Callable[[Path, Run], None]) -> Path:
    """Have `make` fill a folder of the cache, unless it has done so before and got to the end."""
    folder = CACHE / name
    finished, log = folder / ".finished", folder / "setup.log"

    def run(*command: str | Path) -> None:
        if shutil.which(command[0]) is None:
            raise SystemExit(f"Setting up {name} needs {command[0]}; install it and run this again.")
        with log.open("ab") as output:
            if subprocess.run(command, stdout=output, stderr=output, env=PEER_ENVIRONMENT).returncode:
                raise SystemExit(f"Setting up {name} failed; see {log}.")

    if not finished.exists():
        print(f"Setting up {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder, run)
        finished.touch()
    return folder
