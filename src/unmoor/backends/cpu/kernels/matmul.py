"""A linear layer, with its bias, activation, gate and residual sum. A task is one panel for one band of rows."""

from unmoor.backends.cpu.kernels.functions import activate
from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, inline
from unmoor.backends.cpu.kernels.pointer import address, cast, holds, load, size_of, store
from unmoor.backends.cpu.kernels.tile import Stream, chunk_size, multiply_tile
from unmoor.backends.cpu.kernels.vector import BYTE_OFFSET, column, fma, to_bits, to_float
from unmoor.backends.cpu.records import Multiply, Pointer


@inline
def _finish(op: Multiply, sums: Pointer, row: int, panel: int) -> None:
    y, bias = load(sums, 2), load(op.bias + panel * PANEL, 2)
    if holds(op.x.data, "i8"):
        exact = to_float(to_bits(y) - BYTE_OFFSET * op.x.sums[row])
        y = fma(exact, load(op.matrix.scales + panel * PANEL, 2) * op.x.scales[row], bias)
    else:
        y += bias
    out = op.out.data + op.rows.numbers[row] * op.out.stride + panel * PANEL if op.add else op.out.data
    if op.add:
        store(out, fma(y, op.rows.shares[row], load(out, 2)))
    elif op.gated:  # the panel holds a vector of gates and then their vector of values
        store(out + row * op.out.stride + panel * LANES, activate(column(y, 0), op.activation) * column(y, 1))
    else:
        store(out + row * op.out.stride + panel * PANEL, activate(y, op.activation) if op.activation else y)


def multiply(op: Multiply, task: int, scratch: Pointer) -> None:
    matrix = op.matrix
    band, panel = divmod(task, matrix.panels)
    start = band * op.band
    end = min(start + op.band, op.rows.size[0])
    pages, sums = cast(scratch, "i64"), scratch + PANEL
    pages[0], pages[1] = address(matrix.data + panel * matrix.panel_size), op.upcoming[panel]

    # Every tile fetches its share of the next panel, so that memory stays busy while this one is reused.
    chunks, tiles = matrix.depth // chunk_size(op.x.data), -(-(end - start) // TILE_ROWS)
    words = chunks * LANES
    pace = -(-matrix.panel_size * size_of(matrix.data) // (words * tiles))
    for first in range(start, end, TILE_ROWS):
        rows = min(TILE_ROWS, end - first)
        x = op.x.data + first * matrix.depth
        multiply_tile(rows, x, matrix.data, Stream(pages, 1, chunks, pages + 1, pace), sums, PANEL)
        pages[1] += pace * words
        for row in range(rows):
            _finish(op, sums + row * PANEL, first + row, panel)
