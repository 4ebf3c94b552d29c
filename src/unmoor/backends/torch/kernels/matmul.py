"""Multiplies by a compressed matrix, whose weights are widened only in registers."""

import triton
import triton.language as tl

from unmoor.backends.torch import matrix
from unmoor.backends.torch.kernels.fp8 import decode_fp8

_SLAB = tl.constexpr(matrix.SLAB)


@triton.jit
def _int4(words, scales, dtype: tl.constexpr):
    """A slab's weights.

    A GPU converts integers too slowly to keep up with its memory. So the codes are written, two at a time, into the
    last bits of a float whose step is 1, and so is the zero point, whose subtraction leaves an exact difference.
    """
    held: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    base: tl.constexpr = (held.exponent_bias + held.fp_mantissa_width) << held.fp_mantissa_width
    pairs = words[:, None, :] >> 4 * tl.arange(0, 4)[None, :, None]
    codes = _by_scale(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), scales) & 15 | base
    zeros = scales.to(tl.int32, bitcast=True).to(tl.int16) & 15 | base
    return (codes.to(held, bitcast=True) - zeros.to(held, bitcast=True)).to(dtype) * scales.to(dtype)


@triton.jit
def _by_scale(codes, scales):
    return tl.reshape(codes, [scales.shape[0], scales.shape[1], _SLAB // scales.shape[1]])


@triton.jit
def _rows(source, row, WIDTH: tl.constexpr):
    return tl.load(source + row * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    inputs, input_scales, codes, scales, zeros, bias, out, tokens, outputs, depth,
    ELEMENT: tl.constexpr, SCALES: tl.constexpr, PER_ROW: tl.constexpr, NATIVE_FP8: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """`out` is `[parts, tokens, outputs]`, each part over some of the slabs.

    A row has SCALES in each slab. With none, its codes are multiplied as they are, and its sum is scaled.
    """
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    part, slabs, height = tl.program_id(2), tl.cdiv(depth, _SLAB), tl.cdiv(outputs, _SLAB) * _SLAB
    each = tl.cdiv(slabs, tl.num_programs(2))
    dtype: tl.constexpr = inputs.dtype.element_ty
    sums = tl.zeros([OUTPUTS, TOKENS], tl.int32 if dtype == tl.int8 else tl.float32)
    for slab in range(part * each, tl.minimum(slabs, (part + 1) * each)):
        column, row = slab * _SLAB + tl.arange(0, _SLAB)[:, None], (slab * height + output).to(tl.int64)
        x = tl.load(inputs + token * depth + column, (column < depth) & (token < tokens), 0)
        if ELEMENT == "int4":
            weights = _int4(_rows(codes, row, _SLAB // 8), _rows(scales, row, SCALES)[:, :, None], dtype)
        else:
            weights = _rows(codes, row, _SLAB)
            if ELEMENT == "fp8" and dtype != tl.uint8:
                weights = decode_fp8(weights, NATIVE_FP8)
            if SCALES:
                factors = _rows(scales, row, SCALES)[:, :, None]
                weights = _by_scale(weights, factors).to(tl.float32)
                if zeros is not None:
                    weights -= _rows(zeros, row, SCALES)[:, :, None]
                weights *= factors
        weights = tl.reshape(weights, [OUTPUTS, _SLAB])
        if dtype == tl.uint8:
            # Hopper keeps fewer bits in its FP8 sums, unless they are moved to float32 now and then.
            weights, x = weights.to(tl.float8e4nv, bitcast=True), x.to(tl.float8e4nv, bitcast=True)
            sums = tl.dot(weights, x, sums, max_num_imprecise_acc=_SLAB)
        else:
            sums = tl.dot(weights.to(dtype), x, sums, input_precision="ieee", out_dtype=sums.dtype)
    result = sums.to(tl.float32)
    if not SCALES:
        result *= tl.load(scales + output)
    if input_scales is not None:
        result *= tl.load(input_scales + token * PER_ROW, token < tokens, 0.0)
    if bias is not None:
        result += tl.where(part == 0, tl.load(bias + output, output < outputs, 0.0), 0.0)
    at = (part * tokens + token).to(tl.int64) * outputs + output
    tl.store(out + at, result, (output < outputs) & (token < tokens))


@triton.jit(do_not_specialize=["parts"])
def add_parts(source, out, size, parts, PARTS: tl.constexpr, SIZE: tl.constexpr):
    """In a fixed order, which atomic sums would not have."""
    index, part = tl.program_id(0) * SIZE + tl.arange(0, SIZE), tl.arange(0, PARTS)[:, None]
    each = tl.load(source + part * size + index[None, :], (part < parts) & (index < size)[None, :], 0.0)
    tl.store(out + index, tl.sum(each, 0), index < size)
