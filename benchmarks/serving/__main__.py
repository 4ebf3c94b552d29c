"""Runs Unmoor, OpenVINO GenAI and llama.cpp in turn under the same load, and compares their tokens per second.

Needs Linux, and CMake and a C++ compiler to build llama.cpp. The peers and their copies of the models are set up on
first use in ~/.cache/unmoor-benchmarks, or in $UNMOOR_BENCHMARK_CACHE.
"""

import argparse
import json
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.serving import report
from benchmarks.serving.chart import chart
from benchmarks.serving.engines import ENGINES, Engine, Unmoor
from benchmarks.serving.load import summarize
from benchmarks.serving.models import SHORT_NAMES, WEIGHT_BITS, Model
from benchmarks.serving.results import Limits, Measurement, Row, make_rows
from benchmarks.serving.workloads import DEFAULT_WORKLOADS, WORKLOADS, Prompter, Workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {name:10} {w.description}" for name, w in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_list(flag: str, default: list[str], meaning: str, choices: Any = None) -> None:
        hint = f"{meaning} (default: {' '.join(default)})"
        parser.add_argument(flag, nargs="+", default=default, choices=choices, metavar="NAME", help=hint)

    parser.add_argument("--text", type=Path, required=True, help="90,000 tokens of prose, such as WikiText-2")
    add_list("--models", ["135M", "360M"], f"{', '.join(SHORT_NAMES)} or a Hugging Face id")
    add_list("--widths", list(WEIGHT_BITS), "weight widths", WEIGHT_BITS)
    add_list("--workloads", DEFAULT_WORKLOADS, "see below", WORKLOADS)
    add_list("--engines", list(ENGINES), "engines to run", ENGINES)
    parser.add_argument("--repeats", type=int, default=1, help="turns for each engine; the median counts (default: 1)")
    parser.add_argument("--out", type=Path, default=Path("build/serving"), help="writes OUT.json, OUT.md and OUT.svg")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"--text: there is no file {arguments.text}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def take_turn(
    engine: Engine, model: Model, width: str, prompter: Prompter, workloads: list[Workload], repeat: int
) -> Iterator[Measurement]:
    """Run the workloads on one engine, starting it once for each of the settings that they call for."""
    by_settings = defaultdict(list)
    for workload in workloads:
        for settings in engine.settings(workload, width):
            by_settings[json.dumps(settings)].append(workload)
    for key, sharing in by_settings.items():
        settings = json.loads(key)
        with engine.start(engine.prepare(model, width), width, settings) as run:
            for workload in sharing:
                warm_up, clients = prompter.prepare(workload, repeat)
                run(warm_up)
                figures = summarize(clients, run(clients))
                speeds = ", ".join(f"{score.name} {figures[score.figure]:,.1f}" for score in workload.scores)
                print(f"{model.name} {width} {engine.name}: {speeds} tokens/s", file=sys.stderr)
                yield Measurement(workload.name, engine.name, settings, repeat, figures)


def measure_limits() -> Limits:
    # Imported here because it brings in Unmoor's kernels, which a run of the peers alone does not need.
    from benchmarks.limits import measure

    return measure()


def main() -> None:
    arguments = parse_arguments()
    engines = [engine for name, engine in ENGINES.items() if name in arguments.engines]
    text = arguments.text.read_text(encoding="utf-8")
    models = {model: Prompter(model, text) for model in map(Model.download, arguments.models)}
    for model, width, engine in product(models, arguments.widths, engines):
        engine.prepare(model, width)

    facts = {"Command": f"`python -m benchmarks.serving {shlex.join(sys.argv[1:])}`"}
    facts |= {"Machine": report.describe_machine()} | {engine.name: engine.version() for engine in engines}
    rows: list[Row] = []
    records = []
    for (model, prompter), width in product(models.items(), arguments.widths):
        workloads = [WORKLOADS[name] for name in arguments.workloads if prompter.can_run(WORKLOADS[name])]
        if skipped := set(arguments.workloads) - {workload.name for workload in workloads}:
            print(f"{model.name} lacks the context or chat template for: {', '.join(sorted(skipped))}", file=sys.stderr)
        if not workloads:
            continue
        # A machine's speed drifts, so its limits are taken afresh and the engines take turns within each repeat.
        limits = measure_limits() if Unmoor.name in arguments.engines else None
        measurements = [
            measurement
            for repeat, engine in product(range(arguments.repeats), engines)
            for measurement in take_turn(engine, model, width, prompter, workloads, repeat)
        ]
        rows += make_rows(model, width, measurements, limits)
        records.append({"model": model.hub_id, "width": width, "limits": limits, "measurements": measurements})
        # Saved as the run goes, so that a failure late in it loses little.
        save(arguments.out, facts, rows, records)
    if not rows:
        raise SystemExit("None of these models can run these workloads.")
    print(report.speed_table(rows))
    print(f"Wrote {arguments.out}.json, .md and .svg", file=sys.stderr)


def save(stem: Path, facts: dict[str, str], rows: list[Row], records: list[dict[str, Any]]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    everything = json.dumps({"facts": facts, "runs": records}, default=asdict, indent=1)
    for suffix, content in {"json": everything, "md": report.markdown(rows, facts), "svg": chart(rows)}.items():
        Path(f"{stem}.{suffix}").write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
