"""A model's tensors under Unmoor's own names, read only when asked for.

Matrices are `[out, in]` and unfused, with the heads in order and no padding rows. Each name below has a
`.weight`, and a `.bias` where the checkpoint has one.

    tokens, positions, token_types, embedding_norm
    layers.N.attention_norm, .q, .k, .v, .q_norm, .k_norm, .attention_out
    layers.N.mlp_norm, .gate, .up, .down          or .router and .experts.E.gate, .up, .down
    final_norm, head_dense, head_norm, head       a tied head has no `.weight` of its own

A quantized checkpoint may add a linear layer's `.smoothing`, `[in]`, by which its inputs are multiplied first of all.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError
from unmoor.model.quantization import Quantized, Rounding, Scheme


@dataclass(frozen=True)
class Tensor:
    """A tensor whose shape and type are known before its data is read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]  # may return a read-only view of a mapped file, unmapped once it is dropped

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Tensor":
        return cls(array.shape, array.dtype, lambda: array)


@dataclass(frozen=True)
class QuantizedTensor(Tensor):
    """A matrix that back ends keep compressed. `read` gives the weights that it stands for."""

    scheme: Scheme
    read_stored: Callable[[], Quantized]

    @classmethod
    def lazy(cls, shape: tuple[int, ...], scheme: Scheme, read_stored: Callable[[], Quantized]) -> "QuantizedTensor":
        return cls(shape, np.dtype(np.float32), lambda: read_stored().expand(scheme), scheme, read_stored)


Weights = Mapping[str, Tensor]


def is_quantized(weights: Weights) -> bool:
    return any(isinstance(tensor, QuantizedTensor) for tensor in weights.values())


def verified(name: str, tensor: Tensor) -> Tensor:
    """The same tensor, with its data checked as it is read. A matrix's values are left to whoever converts them."""

    def read() -> NDArray[Any]:
        if (array := tensor.read()).shape != tensor.shape:
            raise CheckpointError(f"Tensor {name} is declared with shape {tensor.shape}, but has {array.shape}.")
        if array.ndim == 1 and np.isnan(array).any():
            raise CheckpointError(f"Tensor {name} holds values that are not numbers. The checkpoint is damaged.")
        return array

    return replace(tensor, read=read)


def input_treatment(weights: Weights, names: Sequence[str]) -> tuple[NDArray[np.float32] | None, Rounding | None]:
    """The smoothing and rounding of the input that these linear layers share."""

    def of(name: str) -> tuple[NDArray[np.float32] | None, Rounding | None]:
        weight, smoothing = weights[f"{name}.weight"], weights.get(f"{name}.smoothing")
        rounding = weight.scheme.inputs if isinstance(weight, QuantizedTensor) else None
        return None if smoothing is None else smoothing.read().astype(np.float32), rounding

    (smoothing, rounding), *others = map(of, names)
    if any(other[1] != rounding or np.any(other[0] != smoothing) for other in others):
        raise CheckpointError(f"{', '.join(names)} share an input, but the checkpoint scales or rounds it differently.")
    return smoothing, rounding
