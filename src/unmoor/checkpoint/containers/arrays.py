"""Moving large arrays in pieces that stay in the processor's cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.model.weights import Tensor

STRIP_BYTES = 1 << 20
_TILE = 256


@dataclass(frozen=True)
class StripedTensor(Tensor):
    """A tensor that can give its rows a few at a time, without ever being put together."""

    strips: Callable[[], Iterator[NDArray[Any]]]
    window: Callable[[range, range], Tensor]  # some rows and columns of a matrix, read from only their tiles


def strips(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """The tensor's rows in order, in C-order pieces."""
    for array in tensor.strips() if isinstance(tensor, StripedTensor) else [tensor.read()]:
        if array.size:
            step = max(_TILE, STRIP_BYTES * len(array) // array.nbytes)
            yield from (contiguous(array[start : start + step]) for start in range(0, len(array), step))


def contiguous(array: NDArray[Any]) -> NDArray[Any]:
    """`np.ascontiguousarray`, which for a transposed matrix misses the cache on every element."""
    if array.ndim != 2 or array.strides[0] >= array.strides[1]:
        return np.ascontiguousarray(array)
    result, bits = np.empty(array.shape, array.dtype), f"u{array.itemsize}"
    source, target = array.view(bits), result.view(bits)
    buffer = np.empty((_TILE, _TILE + 32), bits).T  # wider, so that its rows do not compete for cache lines
    for row in range(0, array.shape[0], _TILE):
        for column in range(0, array.shape[1], _TILE):
            box = np.s_[row : row + _TILE, column : column + _TILE]
            tile = buffer[*map(slice, source[box].shape)]
            tile[:] = source[box]
            target[box] = tile
    return result
