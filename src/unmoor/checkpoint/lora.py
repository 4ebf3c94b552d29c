"""Merging a low-rank adapter into the matrix that it adapts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor


def merge_lora(weight: Tensor, down: Tensor, up: Tensor, scale: float, name: str, exact: bool) -> Tensor:
    """`weight + scale * up @ down`, summed in float32, and unless `exact`, rounded once to the weight's type."""
    matrices = len(weight.shape) == len(down.shape) == len(up.shape) == 2
    if not matrices or up.shape[1] != down.shape[0] or (up.shape[0], down.shape[1]) != weight.shape:
        raise CheckpointError(
            f"The adapter's {up.shape} and {down.shape} matrices do not fit {name}, which is {weight.shape}. "
            "It was trained on another model."
        )

    dtype = np.dtype(np.float32) if exact else weight.dtype

    def read() -> NDArray[Any]:
        merged: NDArray[Any] = up.read().astype(np.float32) @ (down.read().astype(np.float32) * np.float32(scale))
        np.add(merged, weight.read(), out=merged, dtype=np.float32)
        return merged.astype(dtype, copy=False)

    return Tensor(weight.shape, dtype, read)
