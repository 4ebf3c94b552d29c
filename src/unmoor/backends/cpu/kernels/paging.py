"""How a block of the KV cache holds one head, and the steps of attention that depend on it.

The keys are one panel whose outputs are tokens, and the values are panels whose depth is tokens. A cache of bytes
holds each key and value rotated, and ends the head with their scales. Queries and weights are then bytes too.
"""

import numpy as np

from unmoor.backends.cpu.kernels.functions import nearest_float8
from unmoor.backends.cpu.kernels.language import LANES, PANEL, Block, by_element, inline
from unmoor.backends.cpu.kernels.pack import store_words
from unmoor.backends.cpu.kernels.pointer import address, cast, copy_element, holds, load, prefetch, store
from unmoor.backends.cpu.kernels.rows import rotate, store_bytes
from unmoor.backends.cpu.kernels.tile import LINE, chunk_size, packing, place
from unmoor.backends.cpu.kernels.vector import (
    BYTE_OFFSET,
    column,
    largest,
    maximum,
    minimum,
    nearest,
    splat,
    to_bits,
    to_float,
    to_int,
)
from unmoor.backends.cpu.records import Attend, Pointer
from unmoor.backends.cpu.target import FLOAT8_GAIN, ROTATION

_TINY, _HUGE = 1e-30, 3e38
_LARGEST_WEIGHT = np.float32(127 + BYTE_OFFSET)  # in a byte, which is unsigned where `dot` allows
_WEIGHT_UNIT = 1 / _LARGEST_WEIGHT


@inline
def value_panel(head: Pointer, op: Attend, panel: int) -> Pointer:
    return head + (op.depth + panel * PANEL) // packing(op.like) * PANEL


@inline
def _scales(head: Pointer, op: Attend) -> Pointer:
    """One for each key, and then one for each value."""
    return cast(value_panel(head, op, op.depth // PANEL), "f32")


@inline
def _store_key(head: Pointer, op: Attend, slot: int, words: Pointer) -> None:
    for word in range(op.depth // packing(op.like)):
        copy_element(head + word * PANEL + slot, words + word)


@inline
def _value_words(head: Pointer, op: Attend, slot: int, channel: int) -> Pointer:
    return value_panel(head, op, channel // PANEL) + slot // packing(op.like) * PANEL + channel % PANEL


@inline
def _insert(words: Pointer, parts: Block, slot: int, bits: int) -> None:
    """Writes a token's part of words that it shares with its neighbours."""
    shift, mask = slot * bits % 32, (1 << bits) - 1
    store(words, load(words) & ~(mask << shift) | (parts & mask) << shift)


@inline
def _encode(op: Attend, x: Pointer, unit: float, words: Pointer) -> None:
    # A block's unused slots are multiplied by zero, so whatever an earlier sequence left there has to be finite.
    limit = 65504.0 if holds(op.cache, "f16") else _HUGE
    for i in range(0, op.depth, LANES):
        if holds(op.cache, "f8"):
            store(words + i, nearest_float8(load(x + i) / (unit / FLOAT8_GAIN)) * (1 / FLOAT8_GAIN))
        else:
            store_words(words, op.like, i, minimum(maximum(load(x + i), -limit), limit))


@inline
def _remember_floats(head: Pointer, op: Attend, slot: int, key: Pointer, value: Pointer, room: Pointer) -> None:
    words = cast(room, head)
    _encode(op, key, op.key_unit, words)
    _store_key(head, op, slot, words)
    _encode(op, value, op.value_unit, words)
    for i in range(0, op.depth, LANES):
        if packing(op.like) == 1:
            store(_value_words(head, op, slot, i), load(words + i))
        else:
            _insert(cast(_value_words(head, op, slot, i), "i32"), load(cast(words, "u16") + i), slot, 16)


@inline
def _remember_bytes(head: Pointer, op: Attend, slot: int, key: Pointer, value: Pointer, room: Pointer) -> None:
    key_unit, value_unit = rotate(key, op.depth, key), rotate(value, op.depth, value)
    for i in range(0, op.depth, LANES):
        store(cast(room, "i8") + i, nearest(load(key + i) * (1 / key_unit)) + BYTE_OFFSET)
        _insert(_value_words(head, op, slot, i), to_int(nearest(load(value + i) * (1 / value_unit))), slot, 8)
    _store_key(head, op, slot, cast(room, head))
    scales = _scales(head, op)
    scales[slot], scales[PANEL + slot] = key_unit, largest(minimum(splat(value_unit), _HUGE))


@inline
def _place_float_query(tile: Pointer, op: Attend, row: int, query: Pointer) -> tuple[float, float]:
    for i in range(0, op.depth, LANES):
        store(place(tile, row, i), load(query + i))
    return op.key_unit, 0.0


@inline
def _place_byte_query(tile: Pointer, op: Attend, row: int, query: Pointer) -> tuple[float, float]:
    """Returns what one unit of its scores stands for, and what the keys' offset adds to them."""
    unit = rotate(query, op.depth, query)
    byte_sum = store_bytes(query, 0, op.depth, unit, tile, row)
    return unit / ROTATION + 0 * byte_sum, BYTE_OFFSET * byte_sum


@inline
def fetch_scales(head: Pointer, op: Attend) -> None:
    for i in range(0, 2 * PANEL if holds(op.like, "i8") else 0, LINE // 4):
        prefetch(address(_scales(head, op) + i))


@inline
def scale_scores(head: Pointer, op: Attend, scores: Pointer, excess: float) -> None:
    """Turns a block's sums for one query into floats that compare across keys."""
    if holds(op.like, "i8"):
        store(scores, (to_float(to_bits(load(scores, 2))) - excess) * load(_scales(head, op), 2))


@inline
def _place_float_weights(tile: Pointer, _head: Pointer, _op: Attend, row: int, block: int, weights: Block) -> None:
    store(place(tile, row, block * PANEL), column(weights, 0))
    store(place(tile, row, block * PANEL + LANES), column(weights, 1))


@inline
def _place_byte_weights(tile: Pointer, head: Pointer, op: Attend, row: int, block: int, weights: Block) -> None:
    """Each block's weights get a scale of their own, so that a long tail of small ones is not rounded away."""
    weights *= load(_scales(head, op) + PANEL, 2)
    peak = largest(maximum(weights, _TINY))
    chunk = place(tile, row, block * chunk_size(tile))
    store(chunk, nearest(weights * (_LARGEST_WEIGHT / peak)))
    cast(chunk + PANEL, "f32")[0] = peak * _WEIGHT_UNIT


@inline
def restore(op: Attend, result: Pointer) -> float:
    """Undoes the values' rotation, and returns what one unit of the result then stands for."""
    if holds(op.like, "i8"):
        rotate(result, op.depth, result)
        return 1 / ROTATION
    return op.value_unit


@inline
def _same(words: Pointer) -> Pointer:
    return words


@inline
def _plain(words: Pointer) -> Pointer:
    return cast(words, "i32")


key_words = by_element(_same, scaled_values=_plain)  # keys get their scales after the product
remember_token = by_element(_remember_floats, scaled_values=_remember_bytes)
place_query = by_element(_place_float_query, i8=_place_byte_query)
place_weights = by_element(_place_float_weights, i8=_place_byte_weights)
