"""Turns measurements into the rows of the comparison."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.serving.engines import ENGINES, Settings, Unmoor
from benchmarks.serving.models import Model, Shape
from benchmarks.serving.workloads import WORKLOADS, Score

Figures = dict[str, float]
# The fields of `benchmarks.limits.Limits`: what all the cores together can do in a second.
Limits = dict[str, float]


@dataclass(frozen=True)
class Measurement:
    """One engine on one workload, once."""

    workload: str
    engine: str
    settings: Settings
    repeat: int
    figures: Figures


@dataclass(frozen=True)
class Record:
    """All that one run measured of one model at one width."""

    model: str
    width: str
    limits: Limits | None
    measurements: list[Measurement]
    isa: str = "native"
    # The peers that could not convert or run the model.
    failed: Sequence[str] = ()

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Record":
        return cls(**saved | {"measurements": [Measurement(**fields) for fields in saved["measurements"]]})


@dataclass(frozen=True)
class Row:
    model: str
    width: str
    workload: str
    score: Score
    # For each engine, the medians over the repeats at its fastest settings.
    figures: dict[str, Figures]
    share_of_limit: float | None
    failed: Sequence[str]

    @property
    def speeds(self) -> dict[str, float]:
        return {engine: figures[self.score.figure] for engine, figures in self.figures.items()}

    @property
    def ratio(self) -> float | None:
        """Our speed over that of the fastest peer."""
        peers = self.speeds
        ours = peers.pop(Unmoor.name, None)
        return ours / max(peers.values()) if ours and peers else None


def engines_of(rows: list[Row]) -> list[str]:
    return [name for name in ENGINES if any(name in row.figures or name in row.failed for row in rows)]


def make_rows(record: Record) -> list[Row]:
    model, width, limits = Model.download(record.model), record.width, record.limits
    name = model.name if record.isa == "native" else f"{model.name}, {record.isa.upper()} only"
    rows = []
    for workload in WORKLOADS.values():
        own = [measurement for measurement in record.measurements if measurement.workload == workload.name]
        for score in workload.scores if own else ():
            figures = _at_best_settings(own, score.figure)
            ours = figures.get(Unmoor.name)
            share = _share_of_limit(model.shape, width, score, ours, limits) if ours and limits else None
            rows.append(Row(name, width, workload.name, score, figures, share, record.failed))
    return rows


def _at_best_settings(measurements: list[Measurement], figure: str) -> dict[str, Figures]:
    repeats = defaultdict(list)
    for measurement in measurements:
        repeats[measurement.engine, str(measurement.settings)].append(measurement.figures)
    best: dict[str, Figures] = {}
    for (engine, _), runs in repeats.items():
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        if engine not in best or medians[figure] > best[engine][figure]:
            best[engine] = medians
    return best


def _share_of_limit(shape: Shape, width: str, score: Score, figures: Figures, limits: Limits) -> float | None:
    tokens_in, tokens_out = (round(figures[name] / figures["requests"]) for name in ("input_tokens", "output_tokens"))
    if score.limit == "bandwidth":
        step = shape.bytes_per_step(width, position=tokens_in + tokens_out // 2)
        return step * figures["decode_tokens_per_s"] / limits["bytes_per_second"]
    if score.limit == "compute":
        if score.figure == "prefill_tokens_per_s":
            per_second = shape.operations(tokens_in, 1) / (figures["first_token_ms"] / 1e3)
        else:
            per_second = shape.operations(tokens_in, tokens_out) * figures["requests"] / figures["seconds"]
        return per_second / limits["bf16_flops" if width == "bf16" else "int8_ops"]
    return None
