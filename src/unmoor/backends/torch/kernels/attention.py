"""Paged attention, with a running softmax. One kernel serves prompts and decode steps."""

import triton
import triton.language as tl

from unmoor.backends.torch import batch
from unmoor.backends.torch.kernels.fp8 import decode_fp8

_TILE_FIELDS = tl.constexpr(batch.TILE_FIELDS)
_NOTHING = tl.constexpr(-1e30)  # finite, so that differences between maxima are numbers


@triton.jit
def _cached(pointers, inside, dtype: tl.constexpr, NATIVE_FP8: tl.constexpr):
    held = tl.load(pointers, inside, 0)
    if pointers.dtype.element_ty == tl.uint8:
        held = decode_fp8(held, NATIVE_FP8).to(dtype)
    return held


@triton.jit(do_not_specialize=["window"])
def attend(
    queries, keys, values, out, log_sums, tiles, tables, window, scale, value_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    NATIVE_FP8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program has a tile's queries for one key-value head, and one part of the keys that they see.

    With several parts, `out` is `[tokens, heads, parts, width]`, and `merge` weighs them by `log_sums`.
    """
    tile, kv_head = tiles + tl.program_id(0) * _TILE_FIELDS, tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    first, count, position, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    row, channel = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    token = row // GROUP
    head = ((first + token) * KV_HEADS + kv_head) * GROUP + row % GROUP
    inside = (token < count)[:, None] & (channel < WIDTH)
    q = tl.load(queries + head[:, None] * WIDTH + channel, inside, 0.0)

    begin, end = tl.maximum(position - window + 1, 0), position + count if CAUSAL else tl.load(tile + 4)
    length = tl.cdiv(end - begin, parts * KEYS) * KEYS
    begin += part * length
    end = tl.minimum(end, begin + length)
    best, total = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        slot = tl.load(table + seen // BLOCK_SIZE, seen < end, 0).to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
        at, held = (slot[:, None] * KV_HEADS + kv_head) * WIDTH + channel, (seen < end)[:, None] & (channel < WIDTH)
        k = _cached(keys + at, held, q.dtype, NATIVE_FP8)
        behind = (position + token)[:, None] - seen[None, :]
        visible = (seen < end)[None, :] & (behind < window)
        if CAUSAL:
            visible &= behind >= 0
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        v = _cached(values + at, held, q.dtype, NATIVE_FP8)
        result = tl.dot(weights.to(q.dtype), v, result * decay[:, None], input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1)
    total = tl.where(total == 0, 1.0, total)  # a part with no keys
    place = head * parts + part
    tl.store(out + place[:, None] * WIDTH + channel, result * (value_scale / total)[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + place, best + tl.log(total), token < count)


@triton.jit(do_not_specialize=["parts"])
def merge(results, log_sums, out, parts, WIDTH: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr):
    head, part, channel = tl.program_id(0), tl.arange(0, PARTS), tl.arange(0, COLUMNS)
    logs = tl.load(log_sums + head * parts + part, part < parts, _NOTHING)
    weights = tl.exp(logs - tl.max(logs, 0))
    at = (head * parts + part)[:, None] * WIDTH + channel[None, :]
    each = tl.load(results + at, (part < parts)[:, None] & (channel < WIDTH)[None, :], 0.0)
    tl.store(out + head * WIDTH + channel, tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0), channel < WIDTH)
