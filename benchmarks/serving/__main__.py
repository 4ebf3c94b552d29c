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
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.serving import report
from benchmarks.serving.engines import ENGINES, ENGINES_BY_ISA, Engine, Unmoor
from benchmarks.serving.load import summarize
from benchmarks.serving.models import SHORT_NAMES, WEIGHT_BITS, Model
from benchmarks.serving.results import Limits, Measurement, Record, make_rows
from benchmarks.serving.workloads import DEFAULT_WORKLOADS, TEXT_TOKENS, WORKLOADS, Prompter, Workload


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

    parser.add_argument("--text", type=Path, required=True, help=f"{TEXT_TOKENS:,} tokens of prose, such as WikiText-2")
    add_list("--models", ["135M", "360M"], f"{', '.join(SHORT_NAMES)} or a Hugging Face id")
    add_list("--widths", list(WEIGHT_BITS), "weight widths", WEIGHT_BITS)
    add_list("--workloads", DEFAULT_WORKLOADS, "see below", WORKLOADS)
    add_list("--engines", list(ENGINES), "engines to run", ENGINES)
    parser.add_argument(
        "--isa",
        default="native",
        choices=ENGINES_BY_ISA,
        help="avx2 holds Unmoor and llama.cpp to AVX2, with no OpenVINO",
    )
    parser.add_argument("--repeats", type=int, default=1, help="turns for each engine; the median counts (default: 1)")
    parser.add_argument("--out", type=Path, default=Path("build/serving"), help="writes OUT.json, OUT.md and OUT.svg")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"--text: there is no file {arguments.text}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    arguments.engines = [engine for engine in ENGINES_BY_ISA[arguments.isa] if engine.name in arguments.engines]
    if not arguments.engines:
        parser.error(f"none of these engines runs with --isa {arguments.isa}")
    return arguments


def describe_command(arguments: argparse.Namespace) -> str:
    """The command that repeats this run, without this machine's folders."""
    words = ["--text", arguments.text.name, "--models", *arguments.models, "--widths", *arguments.widths]
    words += ["--workloads", *arguments.workloads]
    if arguments.engines != ENGINES_BY_ISA[arguments.isa]:
        words += ["--engines", *(engine.name for engine in arguments.engines)]
    if arguments.isa != "native":
        words += ["--isa", arguments.isa]
    if arguments.repeats > 1:
        words += ["--repeats", str(arguments.repeats)]
    return f"`python -m benchmarks.serving {shlex.join(words)}`"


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

    return asdict(measure())


@contextmanager
def noting_failure(engine: Engine, failed: list[str]) -> Iterator[None]:
    """A peer that cannot convert or run a model is shown as failed, and the run goes on."""
    try:
        yield
    except SystemExit as failure:
        if engine.name == Unmoor.name:
            raise
        print(f"{engine.name} failed: {failure}", file=sys.stderr)
        failed.append(engine.name)


def compare(
    model: Model, width: str, prompter: Prompter, workloads: list[Workload], arguments: argparse.Namespace
) -> Record:
    failed: list[str] = []
    for engine in arguments.engines:
        with noting_failure(engine, failed):
            engine.prepare(model, width)
    # A machine's speed drifts, so its limits are taken afresh and the engines take turns within each repeat.
    limits = measure_limits() if Unmoor() in arguments.engines else None
    measurements: list[Measurement] = []
    for repeat, engine in product(range(arguments.repeats), arguments.engines):
        if engine.name not in failed:
            with noting_failure(engine, failed):
                for measurement in take_turn(engine, model, width, prompter, workloads, repeat):
                    measurements.append(measurement)
    return Record(model.full_name, width, limits, measurements, arguments.isa, failed)


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text(encoding="utf-8")
    models = {model: Prompter(model, text) for model in map(Model.download, arguments.models)}
    facts = {"Command": describe_command(arguments), "Machine": report.describe_machine()}
    for engine in arguments.engines:
        engine.install()
        facts[engine.name] = engine.version()

    records, rows = [], []
    for (model, prompter), width in product(models.items(), arguments.widths):
        workloads = [WORKLOADS[name] for name in arguments.workloads if prompter.can_run(WORKLOADS[name])]
        if skipped := set(arguments.workloads) - {workload.name for workload in workloads}:
            print(f"{model.name} lacks the context or chat template for: {', '.join(sorted(skipped))}", file=sys.stderr)
        if workloads and (record := compare(model, width, prompter, workloads, arguments)).measurements:
            records.append(asdict(record))
            rows += make_rows(record)
            # Saved as the run goes, so that a failure late in it loses little.
            report.write(arguments.out, rows, {name: [fact] for name, fact in facts.items()})
            Path(f"{arguments.out}.json").write_text(json.dumps({"facts": facts, "runs": records}, indent=1))
    if not rows:
        raise SystemExit("None of these models and engines can run these workloads.")
    print(report.speed_table(rows))
    print(f"Wrote {arguments.out}.json, .md and .svg", file=sys.stderr)


if __name__ == "__main__":
    main()
