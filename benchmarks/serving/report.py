"""Writes a run down: as a table for the terminal, and as Markdown with the hardware and versions."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.serving.chart import chart
from benchmarks.serving.engines import OpenVino
from benchmarks.serving.results import Row, engines_of
from benchmarks.serving.workloads import WORKLOADS

# The commands, the hardware, the versions and so on, by name. Merged runs may have several of each.
Facts = dict[str, list[str]]

_LABELS = ["Model", "Weights", "Workload"]


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpu_info)
    extensions = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp") if flag in cpu_info]
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(extensions)}), "
        f"{len(psutil.Process().cpu_affinity())} CPUs, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}"
    )


def table(header: list[str], lines: list[list[str]], text_columns: int) -> str:
    """A Markdown table that is aligned as plain text too. Columns after the first `text_columns` hold numbers."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * (width - 1) + ("-" if index < text_columns else ":") for index, width in enumerate(widths)]

    def line(cells: list[str]) -> str:
        padded = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *lines]))


def speed_table(rows: list[Row]) -> str:
    engines = engines_of(rows)
    lines = [
        [
            *_cells(row, engines, {name: f"{speed:,.{int(speed < 100)}f}" for name, speed in row.speeds.items()}),
            f"{row.ratio:.2f}" if row.ratio else "",
            f"{row.share_of_limit:.0%} of {row.score.limit}" if row.share_of_limit else "",
        ]
        for row in rows
    ]
    return table([*_LABELS, *engines, "Ratio to fastest peer", "Share of limit"], lines, len(_LABELS))


def figure_table(rows: list[Row], template: str) -> str:
    """Each cell is the template, filled in with an engine's figures."""
    engines = engines_of(rows)
    lines = [_cells(row, engines, {name: template.format(**own) for name, own in row.figures.items()}) for row in rows]
    return table([*_LABELS, *engines], lines, len(_LABELS))


def _cells(row: Row, engines: list[str], values: dict[str, str]) -> list[str]:
    values = dict.fromkeys(row.failed, "failed") | values
    return [row.model, row.width, row.score.name, *(values.get(engine, "") for engine in engines)]


def markdown(rows: list[Row], facts: Facts) -> str:
    workloads = [workload for name, workload in WORKLOADS.items() if any(row.workload == name for row in rows)]
    parts = [
        "## Tokens per second",
        speed_table(rows),
        "\n".join(f"- **{workload.name}**: {workload.description}." for workload in workloads),
        " ".join(_notes(rows)),
    ]
    if concurrent := [row for row in rows if WORKLOADS[row.workload].clients > 1]:
        parts += ["## Milliseconds between tokens", "The 99th percentile, and in brackets the longest wait."]
        parts += [figure_table(concurrent, "{between_tokens_p99_ms:,.0f} ({between_tokens_max_ms:,.0f})")]
    if quoting := [row for row in rows if WORKLOADS[row.workload].repeats_prompt]:
        parts += ["## Share of the answer that repeats the prompt", "Speculation gains only on this part."]
        parts += [figure_table(quoting, "{copied_share:.0%}")]
    parts += ["## Commands, hardware and versions"]
    parts += ["\n".join(f"- {name}: {fact}" for name, own in facts.items() for fact in own)]
    return "\n\n".join(parts) + "\n"


def _notes(rows: list[Row]) -> Iterator[str]:
    yield "The servers are measured over HTTP, and sample at temperature 0.7 unless the workload is greedy."
    if openvino := [row for row in rows if OpenVino.name in row.figures]:
        yield "OpenVINO is called in process, with token ids, and picks tokens greedily."
        if any(row.width == "bf16" for row in openvino):
            yield "Its 16-bit export holds fp16 weights."
    if any(row.failed for row in rows):
        yield 'A peer marked "failed" could not convert or run that model.'
    if any(row.share_of_limit for row in rows):
        yield (
            "The share of compute counts only the products with weights. The share of bandwidth counts the weights "
            "without their scales and the cached keys and values, once per decoded token."
        )


def write(stem: Path, rows: list[Row], facts: Facts) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.md").write_text(markdown(rows, facts), encoding="utf-8")
    Path(f"{stem}.svg").write_text(chart(rows), encoding="utf-8")
