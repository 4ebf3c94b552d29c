"""FP8 (e4m3) as bytes, since Triton has no such type for GPUs older than Ada."""

import triton
import triton.language as tl


@triton.jit
def nearest_fp8(x):
    """Adding a number whose last bit is FP8's step leaves the rounding, ties to even, to float32."""
    size = tl.minimum(tl.abs(x), 448.0)
    power = tl.maximum((size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 0.015625)
    size = (size + power * 1048576.0) - power * 1048576.0
    return tl.where(x < 0, -size, size)


@triton.jit
def encode_fp8(x):
    """A float16 that is 256 times smaller has the same exponent and fraction bits, subnormals included."""
    half = (nearest_fp8(x) * 0.00390625).to(tl.float16).to(tl.uint16, bitcast=True)
    return (((half >> 7) & 0x7F) | ((half >> 8) & 0x80)).to(tl.uint8)


@triton.jit
def decode_fp8(bits, NATIVE_FP8: tl.constexpr):
    if NATIVE_FP8:
        value = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        wide = bits.to(tl.uint16)
        value = (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return value
