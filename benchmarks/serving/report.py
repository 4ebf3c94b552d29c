"""Writes a run down: as a table for the terminal, and as Markdown with the hardware and versions."""

import platform
import re
from pathlib import Path

import psutil

from benchmarks.serving.engines import Unmoor
from benchmarks.serving.results import Row
from benchmarks.serving.workloads import WORKLOADS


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
    engines = list(rows[0].speeds)
    header = ["Model", "Weights", "Workload", *engines, "Ratio to fastest peer", "Share of limit"]
    lines = [
        [
            row.model,
            row.width,
            row.score.name,
            *(f"{row.speeds[engine]:,.{int(row.speeds[engine] < 100)}f}" for engine in engines),
            f"{row.ratio:.2f}" if row.ratio else "",
            f"{row.share_of_limit:.0%} of {row.score.limit}" if row.share_of_limit else "",
        ]
        for row in rows
    ]
    return table(header, lines, text_columns=3)


def figure_table(rows: list[Row], figure: str, form: str) -> str:
    engines = list(rows[0].speeds)
    lines = [
        [row.model, row.width, row.score.name, *(format(row.figures[engine][figure], form) for engine in engines)]
        for row in rows
    ]
    return table(["Model", "Weights", "Workload", *engines], lines, text_columns=3)


def markdown(rows: list[Row], facts: dict[str, str]) -> str:
    """The whole report. `facts` are the command, the hardware, the versions and so on, by name."""
    parts = [
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        "## Tokens per second",
        speed_table(rows),
        "\n".join(f"- **{name}**: {WORKLOADS[name].description}." for name in dict.fromkeys(r.workload for r in rows)),
        "The servers are measured over HTTP and sample at temperature 0.7. OpenVINO is called in process, with token "
        "ids, and picks tokens greedily. Its 16-bit export holds fp16 weights.",
    ]
    if Unmoor.name in rows[0].speeds:
        parts.append(
            "The share of compute counts only the products with weights. The share of bandwidth counts the weights "
            "without their scales and the cached keys and values, once per decoded token."
        )
    if concurrent := [row for row in rows if WORKLOADS[row.workload].clients > 1]:
        parts += ["## Milliseconds between tokens, 99th percentile"]
        parts += [figure_table(concurrent, "between_tokens_p99_ms", ",.0f")]
        parts += ["## Milliseconds between tokens, longest", figure_table(concurrent, "between_tokens_max_ms", ",.0f")]
    if quoting := [row for row in rows if WORKLOADS[row.workload].repeats_prompt]:
        parts += ["## Share of the answer that repeats the prompt", figure_table(quoting, "copied_share", ".0%")]
    return "\n\n".join(parts) + "\n"
