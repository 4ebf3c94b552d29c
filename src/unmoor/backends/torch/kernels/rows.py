"""Kernels that pass once over rows: norms, gates, rotary positions and the rounding of inputs."""

import triton
import triton.language as tl

from unmoor.backends.torch.kernels.fp8 import encode_fp8, nearest_fp8


@triton.jit
def _moments(x, inside, eps, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    """Each row's mean, or zero, and the inverse of its spread."""
    mean = tl.sum(x, 1, keep_dims=True) * (CENTRED / WIDTH)
    x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _affine(x, weight, bias, channel, inside, PLUS_ONE: tl.constexpr):
    x *= tl.load(weight + channel, inside, 0.0) + PLUS_ONE
    if bias is not None:
        x += tl.load(bias + channel, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def norm(
    source, addend, total, out, weight, bias, rows, eps,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, PLUS_ONE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, x, inside)
    mean, inverse = _moments(x, inside, eps, WIDTH, CENTRED)
    tl.store(out + at, _affine((x - mean) * inverse, weight, bias, column, column < WIDTH, PLUS_ONE), inside)


@triton.jit(do_not_specialize=["rows"])
def activate(source, out, rows, WIDTH: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    inside, at = index < rows * WIDTH, index + index // WIDTH * (WIDTH * GATED)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        y = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu":
        y = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(FUNCTION == "relu2")
        y = tl.where(x < 0, 0.0, x * x)
    if GATED:
        y *= tl.load(source + at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + index, y, inside)


@triton.jit
def _weigh_head(x, is_query, q_weight, q_bias, k_weight, k_bias, channel, inside, PLUS_ONE: tl.constexpr):
    query = _affine(x, q_weight, q_bias, channel, inside, PLUS_ONE)
    return tl.where(is_query, query, _affine(x, k_weight, k_bias, channel, inside, PLUS_ONE))


@triton.jit(do_not_specialize=["tokens"])
def store(
    source, queries, keys, values, slots, turns, q_weight, q_bias, k_weight, k_bias,
    tokens, eps, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    CENTRED: tl.constexpr, PLUS_ONE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token: a query, which goes to `queries`, or a key or value, which go to the cache."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    channel = tl.arange(0, COLUMNS)[None, :]
    in_head = channel < WIDTH
    inside = (token < tokens) & in_head
    raw = tl.load(source + row * WIDTH + channel, inside, 0.0).to(tl.float32)
    x = raw
    if q_weight is not None:
        mean, inverse = _moments(raw, inside, eps, WIDTH, CENTRED)
        x = (raw - mean) * inverse
        x = _weigh_head(x, is_query, q_weight, q_bias, k_weight, k_bias, channel, in_head, PLUS_ONE)
    if turns is not None:
        if INTERLEAVED:
            pair, is_first, partner = channel // 2, channel % 2 == 0, channel ^ 1
        else:
            pair, is_first, partner = channel % PAIRS, channel < PAIRS, (channel + PAIRS) % (2 * PAIRS)
        paired = channel < 2 * PAIRS
        turned = inside & paired
        other = tl.load(source + row * WIDTH + partner, turned, 0.0).to(tl.float32)
        if q_weight is not None:
            other = (other - mean) * inverse
            other = _weigh_head(other, is_query, q_weight, q_bias, k_weight, k_bias, partner, paired, PLUS_ONE)
        cos = tl.load(turns + token * 2 * PAIRS + pair, turned, 1.0)
        sin = tl.load(turns + token * 2 * PAIRS + PAIRS + pair, turned, 0.0)
        x = x * cos + tl.where(is_first, -other, other) * sin
    tl.store(queries + (token * HEADS + head) * WIDTH + channel, x, inside & is_query)
    x = tl.where(is_value, raw, x)
    if key_scale is not None:
        x = encode_fp8(tl.div_rn(x, tl.where(is_value, value_scale, key_scale)))
    slot = tl.load(slots + token, token < tokens, 0).to(tl.int64)
    at = (slot * KV_HEADS + head - HEADS) * WIDTH + channel
    tl.store(keys + at, x, inside & (head >= HEADS) & (head < HEADS + KV_HEADS))
    tl.store(values + at - KV_HEADS * WIDTH, x, inside & is_value)


@triton.jit
def row_scales(source, out, WIDTH: tl.constexpr, LARGEST: tl.constexpr, SIZE: tl.constexpr):
    row, largest = tl.program_id(0), tl.zeros([SIZE], tl.float32)
    for start in tl.static_range(0, WIDTH, SIZE):
        column = start + tl.arange(0, SIZE)
        x = tl.load(source + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(x))
    tl.store(out + row, tl.maximum(tl.div_rn(tl.max(largest, 0), LARGEST), 1e-30))


@triton.jit(do_not_specialize=["rows"])
def round_inputs(
    source, scales, out, rows, WIDTH: tl.constexpr, ELEMENT: tl.constexpr, PER_ROW: tl.constexpr, SIZE: tl.constexpr
):
    """Gives `x / scale` rounded: as bytes, or in a float type, which holds such values exactly."""
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    inside = index < rows * WIDTH
    scale = tl.load(scales + index // WIDTH * PER_ROW, inside, 1.0)
    x = tl.div_rn(tl.load(source + index, inside, 0.0).to(tl.float32), scale)
    if ELEMENT == "int8":
        codes = (tl.clamp(x, -128.0, 127.0) + 12582912.0) - 12582912.0  # a float32 this large has no fraction
    elif out.dtype.element_ty == tl.uint8:
        codes = encode_fp8(x)
    else:
        codes = nearest_fp8(x)
    tl.store(out + index, codes, inside)
