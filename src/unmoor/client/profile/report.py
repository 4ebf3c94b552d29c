"""A profile as a table, JSON, CSV or one HTML page."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from importlib.resources import files

from rich.table import Table
from rich.text import Text

from unmoor.client.profile.results import Latency, Profile, Run

_LATENCIES = {"first_token_ms": "First token", "between_tokens_ms": "Between tokens", "request_ms": "Request"}
_STATISTICS = [field.name for field in fields(Latency)]
_COUNTED_BY = {
    "server": "Output tokens are as the server counted them.",
    "request": "Output tokens are as requested, with the minimum length equal to the maximum.",
    "tokenizer": "Output tokens were counted by tokenizing the text, which can differ a little from the model's count.",
}


def as_json(profile: Profile) -> str:
    return json.dumps(asdict(profile), indent=2) + "\n"


def as_csv(profile: Profile) -> str:
    """A row for each concurrency."""
    shared = {name: _inert(getattr(profile, name)) for name in ("model", "url", "backend", "mode", "output_counted_by")}
    rows = []
    for run in profile.runs:
        row: dict[str, object] = {**shared, **asdict(run)}
        for name in _LATENCIES:
            del row[name]
            row |= {f"{name}_{statistic}": getattr(getattr(run, name), statistic, None) for statistic in _STATISTICS}
        rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run `=cmd()` as a formula, and read `007` or `1e5` as a number."""
    return text if text[:1].isalpha() else f"'{text}"


def as_table(profile: Profile) -> Table:
    table = Table(title=Text(f"{profile.model}: {_setting(profile)}"), caption=_tokens(profile), min_width=76)
    for heading in ("Clients", "Tokens/s", "Req/s", "Latency (ms)", *_STATISTICS):
        table.add_column(heading, justify="left" if heading.startswith("Latency") else "right", overflow="fold")
    for run in profile.runs:
        lead = [str(run.concurrency), _number(run.output_tokens_per_s), _number(run.requests_per_s)]
        for label, latency in _latencies(run):
            table.add_row(*lead, label, *map(_number, astuple(latency)))
            lead = ["", "", ""]
        if run.failed:
            table.add_row(*lead, f"{run.failed} of {run.requests} failed")
        table.add_section()
    return table


def as_html(profile: Profile) -> str:
    from jinja2 import Environment

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = _number
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.render(
        profile=profile,
        setting=_setting(profile),
        tokens=_tokens(profile),
        latencies=_latencies,
        statistics=_STATISTICS,
        best=max(profile.runs, key=lambda run: run.output_tokens_per_s),
        plots=[plot for name in _LATENCIES if (plot := _plot(profile, name))],
    )


@dataclass(frozen=True)
class _Plot:
    title: str
    points: Sequence[tuple[Run, Latency]]
    x_ticks: Sequence[float]
    y_ticks: Sequence[float]


def _plot(profile: Profile, name: str) -> _Plot | None:
    runs = sorted(profile.runs, key=lambda run: run.concurrency)
    points = [(run, latency) for run in runs if (latency := getattr(run, name))]
    if not points:
        return None
    x_ticks = _ticks(max(run.output_tokens_per_s for run, _ in points))
    return _Plot(_LATENCIES[name], points, x_ticks, _ticks(max(latency.p99 for _, latency in points)))


def _ticks(largest: float) -> list[float]:
    """Round numbers from zero to past `largest`, in at most five steps."""
    largest = largest or 1.0
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 > largest)
    return [round(step * count, 9) for count in range(math.floor(largest / step) + 2)]


def _latencies(run: Run) -> list[tuple[str, Latency]]:
    return [(label, latency) for name, label in _LATENCIES.items() if (latency := getattr(run, name))]


def _setting(profile: Profile) -> str:
    return f"{profile.url}, {profile.backend}, {profile.mode}"


def _tokens(profile: Profile) -> str:
    run = min(profile.runs, key=lambda run: run.failed)
    inputs = f"{profile.input_length} words" if run.input_tokens is None else f"{run.input_tokens:g} tokens"
    return f"{inputs} in and {run.output_tokens:g} tokens out per request. {_COUNTED_BY[profile.output_counted_by]}"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"
