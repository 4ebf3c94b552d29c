"""An output head that is stored as floats, which every engine loads, and that a back end can still hold in bytes.

Each group of its weights is a power of two times whole numbers of 8 bits, and 16-bit floats hold those exactly.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.model.graph import Graph
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor, is_quantized

_GROUP = 64
_STRIP_ROWS = 128  # few enough to stay in the cache


def rounded_head(head: Tensor) -> Tensor:
    """The nearest head of that kind, unless its width does not allow one."""

    def read() -> NDArray[Any]:
        result = np.empty(head.shape, head.dtype)
        for rows, units, scales in _strips(head):
            result[rows] = (np.rint(units) * scales).reshape(len(units), -1)
        return result

    return head if head.shape[1] % _GROUP else replace(head, read=read)


def with_compact_head(graph: Graph) -> Graph:
    """Gives a quantized model's head as bytes, if that changes none of its weights."""
    head = graph.weights.get("head.weight")
    if head is None or isinstance(head, QuantizedTensor) or not is_quantized(graph.weights) or head.shape[1] % _GROUP:
        return graph
    stored = Quantized(np.empty(head.shape, np.int8), np.empty((head.shape[0], head.shape[1] // _GROUP), np.float32))
    for rows, units, scales in _strips(head):
        if not (np.abs(units).max() <= 127 and np.array_equal(codes := units.astype(np.int8), units)):
            return graph
        stored.codes[rows], stored.scales[rows] = codes.reshape(len(units), -1), scales[..., 0]
    compact = QuantizedTensor.lazy(head.shape, Scheme("int8", _GROUP), lambda: stored)
    return replace(graph, weights={**graph.weights, "head.weight": compact})


def _strips(head: Tensor) -> Iterator[tuple[slice, NDArray[np.float32], NDArray[np.float32]]]:
    """Some rows at a time, as `[row, group, weight]` in units of each group's power of two, and those powers."""
    weights = head.read()
    for start in range(0, len(weights), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        groups = weights[rows].astype(np.float32).reshape(-1, head.shape[1] // _GROUP, _GROUP)
        _, exponents = np.frexp(np.abs(groups).max(-1, keepdims=True) / 127.5)
        scales = np.ldexp(np.float32(1), exponents)
        yield rows, groups / scales, scales
