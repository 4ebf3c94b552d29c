"""Cutting and joining tensors without reading them. A quantized matrix keeps its stored integers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError
from unmoor.model.quantization import Quantized
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

Array = NDArray[Any]


def fused_layers(weights: Weights) -> list[list[str]]:
    """The layers that share an input, for each input that some quantized layer takes."""
    found = []
    for name in (name.removesuffix(".weight") for name, t in weights.items() if isinstance(t, QuantizedTensor)):
        role = name.rpartition(".")[2]
        roles = next((roles for roles in (("q", "k", "v"), ("gate", "up")) if role in roles), (role,))
        found.append(tuple(name.removesuffix(role) + each for each in roles))
    return [[layer for layer in layers if f"{layer}.weight" in weights] for layers in dict.fromkeys(found)]


def take_rows(tensor: Tensor, rows: NDArray[np.intp] | range) -> Tensor:
    shape = (len(rows), *tensor.shape[1:])
    index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    if isinstance(tensor, QuantizedTensor):
        return QuantizedTensor.lazy(shape, tensor.scheme, lambda: _each(lambda part: part[index], tensor.read_stored()))
    return Tensor(shape, tensor.dtype, lambda: tensor.read()[index])


def take_columns(tensor: Tensor, columns: range) -> Tensor:
    """Of a quantized matrix, only whole groups can be taken."""
    shape, index = (tensor.shape[0], len(columns)), slice(columns.start, columns.stop)
    if not isinstance(tensor, QuantizedTensor):
        return Tensor(shape, tensor.dtype, lambda: tensor.read()[:, index])
    group = tensor.scheme.group
    groups = slice(columns.start // group, columns.stop // group) if group else slice(None)

    def read() -> Quantized:
        stored = tensor.read_stored()
        return replace(_each(lambda part: part[:, groups], stored), codes=stored.codes[:, index])

    return QuantizedTensor.lazy(shape, tensor.scheme, read)


def join(tensors: Sequence[Tensor], axis: int, name: str) -> Tensor:
    """Concatenates rows (axis 0) or columns (axis 1)."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    if len({getattr(tensor, "scheme", None) for tensor in tensors}) > 1:
        raise CheckpointError(f"The parts of {name} are quantized in different ways, but must be one matrix.")
    shape = (*first.shape[:axis], sum(tensor.shape[axis] for tensor in tensors), *first.shape[axis + 1 :])
    if not isinstance(first, QuantizedTensor):
        dtype = first.dtype if all(tensor.dtype == first.dtype for tensor in tensors) else np.dtype(np.float32)
        return Tensor(shape, dtype, lambda: np.concatenate([t.read().astype(dtype, copy=False) for t in tensors], axis))

    def read() -> Quantized:
        pieces = [tensor.read_stored() for tensor in tensors if isinstance(tensor, QuantizedTensor)]
        zeros = [np.zeros_like(piece.scales, np.int8) if piece.zeros is None else piece.zeros for piece in pieces]
        codes = np.concatenate([piece.codes for piece in pieces], axis)
        all_scales, all_zeros = np.concatenate([piece.scales for piece in pieces], axis), np.concatenate(zeros, axis)
        if axis == 1 and first.scheme.group is None:
            if (all_scales != all_scales[:, :1]).any() or (all_zeros != all_zeros[:, :1]).any():
                raise CheckpointError(f"The parts of {name} have different scales for the same row.")
            all_scales, all_zeros = pieces[0].scales, zeros[0]
        return Quantized(codes, all_scales, all_zeros if all_zeros.any() else None)

    return QuantizedTensor.lazy(shape, first.scheme, read)


def regroup(tensor: QuantizedTensor, group: int) -> QuantizedTensor:
    """The same weights in smaller groups."""
    wider = np.arange(0, tensor.shape[1], group) // (tensor.scheme.group or tensor.shape[1])

    def read() -> Quantized:
        stored = tensor.read_stored()
        return replace(_each(lambda part: part[:, wider], stored), codes=stored.codes)

    return QuantizedTensor.lazy(tensor.shape, replace(tensor.scheme, group=group), read)


def cast(tensor: Tensor, dtype: np.dtype[Any], name: str) -> Tensor:
    """An unquantized tensor in another type of float."""
    if isinstance(tensor, QuantizedTensor) or tensor.dtype == dtype:
        return tensor

    def read() -> Array:
        with np.errstate(over="ignore"):
            values = tensor.read().astype(dtype)
        if not np.isfinite(values).all():
            raise CheckpointError(f"{name} has values that {dtype.name} cannot hold. Choose another dtype.")
        return values

    return Tensor(tensor.shape, dtype, read)


def _each(change: Callable[[Array], Array], stored: Quantized) -> Quantized:
    return Quantized(
        change(stored.codes), change(stored.scales), None if stored.zeros is None else change(stored.zeros)
    )
