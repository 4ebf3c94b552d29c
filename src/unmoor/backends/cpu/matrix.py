"""Picks a format for a model's matrices, and packs them into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu import records
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.program import ONCE, Call, Pool, Program
from unmoor.backends.cpu.target import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, SIZES, Format, Target, padded
from unmoor.backends.protocol import BackendOptions
from unmoor.model.weights import Weights


class Packed(NamedTuple):
    form: Format
    matrix: records.Matrix
    bias: NDArray[np.float32]
    width: int  # of the result


def float_format(target: Target, options: BackendOptions, stored: str) -> Format:
    if options.dtype == "float32":  # widening as they are loaded is exact, so narrow weights may stay narrow
        return {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(stored, FLOAT32)
    return {"bfloat16": target.bfloat16, "float16": FLOAT16}.get(options.dtype or stored, FLOAT32)


def matrix_format(target: Target, options: BackendOptions, weights: Weights, names: Sequence[str]) -> Format:
    """Routers are never rounded, and the head keeps 8 bits: errors there cost the most."""
    if options.quantize and not names[0].endswith("router"):
        return INT4 if options.quantize == "int4" and not names[0].startswith("head") else INT8
    return float_format(target, options, _common_dtype(weights, names))


def _common_dtype(weights: Weights, names: Sequence[str]) -> str:
    first, *others = {weights[f"{name}.weight"].dtype.name for name in names}
    return first if first in records.SOURCE_DTYPES and not others else "float32"


def pack(pool: Pool, arena: Arena, form: Format, weights: Weights, names: Sequence[str], gated: bool) -> Packed:
    """The named layers as one matrix. If gated, each panel pairs a vector of the first with one of the second."""
    target, dtype = pool.library.target, _common_dtype(weights, names)
    sources = [_dense(weights[f"{name}.weight"].read(), dtype) for name in names]
    depth = sources[0].shape[1]
    blank = np.zeros(depth, np.float32)

    def arrange(parts: list[NDArray[Any]], filler: int) -> NDArray[Any]:
        lines = np.stack(parts) if gated else np.concatenate(parts)[None]
        run = target.panel // len(lines)
        filled = np.full((len(lines), padded(lines.shape[1], run)), filler, lines.dtype)
        filled[:, : lines.shape[1]] = lines
        return filled.reshape(len(lines), -1, run).swapaxes(0, 1).ravel()

    addresses = arrange([x.ctypes.data + x.strides[0] * np.arange(len(x)) for x in sources], blank.ctypes.data)
    biases = [read_vector(weights, f"{name}.bias", len(x)) for name, x in zip(names, sources, strict=True)]
    panels, panel_bytes = len(addresses) // target.panel, target.panel * form.column_bytes(depth)
    data, scales = arena.zeros((panels, panel_bytes), np.uint8), arena.zeros(len(addresses))
    matrix = records.Matrix(data, scales, panels, panel_bytes // SIZES[form.weights], depth)
    record = records.Pack(addresses, records.SOURCE_DTYPES.index(dtype), matrix, ONCE)
    pool.run(Program(pool.library, [Call("pack", form, record, parts=panels)]))
    return Packed(form, matrix, arena.copy(arrange(biases, 0)), len(sources[0]) if gated else sum(map(len, sources)))


def _dense(matrix: NDArray[Any], dtype: str) -> NDArray[Any]:
    matrix = np.ascontiguousarray(matrix, dtype)
    missing = padded(matrix.shape[1]) - matrix.shape[1]
    return np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix


def read_vector(weights: Weights, name: str, size: int) -> NDArray[np.float32]:
    """Zeros if the model has no such tensor."""
    return weights[name].read().astype(np.float32) if name in weights else np.zeros(size, np.float32)
