"""Times Unmoor from the command to its first token, and measures its memory and an idle server's use of the CPU."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import product

import psutil

from benchmarks.serving.engines import serve_command, width_flags
from benchmarks.serving.load import Request, run_over_http
from benchmarks.serving.models import WEIGHT_BITS, Model
from benchmarks.serving.processes import UNMOOR, server
from benchmarks.serving.report import describe_machine, table

PROMPT = "Deep learning is"
WARM_RUNS = 3
SETTLE_SECONDS, IDLE_SECONDS = 1, 5


@dataclass(frozen=True)
class Start:
    seconds: float
    peak_bytes: int


def generate_one_token(model: Model, width: str, environment: dict[str, str]) -> Start:
    command = [str(UNMOOR), "generate", model.source, *width_flags(width), "--prompt", PROMPT]
    command += ["--max-tokens", "1", "--temperature", "0"]
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read().decode(errors='replace')}")
    return Start(seconds, usage.ru_maxrss * 1024)


def idle_server(model: Model, width: str, environment: dict[str, str]) -> tuple[float, float, int]:
    """Seconds until a server's first token; then, once it is idle, the percent of a core and the bytes that it uses."""
    command, port = serve_command(model.source, width)
    started = time.perf_counter()
    with server(command, port, "/v2/health/ready", environment) as process_id:
        (completion,) = run_over_http(port, [[Request(PROMPT, [], output_tokens=8, temperature=0)]])
        time.sleep(SETTLE_SECONDS)
        process = psutil.Process(process_id)
        return completion.arrivals[0] - started, process.cpu_percent(IDLE_SECONDS), process.memory_info().rss


def measure(model: Model, width: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"UNMOOR_CACHE": cache}
        cold, *warm = (generate_one_token(model, width, environment) for _ in range(1 + WARM_RUNS))
        server_seconds, idle_percent, server_bytes = idle_server(model, width, environment)
    return {
        "Model": model.name,
        "Weights": width,
        "Empty cache, s": f"{cold.seconds:.1f}",
        "Warm, s": f"{statistics.median(start.seconds for start in warm):.2f}",
        "Server, s": f"{server_seconds:.2f}",
        "Weights, MB": f"{model.shape.bytes_per_step(width, position=0) / 1e6:,.0f}",
        "Warm peak, MB": f"{max(start.peak_bytes for start in warm) / 1e6:,.0f}",
        "Idle server, MB": f"{server_bytes / 1e6:,.0f}",
        "Idle CPU": f"{idle_percent:.1f}%",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--models", nargs="+", default=["360M"], help="as for benchmarks.serving (default: 360M)")
    parser.add_argument("--widths", nargs="+", default=list(WEIGHT_BITS), choices=WEIGHT_BITS)
    arguments = parser.parse_args()
    models = [Model.download(name) for name in arguments.models]
    results = [measure(model, width) for model, width in product(models, arguments.widths)]
    print(describe_machine(), end="\n\n")
    print(table(list(results[0]), [list(result.values()) for result in results], text_columns=2))


if __name__ == "__main__":
    main()
