"""Exponentials and activations, to float32's precision."""

import math

from unmoor.backends.cpu.kernels.language import Block, inline
from unmoor.backends.cpu.kernels.vector import ROUNDER, fma, from_bits, magnitude, maximum, minimum, to_bits, where
from unmoor.backends.cpu.records import ACTIVATIONS

LOG2_E = math.log2(math.e)
_GELU, _GELU_TANH, _RELU, _RELU2 = map(ACTIVATIONS.index, ("gelu", "gelu_tanh", "relu", "relu2"))
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_SMALLEST_POWER = -100.0  # far from the denormal numbers, which are slow


@inline
def exp2(x: Block) -> Block:
    """`2 ** x` for x up to 127, and exactly 0 for very small results."""
    biased = x + (ROUNDER + 127)  # its low bits are now the result's exponent field
    f = x - (biased - (ROUNDER + 127))
    # A least-squares fit of (2 ** f - 1) / f on [-0.5, 0.5].
    series = fma(fma(fma(fma(f, 1.3400432e-3, 9.6760367e-3), f, 5.5503272e-2), f, 2.4022107e-1), f, 6.9314719e-1)
    return where(x < _SMALLEST_POWER, 0.0, fma(series, f, 1.0) * from_bits(to_bits(biased) << 23))


@inline
def nearest_float8(x: Block) -> Block:
    """Rounds to float8_e4m3fn, by adding a number in whose presence only three bits of the fraction fit."""
    x = minimum(maximum(x, -448.0), 448.0)
    large = maximum(from_bits(to_bits(x) & 0x7F800000), 2.0**-6) * (ROUNDER / 8)
    return x + large - large


@inline
def _normal_cdf(x: Block) -> Block:
    """By formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions."""
    t = 1.0 / fma(magnitude(x), 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp2(x * x * (-LOG2_E / 2))
    return where(x < 0.0, tail, 1.0 - tail)


@inline
def activate(x: Block, function: int) -> Block:
    if function == _GELU:
        return x * _normal_cdf(x)
    if function == _RELU:
        return maximum(0.0, x)
    if function == _RELU2:
        return maximum(0.0, x) * x
    gate = x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE) if function == _GELU_TANH else x
    return x / (1.0 + exp2(minimum(gate * -LOG2_E, 126.0)))
