"""Multiplies by a compressed matrix, whose weights are widened only in registers."""

import triton
import triton.language as tl

from unmoor.backends.torch import matrix
from unmoor.backends.torch.kernels.fp8 import decode_fp8

_RUN = tl.constexpr(matrix.RUN)


@triton.jit
def _widened(
    codes, scales, zeros, output, start, groups,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, STRETCH: tl.constexpr, NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    """A run of weights, in which each STRETCH lies in one group. With no GROUP, scaling is left for later."""
    weights = decode_fp8(codes, NATIVE_FP8) if ELEMENT == "fp8" else codes.to(tl.float32)
    if GROUP:
        group = tl.minimum((start + tl.arange(0, _RUN // STRETCH) * STRETCH) // GROUP, groups - 1)
        at = (output[:, None] * groups + group[None, :])[:, :, None]
        weights = tl.reshape(weights, [codes.shape[0], _RUN // STRETCH, STRETCH])
        if zeros is not None:
            weights -= tl.load(zeros + at).to(tl.float32)
        weights = tl.reshape(weights * tl.load(scales + at), [codes.shape[0], _RUN])
    elif zeros is not None:
        weights -= tl.load(zeros + output).to(tl.float32)[:, None]
    return weights


@triton.jit(do_not_specialize=["tokens", "groups"])
def multiply(
    inputs, input_scales, codes, scales, zeros, bias, out, tokens, outputs, depth, row_bytes, groups,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, STRETCH: tl.constexpr, PER_ROW: tl.constexpr, NATIVE_FP8: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """`out` is `[parts, tokens, outputs]`, each part over some of the depth. Byte inputs meet the codes as bytes."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    unclamped = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    output, within = tl.minimum(unclamped, outputs - 1), tl.arange(0, _RUN)
    part, pairs = tl.program_id(2), tl.cdiv(depth, 2 * _RUN)
    each = tl.cdiv(pairs, tl.num_programs(2))
    rows = codes + output.to(tl.int64)[:, None] * row_bytes + within[None, :]
    sums = tl.zeros([OUTPUTS, TOKENS], tl.int32 if inputs.dtype.element_ty == tl.int8 else tl.float32)
    for pair in range(part * each, tl.minimum(pairs, (part + 1) * each)):
        if ELEMENT == "int4":
            packed = tl.load(rows + pair * _RUN)
        for half in tl.static_range(2):
            start = (2 * pair + half) * _RUN
            inside = (start + within < depth)[:, None] & (token < tokens)[None, :]
            x = tl.load(inputs + token[None, :] * depth + (start + within)[:, None], inside, 0)
            run = ((packed >> 4 * half) & 15).to(tl.int8) - 8 if ELEMENT == "int4" else tl.load(rows + start)
            if x.dtype == tl.int8:
                sums = tl.dot(run, x, sums, out_dtype=tl.int32)
            elif x.dtype == tl.uint8:
                # Hopper keeps fewer bits in its FP8 sums, unless they are moved to float32 now and then.
                run, x = run.to(tl.float8e4nv, bitcast=True), x.to(tl.float8e4nv, bitcast=True)
                sums = tl.dot(run, x, sums, max_num_imprecise_acc=_RUN)
            else:
                weights = _widened(run, scales, zeros, output, start, groups, ELEMENT, GROUP, STRETCH, NATIVE_FP8)
                sums = tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
    result = sums.to(tl.float32)
    if not GROUP:
        result *= tl.load(scales + output)[:, None]
    if input_scales is not None:
        result *= tl.load(input_scales + token * PER_ROW, token < tokens, 0.0)[None, :]
    if bias is not None:
        result += tl.where(part == 0, tl.load(bias + output), 0.0)[:, None]
    at = (part * tokens + token[None, :]) * outputs + unclamped[:, None]
    tl.store(out + at, result, (unclamped < outputs)[:, None] & (token < tokens)[None, :])


@triton.jit(do_not_specialize=["size", "parts"])
def add_parts(source, out, size, parts, SIZE: tl.constexpr):
    """In a fixed order, which atomic sums would not have."""
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    total = tl.zeros([SIZE], tl.float32)
    for part in range(parts):
        total += tl.load(source + part * size + index, index < size, 0.0)
    tl.store(out + index, total, index < size)
