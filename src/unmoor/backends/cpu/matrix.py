"""Picks a format for a model's matrices, and packs them into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu import records
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.program import ONCE, Call, Pool, Program
from unmoor.backends.cpu.stored import STORED_FORMATS, lay_out, stored_format
from unmoor.backends.cpu.target import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, SIZES, Format, Target, padded
from unmoor.backends.protocol import BackendOptions
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor, Weights


class Packed(NamedTuple):
    matrix: records.Matrix
    bias: NDArray[np.float32]
    width: int  # of the result
    run: int  # see `records.Tiles`


def float_format(target: Target, options: BackendOptions, stored: str) -> Format:
    if options.dtype == "float32":  # widening as they are loaded is exact, so narrow weights may stay narrow
        return {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(stored, FLOAT32)
    return {"bfloat16": target.bfloat16, "float16": FLOAT16}.get(options.dtype or stored, FLOAT32)


def matrix_format(target: Target, options: BackendOptions, weights: Weights, names: Sequence[str]) -> Format:
    tensors = [weights[f"{name}.weight"] for name in names]
    if options.dtype != "float32" and (form := stored_format(tensors)):
        return form
    if element := options.element_for(names[0]):
        return INT4 if element == "int4" else INT8
    return float_format(target, options, _common_dtype(tensors))


def _common_dtype(tensors: Sequence[Tensor]) -> str:
    first, *others = {tensor.dtype.name for tensor in tensors}
    return first if first in records.SOURCE_DTYPES and not others else "float32"


def pack(pool: Pool, arena: Arena, form: Format, weights: Weights, names: Sequence[str], gated: bool) -> Packed:
    """The named layers as one matrix. If gated, each panel pairs a vector of the first with one of the second."""
    target, tensors = pool.library.target, [weights[f"{name}.weight"] for name in names]
    heights, depth = [tensor.shape[0] for tensor in tensors], padded(tensors[0].shape[1])
    order = _order_of_outputs(heights, target.panel, gated)
    panels, run = len(order) // target.panel, 0

    def allocate(panel_bytes: int) -> records.Matrix:
        data, scales = arena.zeros((panels, panel_bytes), np.uint8), arena.zeros(len(order))
        return records.Matrix(data, scales, panels, panel_bytes // SIZES[form.weights], depth)

    if form in STORED_FORMATS:
        laid_out, scales, run = lay_out(target, form, tensors, order, depth)
        matrix = allocate(laid_out.shape[1])
        matrix.data[:], matrix.scales[:] = laid_out, scales
    else:
        matrix = allocate(target.panel * form.column_bytes(depth))
        _convert(pool, form, tensors, order, matrix)
    if not np.isfinite(matrix.scales).all():
        raise CheckpointError(f"The weights of {' or '.join(names)} are not all finite. The checkpoint is damaged.")
    biases = [read_vector(weights, f"{name}.bias", height) for name, height in zip(names, heights, strict=True)]
    bias = arena.copy(np.concatenate([*biases, np.zeros(1, np.float32)])[order])
    return Packed(matrix, bias, heights[0] if gated else sum(heights), run)


def _order_of_outputs(heights: Sequence[int], panel: int, gated: bool) -> NDArray[np.int64]:
    """For each place in the panels, a row of the layers' joined matrices, or -1 for padding."""
    lines = np.arange(sum(heights)).reshape(2 if gated else 1, -1)
    stretch = panel // len(lines)
    filled = np.full((len(lines), padded(lines.shape[1], stretch)), -1)
    filled[:, : lines.shape[1]] = lines
    return filled.reshape(len(lines), -1, stretch).swapaxes(0, 1).ravel()


def _convert(
    pool: Pool, form: Format, tensors: Sequence[Tensor], order: NDArray[np.int64], out: records.Matrix
) -> None:
    dtype = _common_dtype(tensors)
    sources = [*(_dense(tensor.read(), dtype) for tensor in tensors), np.zeros((1, out.depth), dtype)]
    addresses = np.concatenate([x.ctypes.data + x.strides[0] * np.arange(len(x)) for x in sources])[order]
    record = records.Pack(addresses, records.SOURCE_DTYPES.index(dtype), out, ONCE)
    pool.run(Program(pool.library, [Call("pack", form, record, parts=out.panels)]))


def _dense(matrix: NDArray[Any], dtype: str) -> NDArray[Any]:
    matrix = np.ascontiguousarray(matrix, dtype)
    missing = padded(matrix.shape[1]) - matrix.shape[1]
    return np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix


def read_vector(weights: Weights, name: str, size: int) -> NDArray[np.float32]:
    """Zeros if the model has no such tensor."""
    return weights[name].read().astype(np.float32) if name in weights else np.zeros(size, np.float32)
