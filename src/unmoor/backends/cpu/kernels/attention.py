"""Paged attention. A tile's rows are the queries that share one key-value head, so they share each read of the cache.

A block holds a head's keys as one panel whose outputs are tokens, and its values as panels whose depth is tokens.
"""

import math
from typing import NamedTuple

from unmoor.backends.cpu.kernels.functions import LOG2_E, exp2, nearest_float8
from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, inline
from unmoor.backends.cpu.kernels.pack import store_words
from unmoor.backends.cpu.kernels.pointer import address, cast, claim, copy_element, holds, load, prefetch, store
from unmoor.backends.cpu.kernels.rows import apply_norm
from unmoor.backends.cpu.kernels.tile import LINE, Stream, chunk_size, multiply_tile, packing, place
from unmoor.backends.cpu.kernels.vector import (
    column,
    filled,
    fma,
    lane_numbers,
    largest,
    maximum,
    minimum,
    total,
    where,
)
from unmoor.backends.cpu.records import NO_NORM, Attend, Norm, Pointer, Turn
from unmoor.backends.cpu.target import FLOAT8_GAIN

_LOOKAHEAD = 4  # pages


def turn(op: Turn, row: int, _scratch: Pointer) -> None:
    turns = op.turns
    cos, sin = turns.cos + row * turns.stride, turns.sin + row * turns.stride
    for channel in range(turns.stride):
        if turns.sides[channel] > 0:
            sin[channel] = op.step.positions[row]  # the angle is rounded to float32, as it was in training
            sin[channel] *= turns.frequencies[channel]
            cos[channel] = cos[channel + turns.distance] = math.cos(sin[channel])
            sin[channel + turns.distance] = math.sin(sin[channel])
            sin[channel] = -sin[channel + turns.distance]


@inline
def _read_head(op: Attend, row: int, head: int, out: Pointer) -> None:
    x = op.x.data + row * op.x.stride + head * op.head_size
    for i in range(0, op.depth, LANES):
        store(out + i, where(lane_numbers() < op.head_size - i, load(x + i), 0.0))


@inline
def _read_turned_head(op: Attend, row: int, head: int, norm: Norm, out: Pointer) -> None:
    """Needs room for three more heads after `out`."""
    turns, x = op.turns, out + 2 * op.depth
    _read_head(op, row, head, x)
    if norm.kind != NO_NORM:
        apply_norm(norm, x, op.head_size, x)
    for i in range(0, op.depth, LANES):
        side, at = load(turns.sides + i), row * turns.stride + i
        partner = where(side > 0.0, load(x + i + turns.distance), load(x + (i - turns.distance)))
        turned = fma(partner, load(turns.sin + at), load(x + i) * load(turns.cos + at))
        store(out + i, where(side == 0.0, load(x + i), turned))


@inline
def _panel_size(op: Attend) -> int:
    """Elements in a block's keys for one head, and in its values."""
    return op.depth // packing(op.like) * PANEL


@inline
def _keys(op: Attend, row: int, block: int, head: int) -> Pointer:
    return op.cache + op.step.blocks[op.step.tables[row] + block] * op.block_stride + head * 2 * _panel_size(op)


@inline
def _encode(op: Attend, x: Pointer, unit: float, words: Pointer) -> None:
    # A block's unused slots are multiplied by zero, so whatever an earlier sequence left there has to be finite.
    limit = 65504.0 if holds(op.cache, "f16") else 3e38
    for i in range(0, op.depth, LANES):
        if holds(op.cache, "f8"):
            store(words + i, nearest_float8(load(x + i) / (unit / FLOAT8_GAIN)) * (1 / FLOAT8_GAIN))
        else:
            store_words(words, op.like, i, minimum(maximum(load(x + i), -limit), limit))


