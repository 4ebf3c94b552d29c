"""The register tile: a few rows of inputs times one panel of weights. Matmuls and attention both spend their time here.

Each lane sums one output in the order of depth, so a result does not depend on the tile's height or on its other rows.
"""

from typing import NamedTuple

from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, Block, by_element, inline
from unmoor.backends.cpu.kernels.pointer import cast, holds, load, prefetch, size_of, splat_words, store, zero_sums
from unmoor.backends.cpu.kernels.vector import (
    BYTE_OFFSET,
    dot,
    fma,
    from_bits,
    multiply_halves,
    spread_bytes,
    to_bits,
    to_float,
)
from unmoor.backends.cpu.records import Pointer
from unmoor.backends.cpu.target import GROUP

LINE = 64  # bytes in a cache line
_LOW_NIBBLES = 0x0F0F0F0F
_SIGN_BITS = 0x01010101 * (128 - BYTE_OFFSET)  # flips a word of unsigned bytes into the form that `dot` takes


class Stream(NamedTuple):
    """Weights that lie in pages: one for a matmul, and one for each block of the KV cache."""

    pages: Pointer  # their addresses
    page_count: int
    chunks: int  # of depth, in each page
    upcoming: Pointer  # for each page, an address to prefetch from meanwhile
    pace: int  # bytes to prefetch for each cache line that is read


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
def _fetch(ahead: int, pace: int, size: int) -> int:
    """The prefetching that goes with reading `size` bytes, at most two lines."""
    prefetch(ahead)
    if size > LINE:
        prefetch(ahead + pace)
    return ahead - (-pace * size // LINE)


@inline
def _add_words(w: Pointer, x: Pointer, sums: Block, chunks: int, ahead: int, pace: int) -> Block:
    for _ in range(chunks):
        for word in range(LANES):
            ahead = _fetch(ahead, pace, PANEL * size_of(w))
            sums = dot(sums, load(w, 2), splat_words(x + word * packing(x), sums))
            w += PANEL
        x += TILE_ROWS * chunk_size(x)
    return sums


@inline
def _read_header(w: Pointer) -> tuple[Block, Block]:
    """A group's multipliers, in both halves of each lane, and its offsets, in all four bytes."""
    return spread_bytes(load(w), 0, 2), spread_bytes(load(w), 1, 1)


@inline
def _unpack(codes: Block, multipliers: Block, offsets: Block) -> Block:
    """The low nibbles as 8-bit weights. Packing keeps `code * multiplier + offset` within a byte."""
    return (multiply_halves(codes & _LOW_NIBBLES, multipliers) + offsets) ^ _SIGN_BITS


@inline
def _add_nibbles(w: Pointer, x: Pointer, sums: Block, chunks: int, ahead: int, pace: int) -> Block:
    """A group is a vector of headers, and then words that hold the codes of eight weights."""
    for start in range(0, chunks * chunk_size(x), GROUP):
        ahead = _fetch(ahead, pace, 4 * LANES)
        multipliers, offsets = _read_header(w)
        w += LANES
        for index in range(0, GROUP, 8):
            ahead = _fetch(ahead, pace, 4 * PANEL)
            codes, inputs = load(w, 2), place(x, 0, start + index)
            sums = dot(sums, _unpack(codes, multipliers, offsets), splat_words(inputs, sums))
            sums = dot(sums, _unpack(codes >> 4, multipliers, offsets), splat_words(inputs + 4, sums))
            w += PANEL
    return sums


@inline
def widen_nibbles(w: Pointer, depth: int, out: Pointer) -> None:
    """Unpacks a whole panel, for when many tiles will use it."""
    for _ in range(0, depth, GROUP):
        multipliers, offsets = _read_header(w)
        w += LANES
        for _ in range(0, GROUP, 8):
            store(out, _unpack(load(w, 2), multipliers, offsets))
            store(out + PANEL, _unpack(load(w, 2) >> 4, multipliers, offsets))
            w, out = w + PANEL, out + 2 * PANEL


@inline
def _add_scaled(w: Pointer, x: Pointer, sums: Block, chunks: int, ahead: int, pace: int) -> Block:
    """A checkpoint's own integers. They are not rotated, so the inputs have a scale for each short run.

    The panel starts with the lengths of a group and of a run. A group starts with its scales, whose low four bits
    are the zero points. Each row of inputs ends with two words for each run: its scale, and what its sums start from.
    """
    depth, group, run = chunks * chunk_size(x), cast(w, "i32")[0], cast(w, "i32")[1]
    notes, start, note = cast(x + depth * TILE_ROWS, "f32"), 0, 0
    w += PANEL
    while start < depth:
        ahead = _fetch(ahead, pace, 4 * PANEL)
        scales, offsets = from_bits(load(w, 2) & -16), 128 - (load(w, 2) & 15)
        offsets = multiply_halves(offsets | offsets << 16, 0x01010101)
        w, end = w + PANEL, min(start + group, depth)
        while start < end:
            whole = to_bits(splat_words(place(notes, 0, note + 1), sums)) | offsets & 0
            for index in range(start, start + run, 8):
                ahead = _fetch(ahead, pace, 4 * PANEL)
                if holds(w, "scaled_nibbles"):
                    first = (load(w, 2) & _LOW_NIBBLES) + offsets ^ _SIGN_BITS
                    second = (load(w, 2) >> 4 & _LOW_NIBBLES) + offsets ^ _SIGN_BITS
                    w += PANEL
                else:
                    ahead = _fetch(ahead, pace, 4 * PANEL)
                    first, second = load(w, 2), load(w + PANEL, 2)
                    w += 2 * PANEL
                whole = dot(whole, first, splat_words(place(x, 0, index), sums))
                whole = dot(whole, second, splat_words(place(x, 0, index) + 4, sums))
            sums = fma(to_float(whole), scales * splat_words(place(notes, 0, note), sums), sums)
            start, note = start + run, note + 2
    return sums


@inline
def _add_values(w: Pointer, x: Pointer, sums: Block, _chunks: int, ahead: int, pace: int) -> Block:
    """A block of the cache. A row's chunk holds a byte for each token and then their scale. These are never negative,
    so they take the unsigned side of `dot`."""
    whole = to_bits(sums) & 0
    for token in range(0, PANEL, 4):
        ahead = _fetch(ahead, pace, 4 * PANEL)
        whole = dot(whole, splat_words(x + token, sums), load(w + token // 4 * PANEL, 2))
    return fma(to_float(whole), splat_words(cast(x + PANEL, "f32"), sums), sums)


_add_page = by_element(
    _add_words, nibbles=_add_nibbles, scaled_nibbles=_add_scaled, scaled_bytes=_add_scaled, scaled_values=_add_values
)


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
        _multiply(zero_sums(x, like, 1), x, like, w, out, out_stride)
    elif rows <= 3:
        _multiply(zero_sums(x, like, 3), x, like, w, out, out_stride)
    elif rows == 4 and TILE_ROWS > 4:
        _multiply(zero_sums(x, like, 4), x, like, w, out, out_stride)
    else:
        _multiply(zero_sums(x, like, TILE_ROWS), x, like, w, out, out_stride)
