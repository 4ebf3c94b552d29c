"""Lays a matrix out in panels, rounding it on the way if its format asks. A task is one panel."""

from unmoor.backends.cpu.kernels.language import LANES, PANEL, Block, by_element, inline
from unmoor.backends.cpu.kernels.pointer import cast, copy_element, holds, load, store
from unmoor.backends.cpu.kernels.rows import rotate
from unmoor.backends.cpu.kernels.tile import packing
from unmoor.backends.cpu.kernels.vector import (
    BYTE_OFFSET,
    fma,
    maximum,
    minimum,
    nearest,
    splat,
    to_float,
    to_int,
    total,
    where,
)
from unmoor.backends.cpu.records import SOURCE_DTYPES, Pack, Pointer
from unmoor.backends.cpu.target import GROUP

_FLOAT16, _BFLOAT16 = map(SOURCE_DTYPES.index, ("float16", "bfloat16"))


@inline
def _read_source(source: int, dtype: int, depth: int, out: Pointer) -> None:
    for i in range(0, depth, LANES):
        if dtype == _BFLOAT16:
            store(out + i, load(cast(source, "bf16") + i))
        elif dtype == _FLOAT16:
            store(out + i, load(cast(source, "f16") + i))
        else:
            store(out + i, load(cast(source, "f32") + i))


@inline
def store_words(out: Pointer, inputs: Pointer, index: int, floats: Block) -> None:
    """Stores a vector of weights as they will lie in words. Packed weights have the same element as their inputs."""
    if packing(inputs) == 1:
        store(out + index, floats)
    else:
        store(cast(out, inputs) + index, floats)


@inline
def _transpose(out: Pointer, rows: Pointer, stride: int, words: int, _scratch: Pointer) -> None:
    for word in range(words):
        for output in range(PANEL):
            copy_element(out + word * PANEL + output, rows + output * stride + word)


@inline
def _codes(weights: Block, inverse: Block, offset: Block) -> Block:
    return minimum(maximum(nearest((weights - offset) * inverse), 0.0), 15.0)


@inline
def _fit(group: Pointer, multiplier: Block, offset: Block) -> Block:
    """The sum of squares of a group's rounding errors."""
    inverse, squares = 1.0 / multiplier, splat(0.0)
    for i in range(GROUP):
        weights = load(group + i * LANES)
        error = weights - fma(_codes(weights, inverse, offset), multiplier, offset)
        squares = fma(error, error, squares)
    return squares


@inline
def _search(group: Pointer) -> tuple[Block, Block]:
    """For each lane's group of unsigned bytes, the multiplier and offset whose 16 levels fit it best."""
    low, high = splat(255.0), splat(0.0)
    for i in range(GROUP):
        low, high = minimum(low, load(group + i * LANES)), maximum(high, load(group + i * LANES))
    best, best_multiplier, best_offset = splat(1e30), splat(1.0), splat(1.0)
    for narrower in range(3):
        multiplier = minimum(maximum(nearest((high - low) / 15.0) - narrower, 1.0), 16.0)
        centre = (low + high - 15.0 * multiplier) / 2.0
        for shift in range(-1, 2):
            # Level 0 would be -128, which has no opposite.
            offset = minimum(maximum(nearest(fma(multiplier, shift / 3, centre)), 1.0), 255.0 - 15.0 * multiplier)
            squares = _fit(group, multiplier, offset)
            better = squares < best
            best = minimum(squares, best)
            best_multiplier, best_offset = (
                where(better, multiplier, best_multiplier),
                where(better, offset, best_offset),
            )
    return best_multiplier, best_offset


@inline
def _shrink(out: Pointer, rows: Pointer, stride: int, words: int, scratch: Pointer) -> None:
    """Approximates 8-bit weights by 4-bit codes."""
    group, transposed = scratch, cast(scratch + GROUP * LANES, out)
    for first in range(0, words, GROUP // 4):
        _transpose(transposed, rows + first, stride, GROUP // 4, scratch)
        for half in range(0, PANEL, LANES):
            for i in range(GROUP):
                byte = load(transposed + i // 4 * PANEL + half) >> 8 * (i % 4) & 0xFF
                store(group + i * LANES, to_float(byte ^ 128 - BYTE_OFFSET))
            multiplier, offset = _search(group)
            header = to_int(multiplier) | to_int(offset) << 8
            store(out, load(out) | header << 16 if half else header)
            for word in range(GROUP // 8):
                codes = splat(0)
                for i in range(8):
                    code = _codes(load(group + (8 * word + i) * LANES), 1.0 / multiplier, offset)
                    codes |= to_int(code) << 8 * (i % 4) + 4 * (i // 4)
                store(out + PANEL // 2 + word * PANEL + half, codes)
        out += PANEL // 2 + GROUP // 8 * PANEL


_write_panel = by_element(_transpose, nibbles=_shrink)


def pack(op: Pack, task: int, scratch: Pointer) -> None:
    matrix = op.matrix
    words = matrix.depth // packing(op.like)
    stride = words + 32  # so that the rows do not share cache sets
    rows = cast(scratch + matrix.depth + 2 * GROUP * LANES, matrix.data)
    for output in range(PANEL):
        _read_source(op.sources[task * PANEL + output], op.source_dtype, matrix.depth, scratch)
        unit = rotate(scratch, matrix.depth, scratch) if holds(op.like, "i8") else 1.0
        flaws = splat(0.0)  # zero times a weight that is not finite is NaN, which the host then finds in the scale
        for i in range(0, matrix.depth, LANES):
            weights = load(scratch + i)
            flaws += weights * 0.0
            if holds(op.like, "i8"):
                weights = nearest(weights * (1 / unit)) + BYTE_OFFSET
            store_words(rows + output * stride, op.like, i, weights)
        matrix.scales[task * PANEL + output] = unit + total(flaws)
    _write_panel(matrix.data + task * matrix.panel_size, rows, stride, words, scratch)
