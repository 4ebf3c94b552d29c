"""The register tile: a few rows of inputs times one panel of weights. Matmuls and attention both spend their time here.

Each lane sums one output in the order of depth, so a result does not depend on the tile's height or on its other rows.
"""

from typing import NamedTuple

from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, Block, by_element, inline
from unmoor.backends.cpu.kernels.pointer import cast, load, prefetch, size_of, splat_words, store, zero_sums
from unmoor.backends.cpu.kernels.vector import BYTE_OFFSET, dot, multiply_halves
from unmoor.backends.cpu.records import Pointer
from unmoor.backends.cpu.target import GROUP

GROUP_CHUNKS = GROUP // (4 * LANES)
_LOW_NIBBLES = 0x0F0F0F0F
SIGN_BITS = 0x01010101 * (128 - BYTE_OFFSET)  # flips a word of unsigned bytes into the form that `dot` takes


class Stream(NamedTuple):
    """Weights that lie in pages: one for a matmul, and one for each block of the KV cache."""

    pages: Pointer  # their addresses
    page_count: int
    chunks: int  # of depth, in each page
    upcoming: Pointer  # for each page, an address to prefetch from meanwhile
    pace: int  # bytes to prefetch for each word of depth


@inline
def packing(x: Pointer) -> int:
    """Inputs in a word."""
    return 4 // int(size_of(x))


@inline
def chunk_size(x: Pointer) -> int:
    """Inputs that one row has in a chunk."""
    return LANES * packing(x)


@inline
def place(tile: Pointer, row: int, index: int) -> Pointer:
    """Where a tile keeps one input of a row."""
    within = index & chunk_size(tile) - 1
    return tile + ((index - within) * TILE_ROWS + row * chunk_size(tile) + within)


@inline
def _add_words(w: Pointer, x: Pointer, sums: Block, chunks: int, ahead: int, pace: int) -> Block:
    for _ in range(chunks):
        for word in range(LANES):
            prefetch(ahead)
            if PANEL * size_of(w) > 64:
                prefetch(ahead + (pace >> 1))
            sums = dot(sums, load(w, 2), splat_words(x + word * packing(x), sums))
            w += PANEL
            ahead += pace
        x += TILE_ROWS * chunk_size(x)
    return sums


@inline
def group_header(w: Pointer) -> tuple[Block, Block]:
    """A group's multipliers and offsets, spread over the halves and the bytes of each lane."""
    header = load(cast(w, "u16"), 2)
    multipliers, offsets = header & 0xFF, header >> 8
    return multipliers | multipliers << 16, multiply_halves(offsets | offsets << 16, 0x01010101)


@inline
def unpack(codes: Block, multipliers: Block, offsets: Block) -> Block:
    """The low nibbles as 8-bit weights. Packing keeps `code * multiplier + offset` within a byte."""
    return (multiply_halves(codes & _LOW_NIBBLES, multipliers) + offsets) ^ SIGN_BITS


@inline
def _add_nibbles(w: Pointer, x: Pointer, sums: Block, chunks: int, ahead: int, pace: int) -> Block:
    for _ in range(chunks // GROUP_CHUNKS):
        multipliers, offsets = group_header(w)
        w += PANEL // 2
        for _ in range(GROUP_CHUNKS):
            for word in range(0, LANES, 2):
                prefetch(ahead)
                prefetch(ahead + pace)
                codes = load(w, 2)
                sums = dot(sums, unpack(codes, multipliers, offsets), splat_words(x + 4 * word, sums))
                sums = dot(sums, unpack(codes >> 4, multipliers, offsets), splat_words(x + 4 * word + 4, sums))
                w += PANEL
                ahead += 2 * pace
            prefetch(ahead - (pace >> 1))
            x += TILE_ROWS * chunk_size(x)
    return sums


_add_page = by_element(_add_words, nibbles=_add_nibbles)


@inline
def _multiply(sums: Block, x: Pointer, like: Pointer, w: Stream, out: Pointer, out_stride: int) -> None:
    for page in range(w.page_count):
        sums = _add_page(cast(w.pages[page], like), x, sums, w.chunks, w.upcoming[page], w.pace)
        x += w.chunks * TILE_ROWS * chunk_size(x)
    store(out, sums, out_stride)


@inline
def multiply_tile(rows: int, x: Pointer, like: Pointer, w: Stream, out: Pointer, out_stride: int) -> None:
    """Writes the sums for at least `rows` rows, bit for bit, to `out`. The weights' elements are `like`'s."""
    if rows == 1:
        _multiply(zero_sums(x, 1), x, like, w, out, out_stride)
    elif rows <= 3:
        _multiply(zero_sums(x, 3), x, like, w, out, out_stride)
    elif rows == 4 and TILE_ROWS > 4:
        _multiply(zero_sums(x, 4), x, like, w, out, out_stride)
    else:
        _multiply(zero_sums(x, TILE_ROWS), x, like, w, out, out_stride)
