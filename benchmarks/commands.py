"""Times the commands that load no model, against a running server."""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.serving.processes import UNMOOR, free_ports, server
from benchmarks.serving.report import describe_machine, table
from tests.fixtures import checkpoint_path

RUNS = 9


def timed(*command: object) -> list[str]:
    seconds = []
    for _ in range(RUNS):
        started = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    return [f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"]


def main() -> None:
    http, grpc, metrics = free_ports(3)
    with tempfile.TemporaryDirectory() as repository:
        source = checkpoint_path("nemo2-llama3")  # so small that `infer` times the command, and not the model
        subprocess.run(
            [UNMOOR, "import", "-m", "m", "-s", source, "--repo", repository], check=True, capture_output=True
        )
        commands: dict[str, list[object]] = {"--help": [], "list": ["--repo", repository], "metrics": ["-p", metrics]}
        for name, flags in {"status": [], "config": ["-m", "m"], "infer": ["-m", "m", "--prompt", "Hello"]}.items():
            commands |= {f"{name} -i grpc": [*flags, "-p", grpc], f"{name} -i http": [*flags, "-p", http]}
        ports = ["--http-port", http, "--grpc-port", grpc, "--metrics-port", metrics]
        with server([UNMOOR, "start", "--repo", repository, *ports], http, "/v2/models/m/ready"):
            rows = [[f"unmoor {name}", *timed(UNMOOR, *name.split(), *flags)] for name, flags in commands.items()]
    rows.append(["python -c pass", *timed(sys.executable, "-c", "pass")])
    print(describe_machine(), end="\n\n")
    print(table(["Command", f"Median of {RUNS}, s", "Slowest, s"], rows, 1))


if __name__ == "__main__":
    main()
