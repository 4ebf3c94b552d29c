"""Makes one report and one chart of several runs. Where two runs have the same row, the later file's is kept whole."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from benchmarks.serving import report
from benchmarks.serving.models import WEIGHT_BITS
from benchmarks.serving.results import Record, Row, make_rows
from benchmarks.serving.workloads import WORKLOADS


def merge(paths: list[Path]) -> tuple[list[Row], report.Facts]:
    rows: dict[tuple[str, str, str], Row] = {}
    facts: report.Facts = defaultdict(list)
    for path in paths:
        saved = json.loads(path.read_bytes())
        for name, fact in saved["facts"].items():
            if fact not in facts[name]:
                facts[name].append(fact)
        for record in map(Record.from_json, saved["runs"]):
            rows |= {(row.model, row.width, row.score.name): row for row in make_rows(record)}
    models, widths, workloads = [model for model, _, _ in rows], list(WEIGHT_BITS), list(WORKLOADS)

    def place(row: Row) -> tuple[int, int, int]:
        return models.index(row.model), widths.index(row.width), workloads.index(row.workload)

    return sorted(rows.values(), key=place), facts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.merge", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json", help="as benchmarks.serving writes them")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS, help="keep only these")
    parser.add_argument("--out", type=Path, default=Path("build/merged"), help="writes OUT.md and OUT.svg")
    arguments = parser.parse_args()
    for path in arguments.runs:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    rows, facts = merge(arguments.runs)
    if not (rows := [row for row in rows if row.workload in arguments.workloads]):
        parser.error("these runs have none of these workloads")
    report.write(arguments.out, rows, facts)
    print(report.speed_table(rows))


if __name__ == "__main__":
    main()
