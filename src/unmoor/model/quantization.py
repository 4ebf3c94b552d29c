"""Weights that a checkpoint stores in few bits, whichever layout it stores them in."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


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
    inputs: Rounding | None = None
    byte_zeros: bool = False  # int8 codes have zero points, as int4's always may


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
        return values
