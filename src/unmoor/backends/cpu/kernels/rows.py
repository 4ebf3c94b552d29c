"""Kernels that work on one row at a time: norms, and getting a row ready to be multiplied."""

import math

from unmoor.backends.cpu.kernels.language import LANES, TILE_ROWS, inline
from unmoor.backends.cpu.kernels.pointer import holds, load, store
from unmoor.backends.cpu.kernels.tile import place
from unmoor.backends.cpu.kernels.vector import (
    fma,
    hadamard,
    lane_numbers,
    largest,
    magnitude,
    maximum,
    nearest,
    splat,
    square_root,
    total,
    where,
)
from unmoor.backends.cpu.records import LAYER_NORM, NO_NORM, Norm, Normalize, Pointer, Prepare, Select
from unmoor.backends.cpu.target import ROTATION

_ROTATION_VECTORS = ROTATION // LANES
_ROTATION_GAIN = math.sqrt(ROTATION)
_TINY = 1e-30


@inline
def apply_norm(norm: Norm, x: Pointer, width: int, out: Pointer) -> None:
    """`x` must be padded with zeros to whole vectors."""
    mean = 0.0
    if norm.kind == LAYER_NORM:
        sums = splat(0.0)
        for i in range(0, width, LANES):
            sums += load(x + i)
        mean = total(sums) / width
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centred = where(lane_numbers() < width - i, load(x + i) - mean, 0.0)
        squares = fma(centred, centred, squares)
    scale = 1.0 / square_root(splat(total(squares) / width + norm.eps))
    for i in range(0, width, LANES):
        store(out + i, fma((load(x + i) - mean) * scale, load(norm.weight + i), load(norm.bias + i)))


@inline
def clear(x: Pointer, start: int, end: int) -> None:
    for i in range(start, end):
        x[i] = 0


@inline
def round_to_bytes(x: Pointer, depth: int, out: Pointer) -> tuple[float, float]:
    """Rotates a row and rounds it to whole numbers within 127. Returns their scale and their sum.

    The rotation spreads each outlier over its block, so that one scale serves the whole row. Inputs and weights are
    rotated alike, which leaves their product as it was.
    """
    peak = splat(_TINY)
    for block in range(0, depth, ROTATION):
        store(out + block, hadamard(load(x + block, _ROTATION_VECTORS)))
    for i in range(0, depth, 2 * LANES):
        peak = maximum(peak, maximum(magnitude(load(out + i)), magnitude(load(out + i + LANES))))
    scale = largest(peak) / 127
    sums = splat(0.0)
    for i in range(0, depth, LANES):
        rounded = nearest(load(out + i) * (1 / scale))
        store(out + i, rounded)
        sums += rounded
    # Multiplying the sum by zero carries a NaN in the row over to its scale.
    return scale / _ROTATION_GAIN + 0 * total(sums), total(sums)


def prepare(op: Prepare, task: int, scratch: Pointer) -> None:
    x = op.x.data + op.rows.numbers[task] * op.x.stride
    if op.norm.kind != NO_NORM:
        apply_norm(op.norm, x, op.x.width, scratch)
        clear(scratch, op.x.width, op.depth)
        x = scratch
    if holds(op.out.data, "i8"):
        op.out.scales[task], op.out.sums[task] = round_to_bytes(x, op.depth, scratch)
        x = scratch
    row = task % TILE_ROWS
    tile = op.out.data + (task - row) * op.depth
    for i in range(0, op.depth, LANES):
        store(place(tile, row, i), load(x + i))


def normalize(op: Normalize, task: int, _scratch: Pointer) -> None:
    apply_norm(op.norm, op.x.data + task * op.x.stride, op.x.width, op.out.data + task * op.out.stride)


def select(op: Select, _task: int, _scratch: Pointer) -> None:
    """Moves the given rows, which ascend, to the top."""
    for target in range(op.rows.size[0]):
        source = op.rows.numbers[target]
        if source != target:
            for i in range(0, op.x.stride, LANES):
                store(op.x.data + target * op.x.stride + i, load(op.x.data + source * op.x.stride + i))
