"""Kernels that work on one row at a time: norms, and getting a row ready to be multiplied."""

from unmoor.backends.cpu.kernels.functions import nearest_float8
from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, inline
from unmoor.backends.cpu.kernels.pointer import address, cast, holds, load, prefetch, store
from unmoor.backends.cpu.kernels.tile import LINE, place
from unmoor.backends.cpu.kernels.vector import (
    BYTE_OFFSET,
    filled,
    fma,
    hadamard,
    largest,
    magnitude,
    maximum,
    minimum,
    nearest,
    splat,
    square_root,
    total,
)
from unmoor.backends.cpu.records import LAYER_NORM, NO_NORM, ROUNDINGS, Norm, Normalize, Pointer, Prepare, Select
from unmoor.backends.cpu.target import ROTATION

_ROTATION_VECTORS = ROTATION // LANES
_FLOAT8 = ROUNDINGS.index("fp8")
_TINY = 1e-30


@inline
def apply_norm(norm: Norm, x: Pointer, width: int, out: Pointer) -> None:
    """`x` must be padded with zeros to a whole panel."""
    mean = 0.0
    if norm.kind == LAYER_NORM:
        sums = filled(0.0, 2)
        for i in range(0, width, PANEL):
            sums += load(x + i, 2)
        mean = total(sums) / width
    squares, whole = filled(0.0, 2), width & -PANEL
    for i in range(0, whole, PANEL):
        centred = load(x + i, 2) - mean
        squares = fma(centred, centred, squares)
    rest = 0.0
    for i in range(whole, width):
        rest += (x[i] - mean) * (x[i] - mean)
    scale = 1.0 / square_root(splat((total(squares) + rest) / width + norm.eps))
    for i in range(0, width, PANEL):
        store(out + i, fma((load(x + i, 2) - mean) * scale, load(norm.weight + i, 2), load(norm.bias + i, 2)))


@inline
def rotate(x: Pointer, depth: int, out: Pointer) -> float:
    """Rotates a row for rounding to bytes, and returns what one unit of a byte stands for.

    The rotation spreads each outlier over its block, so that one scale serves the whole row. Inputs and weights are
    rotated alike, which leaves their product as it was but for a factor of ROTATION.
    """
    peaks = filled(_TINY, _ROTATION_VECTORS)
    for block in range(0, depth, ROTATION):
        rotated = hadamard(load(x + block, _ROTATION_VECTORS))
        store(out + block, rotated)
        peaks = maximum(magnitude(rotated), peaks)
    return float(largest(peaks)) / 127


@inline
def _peak(x: Pointer, start: int, end: int) -> float:
    peaks = filled(_TINY, 2)
    for i in range(start, end, PANEL):
        peaks = maximum(magnitude(load(x + i, 2)), peaks)
    return float(largest(peaks))


@inline
def _round_as_prescribed(op: Prepare, x: Pointer, out: Pointer) -> float:
    unit = op.unit or _peak(x, 0, op.depth) / (448 if op.rounding == _FLOAT8 else 127)
    for i in range(0, op.depth, LANES):
        units = load(x + i) / unit
        whole = nearest(minimum(127.0, maximum(-128.0, units)))
        store(out + i, (nearest_float8(units) if op.rounding == _FLOAT8 else whole) * unit)
    return unit


@inline
def _store_runs(op: Prepare, x: Pointer, least_unit: float, tile: Pointer, row: int) -> None:
    notes = cast(tile + op.depth * TILE_ROWS, "f32")
    for run in range(op.depth // op.out.run):
        start, end = run * op.out.run, (run + 1) * op.out.run
        unit = max(least_unit, _peak(x, start, end) / 127)
        byte_sum = store_bytes(x, start, end, unit, tile, row)
        place(notes, row, 2 * run)[0] = unit + 0 * byte_sum
        cast(place(notes, row, 2 * run + 1), "i32")[0] = -BYTE_OFFSET * byte_sum


@inline
def store_bytes(x: Pointer, start: int, end: int, unit: float, tile: Pointer, row: int) -> float:
    """Returns their sum. Zero times that carries a NaN in the row over to its scale."""
    sums = filled(0.0, 2)
    for i in range(start, end, PANEL):
        rounded = nearest(load(x + i, 2) * (1 / unit))
        store(place(tile, row, i), rounded)
        sums += rounded
    return float(total(sums))


def prepare(op: Prepare, task: int, scratch: Pointer) -> None:
    x = op.x.data + op.rows.numbers[task] * op.x.stride
    if task + 1 < op.rows.size[0]:  # another core wrote much of the next row
        following = op.x.data + op.rows.numbers[task + 1] * op.x.stride
        for i in range(0, op.depth, LINE // 4):
            prefetch(address(following + i))
    if op.norm.kind != NO_NORM:
        apply_norm(op.norm, x, op.x.width, scratch)
        for i in range(op.x.width, op.depth):
            scratch[i] = 0
        x = scratch
    if address(op.smoothing):
        for i in range(0, op.depth, LANES):
            store(scratch + i, load(x + i) * load(op.smoothing + i))
        x = scratch
    unit = 0.0
    if op.rounding:
        unit, x = _round_as_prescribed(op, x, scratch), scratch
    row = task % TILE_ROWS
    tile = op.out.data + (task - row) * op.out.stride
    if holds(tile, "i8") and op.out.run:
        _store_runs(op, x, 0.0 if op.rounding == _FLOAT8 else unit, tile, row)
    elif holds(tile, "i8"):
        unit = rotate(x, op.depth, scratch)
        op.out.sums[task] = byte_sum = store_bytes(scratch, 0, op.depth, unit, tile, row)
        op.out.scales[task] = unit / ROTATION + 0 * byte_sum
    else:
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
