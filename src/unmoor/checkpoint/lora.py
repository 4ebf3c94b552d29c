"""Merging a low-rank adapter into the matrix that it adapts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor


def merge_lora(weight: Tensor, down: Tensor, up: Tensor, scale: float, name: str) -> Tensor:
    """`weight + scale * up @ down`, in float32: rounding the sum to 16 bits would lose much of a small update."""
    matrices = len(weight.shape) == len(down.shape) == len(up.shape) == 2
    if not matrices or up.shape[1] != down.shape[0] or (up.shape[0], down.shape[1]) != weight.shape:
        raise CheckpointError(
            f"The adapter's {up.shape} and {down.shape} matrices do not fit {name}, which is {weight.shape}. "
            "It was trained on another model."
        )

    def read() -> NDArray[Any]:
        merged: NDArray[Any] = up.read().astype(np.float32) @ (down.read().astype(np.float32) * np.float32(scale))
        np.add(merged, weight.read(), out=merged, dtype=np.float32)
        return merged

    return Tensor(weight.shape, np.dtype(np.float32), read)
