"""Weights that a checkpoint stores in few bits, whichever layout it stores them in."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

ROTATION = 64  # inputs in a Hadamard block


@dataclass(frozen=True)
class Rounding:
    """How a layer's inputs, or its cached keys or values, are rounded at run time. Always symmetric."""

    element: Literal["int8", "fp8"]  # clamped to -128..127, or to 448 in magnitude as float8_e4m3fn
    scale: float | None = None  # None takes each token's largest magnitude over 127 or 448


@dataclass(frozen=True)
class Scheme:
    """What is known of a quantized matrix before it is read."""

    element: Literal["int4", "int8", "fp8"]
    group: int | None = None  # inputs that share a scale; None is the whole row
    rotated: bool = False  # the stored matrix is `rotate(weight)`, and the layer rotates its inputs too
    inputs: Rounding | None = None  # after any rotation


@dataclass(frozen=True)
class Quantized:
    """A stored matrix. Each value is `(code - zero) * scale`."""

    codes: NDArray[Any]  # [out, in]: int8, from -8 to 7 for int4, or float8_e4m3fn
    scales: NDArray[np.float32]  # [out, groups]; the last group may be short
    zeros: NDArray[np.int8] | None = None  # [out, groups]

    def expand(self, scheme: Scheme) -> NDArray[np.float32]:
        """The weights that this stands for."""
        groups = np.arange(self.codes.shape[1]) // (scheme.group or self.codes.shape[1])
        values = self.codes.astype(np.float32)
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        values *= self.scales[:, groups]
        return rotate(values) if scheme.rotated else values


def rotate(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Multiplies each block of a row by Sylvester's Hadamard matrix, normalized. It is its own inverse."""
    return (rows.reshape(-1, ROTATION) @ _hadamard()).reshape(rows.shape)


@functools.cache
def _hadamard() -> NDArray[np.float32]:
    shared_bits = np.bitwise_and.outer(np.arange(ROTATION), np.arange(ROTATION))
    signs = [[(-1) ** bits.bit_count() for bits in row] for row in shared_bits.tolist()]
    return np.array(signs, np.float32) / np.float32(ROTATION**0.5)
