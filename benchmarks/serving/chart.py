"""Draws the comparison as an SVG: a panel of bars for each model and workload."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape

from benchmarks.serving.engines import Unmoor
from benchmarks.serving.results import Row, engines_of

_COLOURS = {"unmoor": "#0969da", "openvino": "#6e7781", "llama.cpp": "#c2c9d1"}
_MARGIN, _LABEL_WIDTH, _BAR_WIDTH, _VALUE_WIDTH = 20, 34, 90, 116
_PANEL_WIDTH = _LABEL_WIDTH + _BAR_WIDTH + _VALUE_WIDTH
_BAR_HEIGHT, _GROUP_GAP, _HEADING_HEIGHT, _LEGEND_HEIGHT = 14, 8, 26, 34
_COLUMNS = 4


def chart(rows: list[Row]) -> str:
    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        panels[row.model][row.score.name].append(row)
    engines = engines_of(rows)
    group_height = len(engines) * _BAR_HEIGHT + _GROUP_GAP

    shapes, top = list(_legend(engines)), _LEGEND_HEIGHT
    for model, by_score in panels.items():
        shapes.append(_text(_MARGIN, top + 20, model, bold=True))
        top += _HEADING_HEIGHT
        for first in range(0, len(by_score), _COLUMNS):
            line = list(by_score.values())[first : first + _COLUMNS]
            for column, panel in enumerate(line):
                left = _MARGIN + column * _PANEL_WIDTH
                shapes.append(_text(left + _LABEL_WIDTH, top + 14, panel[0].score.title))
                shapes.extend(_bars(panel, left, top + _HEADING_HEIGHT - 4, group_height))
            top += _HEADING_HEIGHT + group_height * max(map(len, line))

    columns = min(max(3, *map(len, panels.values())), _COLUMNS)
    width, height = 2 * _MARGIN + columns * _PANEL_WIDTH, top + _GROUP_GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">',
            "<title>Tokens per second by model, workload, weight width and engine</title>",
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _legend(engines: list[str]) -> Iterator[str]:
    yield _text(_MARGIN, 24, "Tokens per second, and the ratio to the fastest peer", bold=True)
    for index, engine in enumerate(engines):
        left = _MARGIN + 380 + 90 * index
        yield _box(left, 14, 12, engine)
        yield _text(left + 17, 24, engine)


def _bars(panel: list[Row], left: int, top: int, group_height: int) -> Iterator[str]:
    fastest = max(speed for row in panel for speed in row.speeds.values())
    for group, row in enumerate(panel):
        group_top = top + group * group_height
        yield _text(left, group_top + 10, row.width)
        for index, (engine, speed) in enumerate(row.speeds.items()):
            y, length, ours = group_top + index * _BAR_HEIGHT, _BAR_WIDTH * speed / fastest, engine == Unmoor.name
            ratio = f" ({row.ratio:.2f}\N{MULTIPLICATION SIGN})" if ours and row.ratio else ""
            yield _box(left + _LABEL_WIDTH, y, length, engine)
            yield _text(left + _LABEL_WIDTH + length + 4, y + 10, f"{speed:,.0f}{ratio}", bold=ours)


def _box(x: float, y: float, width: float, engine: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT - 2}" fill="{_COLOURS[engine]}"/>'


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y}"{weight}>{escape(text)}</text>'
