"""The embedding tables, which the host reads. None stays mapped, since its file may be overwritten."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.matrix import matrix_format
from unmoor.backends.cpu.program import Call
from unmoor.backends.cpu.records import Multiply
from unmoor.backends.cpu.target import BFLOAT16, BFLOAT16_PAIRS, FLOAT16, FLOAT32, SIZES, Target
from unmoor.backends.protocol import BackendOptions
from unmoor.model.graph import TABLES, Graph
from unmoor.model.weights import Tensor, is_quantized

_HELD_AS = {FLOAT32: "float32", FLOAT16: "float16", BFLOAT16: "bfloat16", BFLOAT16_PAIRS: "bfloat16"}


def separate_tables(graph: Graph, options: BackendOptions, target: Target) -> list[str]:
    """The tables that need memory of their own: all, unless a tied head holds the tokens' exactly."""
    weights, names = graph.weights, [name for name in TABLES if f"{name}.weight" in graph.weights]
    if graph.head and _is_tied(graph) and not is_quantized(weights):  # or the head may yet be turned into bytes
        held_as = _HELD_AS.get(matrix_format(target, options, weights, ["head"]))
        if held_as == weights["tokens.weight"].dtype.name:
            names.remove("tokens")
    return names


def with_copies(graph: Graph, tables: Sequence[str]) -> Graph:
    """A tied head is then packed from the copy, so that the file is not mapped twice."""
    weights = dict(graph.weights)
    for name in tables:
        weights[f"{name}.weight"] = Tensor.of(np.require(weights[f"{name}.weight"].read(), requirements="W"))
    if _is_tied(graph):
        weights["head.weight"] = weights["tokens.weight"]
    return replace(graph, weights=weights)


def _is_tied(graph: Graph) -> bool:
    return graph.weights.get("head.weight") is graph.weights["tokens.weight"]


class PackedTable:
    """Gives the tokens' rows from the panels of the head that is tied to them."""

    def __init__(self, tensor: Tensor, head: Call) -> None:
        assert isinstance(head.record, Multiply) and head.form
        matrix, form = head.record.matrix, head.form
        (self._height, self._width), self._dtype = tensor.shape, tensor.dtype
        self._panel = len(matrix.scales) // matrix.panels
        self._words = matrix.data.view(f"u{SIZES[form.weights]}").reshape(matrix.panels, -1, self._panel)

    def __getitem__(self, rows: Sequence[int]) -> NDArray[Any]:
        if max(rows) >= self._height:
            raise IndexError("A token id is past the vocabulary.")
        panels, outputs = np.divmod(rows, self._panel)
        words = np.ascontiguousarray(self._words[panels, :, outputs])
        return words.view(self._dtype)[:, : self._width]
