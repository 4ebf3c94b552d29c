"""Paged attention. A tile's rows are the queries that share one key-value head, and so each read of the cache."""

import math
from typing import NamedTuple

import numpy as np

from unmoor.backends.cpu.kernels.functions import LOG2_E, exp2
from unmoor.backends.cpu.kernels.language import LANES, PANEL, TILE_ROWS, inline
from unmoor.backends.cpu.kernels.paging import (
    fetch_scales,
    key_words,
    place_query,
    place_weights,
    remember_token,
    restore,
    scale_scores,
    value_panel,
)
from unmoor.backends.cpu.kernels.pointer import address, cast, claim, load, prefetch, store
from unmoor.backends.cpu.kernels.rows import apply_norm
from unmoor.backends.cpu.kernels.tile import LINE, Stream, chunk_size, multiply_tile
from unmoor.backends.cpu.kernels.vector import filled, fma, lane_numbers, largest, maximum, total, where
from unmoor.backends.cpu.records import NO_NORM, Attend, Norm, Pointer, Turn

_LOOKAHEAD = 8  # pages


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
def _cached_head(op: Attend, row: int, block: int, head: int) -> Pointer:
    return op.cache + op.step.blocks[op.step.tables[row] + block] * op.block_stride + head * op.head_stride


@inline
def _remember(op: Attend, row: int, head: int, scratch: Pointer) -> None:
    block, slot = divmod(op.step.positions[row], PANEL)
    key, value = scratch, scratch + op.depth
    _read_turned_head(op, row, op.heads + head, op.k_norm, key)
    _read_head(op, row, op.heads + op.kv_heads + head, value)
    remember_token(_cached_head(op, row, block, head), op, slot, key, value, value + op.depth)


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
def _weigh(
    op: Attend, scores: Pointer, peak: float, slope: float, pages: Pointer, blocks: int, tile: Pointer, row: int
) -> float:
    """Writes the softmax's numerators into a row of the tile, and returns their sum."""
    sums = filled(0.0, 2)
    for block in range(blocks):
        weights = exp2((load(scores + block * PANEL, 2) - peak) * slope)
        place_weights(tile, cast(pages[block], op.cache), op, row, block, weights)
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
def _visible_blocks(op: Attend, queries: _Queries) -> tuple[int, int]:
    """The first, and how many."""
    first = _visible(op, queries.rows[0])[0] // PANEL
    return first, -(-_visible(op, queries.rows[queries.height - 1])[1] // PANEL) - first


@inline
def _list_heads(op: Attend, queries: _Queries, count: int, out: Pointer) -> None:
    """The addresses of a task's first `count` blocks. If it has fewer, its last stands for the rest."""
    first, blocks = _visible_blocks(op, queries)
    for block in range(count):
        out[block] = address(_cached_head(op, queries.rows[0], first + min(block, blocks - 1), queries.kv_head))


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
    notes = scratch + 4 * op.depth  # for each row of the tile
    units, excesses, peaks, sums = notes, notes + TILE_ROWS, notes + 2 * TILE_ROWS, notes + 3 * TILE_ROWS
    lists, out = cast(notes + 4 * TILE_ROWS, "i32"), notes + 8 * TILE_ROWS
    queries = _list_queries(op, task, lists)
    following = _list_queries(op, min(task + 1, op.item_count[0] * op.kv_heads - 1), lists + 2 * TILE_ROWS)
    kv_head, height, rows, heads = queries
    first, blocks = _visible_blocks(op, queries)
    # Reading a part of one block fetches that part of a later one, which may be the next task's.
    pages, ahead = cast(out + TILE_ROWS * op.depth, "i64"), min(blocks, _LOOKAHEAD)
    _list_heads(op, queries, blocks, pages)
    _list_heads(op, following, ahead, pages + blocks)
    panels = pages + blocks + ahead
    scores, stride = cast(pages + (2 * (blocks + ahead) + 7 & -8), "f32"), blocks * PANEL + LANES
    tile = cast(scores + TILE_ROWS * stride, op.like)

    for r in range(height):
        _read_turned_head(op, rows[r], heads[r], op.q_norm, scratch)
        units[r], excesses[r] = place_query(tile, op, r, scratch)
    _fetch_inputs(op, following)

    caches = op.items[task - kv_head * op.item_count[0]] & 1
    first_new = op.step.positions[rows[0]] // PANEL - first if caches else -1
    for block in range(blocks):
        fetch_scales(cast(pages[block + ahead], op.cache), op)
        if block == first_new:  # not sooner, since by now the block has been prefetched
            for row in range(rows[0], op.step.ends[rows[0]]):
                _remember(op, row, kv_head, scratch)
        keys = Stream(pages + block, 1, op.depth // chunk_size(tile), pages + block + ahead, LINE)
        multiply_tile(height, tile, key_words(op.cache), keys, scores + block * PANEL, stride)
    for block in range(blocks):
        for r in range(height):
            scale_scores(cast(pages[block], op.cache), op, scores + r * stride + block * PANEL, excesses[r])

    for r in range(height):  # a loop of its own, so that the rows' long chains of operations overlap
        start, end = _visible(op, rows[r])
        peaks[r] = _peak(scores + r * stride, blocks * PANEL, start - first * PANEL, end - first * PANEL)
    for r in range(height):
        sums[r] = _weigh(op, scores + r * stride, peaks[r], units[r] * op.scale * LOG2_E, pages, blocks, tile, r)
        for i in range(0, op.head_size, LINE // 4):
            claim(op.out.data + rows[r] * op.out.stride + heads[r] * op.head_size + i)
    for panel in range(op.depth // PANEL):
        for block in range(blocks + ahead):
            panels[block] = address(value_panel(cast(pages[block], op.cache), op, panel))
        values = Stream(panels, blocks, -(-PANEL // chunk_size(tile)), panels + ahead, LINE)
        multiply_tile(height, tile, op.cache, values, out + panel * PANEL, op.depth)

    for r in range(height):
        result, target = out + r * op.depth, op.out.data + rows[r] * op.out.stride + heads[r] * op.head_size
        whole, scale = op.head_size & -LANES, np.float32(restore(op, result) / sums[r])
        for i in range(0, whole, LANES):
            store(target + i, load(result + i) * scale)
        for i in range(whole, op.head_size):
            target[i] = result[i] * scale
