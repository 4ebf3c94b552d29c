"""A linear layer, with its bias, activation, gate and residual sum. A task is one panel for one band of rows."""

from unmoor.backends.cpu.kernels.functions import activate
from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, by_element, inline
from unmoor.backends.cpu.kernels.pointer import address, cast, claim, holds, load, prefetch, size_of, store
from unmoor.backends.cpu.kernels.tile import LINE, Stream, chunk_size, multiply_tile, widen_nibbles
from unmoor.backends.cpu.kernels.vector import BYTE_OFFSET, column, fma, to_bits, to_float
from unmoor.backends.cpu.records import Multiply, Pointer


@inline
def _destination(op: Multiply, row: int, panel: int) -> Pointer:
    width = LANES if op.gated else PANEL
    return op.out.data + (op.rows.numbers[row] if op.add else row) * op.out.stride + panel * width


@inline
def _claim_destination(op: Multiply, row: int, panel: int) -> None:
    """Called a tile ahead, since taking a line from another core is slow."""
    claim(_destination(op, row, panel))
    if not op.gated:
        claim(_destination(op, row, panel) + LANES)


@inline
def _finish(op: Multiply, sums: Pointer, row: int, panel: int) -> None:
    y, bias = load(sums, 2), load(op.bias + panel * PANEL, 2)
    scales = load(op.matrix.scales + panel * PANEL, 2)
    if holds(op.x.data, "i8") and not op.x.run:
        y, scales = to_float(to_bits(y) - BYTE_OFFSET * op.x.sums[row]), scales * op.x.scales[row]
    y = fma(y, scales, bias)
    out = _destination(op, row, panel)
    if op.add:
        store(out, fma(y, op.rows.shares[row], load(out, 2)))
    elif op.gated:  # the panel holds a vector of gates and then their vector of values
        store(out, activate(column(y, 0), op.activation) * column(y, 1))
    else:
        store(out, activate(y, op.activation) if op.activation else y)


@inline
def _multiply_band(op: Multiply, panel: int, start: int, end: int, w: Pointer, size: int, scratch: Pointer) -> None:
    """`w` is the panel, `size` bytes long."""
    pages, sums = cast(scratch, "i64"), scratch + PANEL
    pages[0], pages[1] = address(w), op.upcoming[panel]
    # Every tile fetches its share of the next panel, so that memory stays busy while this one is reused.
    share = op.matrix.panel_size * size_of(op.matrix.data) // -(-(end - start) // TILE_ROWS)
    stream = Stream(pages, 1, op.matrix.depth // chunk_size(op.x.data), pages + 1, -(-LINE * share // size))
    for i in range(0, PANEL, LINE // 4):  # these lie apart from the weights, and would be missed after the first tile
        prefetch(address(op.bias + panel * PANEL + i))
        prefetch(address(op.matrix.scales + panel * PANEL + i))
    prefetch(address(op.upcoming + panel) + LINE)
    for row in range(start, min(start + TILE_ROWS, end)):
        _claim_destination(op, row, panel)
    for first in range(start, end, TILE_ROWS):
        rows = min(TILE_ROWS, end - first)
        multiply_tile(rows, op.x.data + first * op.x.stride, w, stream, sums, PANEL)
        pages[1] += share
        for row in range(rows):
            _finish(op, sums + row * PANEL, first + row, panel)
            if first + row + TILE_ROWS < end:
                _claim_destination(op, first + row + TILE_ROWS, panel)


@inline
def _multiply_stored(w: Pointer, op: Multiply, panel: int, start: int, end: int, scratch: Pointer) -> None:
    _multiply_band(op, panel, start, end, w, op.matrix.panel_size * size_of(w), scratch)


@inline
def _multiply_nibbles(w: Pointer, op: Multiply, panel: int, start: int, end: int, scratch: Pointer) -> None:
    if end - start <= 2 * TILE_ROWS:
        _multiply_stored(w, op, panel, start, end, scratch)
    else:  # unpacking once beats doing it in every tile
        widened = cast(scratch + (1 + TILE_ROWS) * PANEL, "i32")
        widen_nibbles(w, op.matrix.depth, widened)
        _multiply_band(op, panel, start, end, widened, op.matrix.depth * PANEL, scratch)


_multiply_panel = by_element(_multiply_stored, nibbles=_multiply_nibbles)


def multiply(op: Multiply, task: int, scratch: Pointer) -> None:
    band, panel = divmod(task, op.matrix.panels)
    size = op.rows.size[0]
    bands, tiles = -(-size // op.band), -(-size // TILE_ROWS)  # even bands give the threads even shares
    start, end = tiles * band // bands * TILE_ROWS, min(tiles * (band + 1) // bands * TILE_ROWS, size)
    _multiply_panel(op.matrix.data + panel * op.matrix.panel_size, op, panel, start, end, scratch)
