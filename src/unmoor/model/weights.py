"""A model's tensors under Unmoor's own names, read only when asked for.

Matrices are `[out, in]` and unfused, with the heads in order and no padding rows. Each name below has a
`.weight`, and a `.bias` where the checkpoint has one.

    tokens, positions, token_types, embedding_norm
    layers.N.attention_norm, .q, .k, .v, .q_norm, .k_norm, .attention_out
    layers.N.mlp_norm, .gate, .up, .down          or .router and .experts.E.gate, .up, .down
    final_norm, head_dense, head_norm, head       a tied head has no `.weight` of its own
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tensor:
    """A tensor whose shape and type are known before its data is read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]  # may return a read-only view of a mapped file, unmapped once it is dropped

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Tensor":
        return cls(array.shape, array.dtype, lambda: array)


Weights = Mapping[str, Tensor]