@inline
def _remember(op: Attend, row: int, head: int, scratch: Pointer) -> None:
    block, slot = divmod(op.step.positions[row], PANEL)
    keys, words = _keys(op, row, block, head), cast(scratch + 4 * op.depth, op.cache)
    _read_turned_head(op, row, op.heads + head, op.k_norm, scratch)
    _encode(op, scratch, op.key_unit, words)
    for word in range(op.depth // packing(op.like)):
        copy_element(keys + word * PANEL + slot, words + word)

    _read_head(op, row, op.heads + op.kv_heads + head, scratch)
    _encode(op, scratch, op.value_unit, words)
    word, half = divmod(slot, packing(op.like))
    for i in range(0, op.depth, LANES):
        at = keys + _panel_size(op) + (i // PANEL * (PANEL // packing(op.like)) + word) * PANEL + i % PANEL
        if packing(op.like) == 1:
            store(at, load(words + i))
        else:
            pairs = cast(at, "i32")
            store(pairs, load(pairs) & 0xFFFF0000 >> 16 * half | load(cast(words, "u16") + i) << 16 * half)


def remember(op: Attend, task: int, scratch: Pointer) -> None:
    """Extends the cache by the rows of one span that fall in one block, for one head."""
    head, item = divmod(task, op.item_count[0])
    first = op.items[item]
    for row in range(first, min(op.step.ends[first], first + PANEL - op.step.positions[first] % PANEL)):
        _remember(op, row, head, scratch)


@inline
def _visible(op: Attend, row: int) -> tuple[int, int]:
    position = op.step.positions[row]
    return max(0, position + 1 - op.window), position + (1 if op.causal else op.step.ends[row] - row)


@inline
def _peak(scores: Pointer, length: int, start: int, end: int) -> float:
    """Masks what lies outside `scores[start:end]`, and returns the largest of the rest."""
    for i in range(0, start, LANES):
        store(scores + i, where(lane_numbers() < start - i, -math.inf, load(scores + i)))
    for i in range(end & -LANES, length, LANES):
        store(scores + i, where(lane_numbers() < end - i, load(scores + i), -math.inf))
    peaks = filled(-math.inf, 2)
    for i in range(0, length, PANEL):
        peaks = maximum(peaks, load(scores + i, 2))
    return float(largest(peaks))


@inline
def _weigh(scores: Pointer, length: int, peak: float, scale: float, tile: Pointer, row: int) -> float:
    """Writes the softmax's numerators into a row of the tile, and returns their sum."""
    sums = filled(0.0, 2)
    for i in range(0, length, PANEL):
        weights = exp2((load(scores + i, 2) - peak) * (scale * LOG2_E))
        store(place(tile, row, i), column(weights, 0))
        store(place(tile, row, i + LANES), column(weights, 1))
        sums += weights
    return float(total(sums))


class _Queries(NamedTuple):
    """The rows of a task's tile."""

    kv_head: int
    height: int
    rows: Pointer  # for each, its row of the step
    heads: Pointer  # and its head


@inline
def _list_queries(op: Attend, task: int, room: Pointer) -> _Queries:
    kv_head, item = divmod(task, op.item_count[0])
    group, query = op.heads // op.kv_heads, op.items[item] >> 1
    row, member = divmod(query, group)
    queries = _Queries(kv_head, min(TILE_ROWS, op.step.ends[row] * group - query), room, room + TILE_ROWS)
    for r in range(queries.height):
        queries.rows[r], queries.heads[r] = row, kv_head * group + member
        row, member = (row, member + 1) if member + 1 < group else (row + 1, 0)
    return queries


@inline
def _list_pages(op: Attend, queries: _Queries, pages: Pointer, limit: int) -> tuple[int, int]:
    """Lists the pages of up to `limit` blocks in the order that a task reads them. Returns its range of blocks."""
    first = _visible(op, queries.rows[0])[0] // PANEL
    count = min(limit, -(-_visible(op, queries.rows[queries.height - 1])[1] // PANEL) - first)
    for block in range(count):
        keys = _keys(op, queries.rows[0], first + block, queries.kv_head)
        pages[block] = address(keys)
        for panel in range(op.depth // PANEL):
            values = keys + _panel_size(op) + panel * (PANEL // packing(op.like)) * PANEL
            pages[(1 + panel) * count + block] = address(values)
    return first, count


@inline
def _fetch_head(op: Attend, row: int, head: int) -> None:
    for i in range(0, op.head_size, LINE // 4):
        prefetch(address(op.x.data + row * op.x.stride + head * op.head_size + i))


@inline
def _fetch_inputs(op: Attend, queries: _Queries) -> None:
    """Another core wrote many of the queries, keys and values that a task starts from."""
    _fetch_head(op, queries.rows[0], op.heads + queries.kv_head)
    _fetch_head(op, queries.rows[0], op.heads + op.kv_heads + queries.kv_head)
    for r in range(queries.height):
        _fetch_head(op, queries.rows[r], queries.heads[r])


def attend(op: Attend, task: int, scratch: Pointer) -> None:
    """An item is twice its first query's number, plus one if its span is so short that this task also caches it."""
    notes, lists = scratch + 5 * op.depth, cast(scratch + 5 * op.depth + PANEL, "i32")
    out = notes + PANEL + 4 * TILE_ROWS
    pages = cast(out + TILE_ROWS * op.depth, "i64")
    queries = _list_queries(op, task, lists)
    kv_head, height, rows, heads = queries
    first, blocks = _list_pages(op, queries, pages, 1 << 30)
    page_count = blocks * (1 + op.depth // PANEL)
    following = _list_queries(op, min(task + 1, op.item_count[0] * op.kv_heads - 1), lists + 2 * TILE_ROWS)
    _list_pages(op, following, pages + page_count, _LOOKAHEAD)
    length = blocks * PANEL
    stride = length + LANES
    scores = cast(pages + (page_count + _LOOKAHEAD * op.depth + 7 & -8), "f32")
    tile = cast(scores + TILE_ROWS * stride, op.like)

    for r in range(height):
        _read_turned_head(op, rows[r], heads[r], op.q_norm, scratch)
        for i in range(0, op.depth, LANES):
            store(place(tile, r, i), load(scratch + i))
    _fetch_inputs(op, following)

    caches = op.items[task - kv_head * op.item_count[0]] & 1
    first_new = op.step.positions[rows[0]] // PANEL - first if caches else -1
    for block in range(blocks):
        if block == first_new:  # not sooner, since by now the block has been prefetched
            for row in range(rows[0], op.step.ends[rows[0]]):
                _remember(op, row, kv_head, scratch)
        keys = Stream(pages + block, 1, op.depth // chunk_size(tile), pages + block + _LOOKAHEAD, LINE)
        multiply_tile(height, tile, op.cache, keys, scores + block * PANEL, stride)
    for r in range(height):  # a loop of its own, so that the rows' long chains of operations overlap
        start, end = _visible(op, rows[r])
        notes[r] = _peak(scores + r * stride, length, start - first * PANEL, end - first * PANEL)
    for r in range(height):
        notes[r] = op.value_unit / _weigh(scores + r * stride, length, notes[r], op.scale * op.key_unit, tile, r)
        for i in range(0, op.head_size, LINE // 4):
            claim(op.out.data + rows[r] * op.out.stride + heads[r] * op.head_size + i)
    for panel in range(op.depth // PANEL):
        own = pages + (1 + panel) * blocks
        values = Stream(own, blocks, PANEL // chunk_size(tile), own + _LOOKAHEAD, LINE)
        multiply_tile(height, tile, op.cache, values, out + panel * PANEL, op.depth)

    for r in range(height):
        result, target = out + r * op.depth, op.out.data + rows[r] * op.out.stride + heads[r] * op.head_size
        whole = op.head_size & -LANES
        for i in range(0, whole, LANES):
            store(target + i, load(result + i) * notes[r])
        for i in range(whole, op.head_size):
            target[i] = result[i] * notes[r]
