"""Chooses a token from a row of logits, without sorting. A task is one row."""

import math

from unmoor.backends.cpu.kernels.functions import LOG2_E, exp2
from unmoor.backends.cpu.kernels.language import LANES, inline
from unmoor.backends.cpu.kernels.pointer import address, load, reader, store, store_where
from unmoor.backends.cpu.kernels.vector import (
    any_lane,
    from_bits,
    lane_numbers,
    largest,
    maximum,
    splat,
    total,
    where,
)
from unmoor.backends.cpu.records import Pick, Pointer, Sample

_read_pick, _PICK_SLOTS = reader(Pick), len(Pick._fields)
_STRETCH = 32 * LANES  # tokens whose weights are added up together
_ONE = 0x3F800000  # the bits of 1.0


@inline
def _peak(x: Pointer, size: int) -> float:
    peaks = splat(-math.inf)
    for i in range(0, size, 2 * LANES):
        peaks = maximum(maximum(load(x + i), load(x + i + LANES)), peaks)
    return float(largest(peaks))


@inline
def _find(x: Pointer, size: int, value: float) -> int:
    for i in range(0, size, LANES):
        if any_lane(load(x + i) == value):
            for token in range(i, i + LANES):
                if x[token] == value:
                    return token
    return -1


@inline
def _weigh(x: Pointer, size: int, peak: float, temperature: float, out: Pointer) -> float:
    """Writes weights in [0, 1] that are in proportion to the probabilities, and returns their sum."""
    whole, slope = 0.0, min(LOG2_E / temperature, 1e30)
    for start in range(0, size, _STRETCH):
        sums = splat(0.0)
        for i in range(start, min(start + _STRETCH, size), LANES):
            weights = exp2((load(x + i) - peak) * slope)
            store(out + i, weights)
            sums += weights
        whole += total(sums)
    return whole


@inline
def _mass(weights: Pointer, size: int, floor: float) -> tuple[float, float]:
    """The sum and the number of the weights that reach `floor`."""
    sums, counts = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        kept = load(weights + i) >= floor
        sums += where(kept, load(weights + i), 0.0)
        counts += where(kept, 1.0, 0.0)
    return total(sums), total(counts)


@inline
def _floor(weights: Pointer, size: int, mass: float, count: float, spare: Pointer) -> float:
    """The highest floor that keeps `mass`, or `count` tokens: a bisection of its bits, over ever fewer weights."""
    low, high = 0, _ONE + 1
    while high - low > 1:
        middle = max((low + high) // 2, high - (8 << 23))
        floor = largest(from_bits(splat(middle)))
        kept_mass, kept = _mass(weights, size, floor)
        if kept_mass < mass and kept < count:
            high = middle
            continue
        low = middle
        if 2 * kept < size:
            written = 0
            for i in range(0, size, LANES):
                written += store_where(spare + written, load(weights + i), load(weights + i) >= floor)
            store(spare + written, splat(0.0))
            weights, size = spare, written
    return float(largest(from_bits(splat(low))))


@inline
def _draw(weights: Pointer, size: int, floor: float, random: float, sums: Pointer) -> int:
    stretches, whole = -(-size // _STRETCH), 0.0
    for stretch in range(stretches):
        start = stretch * _STRETCH
        sums[stretch], _ = _mass(weights + start, min(_STRETCH, size - start), floor)
        whole += sums[stretch]
    # Should rounding leave something over, the last stretch and token with any weight take it.
    left, start = random * whole, 0
    for stretch in range(stretches):
        if sums[stretch] > 0:
            start = stretch * _STRETCH
            if left < sums[stretch] or left >= whole:
                break
            left, whole = left - sums[stretch], whole - sums[stretch]
    chosen = -1
    for token in range(start, min(start + _STRETCH, size)):
        if weights[token] >= floor:
            chosen = token
            left -= weights[token]
            if left < 0:
                break
    return chosen


@inline
def _constrain(logits: Pointer, size: int, pick: Pick, out: Pointer) -> None:
    for i in range(0, size, LANES):
        word = pick.allowed[i >> 5] >> (i & 31) if address(pick.allowed) else -1
        store(out + i, where(splat(word) >> lane_numbers() & 1, load(logits + i), -math.inf))
    for i in range(pick.adjusted):
        logit = out[pick.ids[i]]
        out[pick.ids[i]] = (logit / pick.weaken[i] if logit > 0 else logit * pick.weaken[i]) + pick.offsets[i]


@inline
def _choose(logits: Pointer, size: int, pick: Pick, scratch: Pointer) -> int:
    weights, spare = scratch, scratch + size
    if pick.adjusted or address(pick.allowed):
        _constrain(logits, size, pick, weights)
        logits = weights
    peak = _peak(logits, size)
    if peak == -math.inf:
        return -1
    if pick.temperature == 0 or pick.top_k == 1 or peak == math.inf:
        return _find(logits, size, peak)
    whole, floor = _weigh(logits, size, peak, pick.temperature, weights), 1e-35
    if 0 < pick.top_k < size:
        floor = max(floor, _floor(weights, size, math.inf, float(pick.top_k), spare))
        whole, _ = _mass(weights, size, floor)
    if pick.top_p < 1:
        floor = max(floor, _floor(weights, size, pick.top_p * whole, math.inf, spare))
    return _draw(weights, size, max(floor, pick.min_p), pick.random, spare)


@inline
def _likeliest(logits: Pointer, size: int, count: int, ids: Pointer, values: Pointer) -> None:
    for rank in range(count):
        ids[rank], values[rank] = 0, -math.inf
    for i in range(0, size if count else 0, LANES):
        if any_lane(load(logits + i) > values[count - 1]):
            for token in range(i, i + LANES):
                rank = count
                while rank and logits[token] > values[rank - 1]:
                    rank -= 1
                    ids[rank + 1], values[rank + 1] = ids[rank], values[rank]
                ids[rank], values[rank] = token, logits[token]


def sample(op: Sample, row: int, scratch: Pointer) -> None:
    pick, logits = _read_pick(op.picks + row * _PICK_SLOTS), op.logits.data + row * op.logits.stride
    ids, logprobs = op.token_ids + row * op.stride, op.logprobs + row * op.stride
    size = op.logits.width + 2 * LANES - 1 & -2 * LANES
    for padding in range(op.logits.width, size):
        logits[padding] = -math.inf
    ids[0] = pick.forced if pick.forced >= 0 else _choose(logits, size, pick, scratch)
    if pick.logprobs >= 0 and ids[0] >= 0:
        peak = _peak(logits, size)
        normalizer = peak + math.log(_weigh(logits, size, peak, 1.0, scratch))
        logprobs[0] = logits[ids[0]]
        _likeliest(logits, size, pick.logprobs, ids + 1, logprobs + 1)
        for rank in range(1 + pick.logprobs):
            logprobs[rank] -= normalizer
