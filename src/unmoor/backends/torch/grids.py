"""The values that a row, or a group within it, may be rounded to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

LIMITS = {"int4": (-8, 7), "int8": (-128, 127), "fp8": (-448, 448)}
NARROWEST, WIDEST = 0.8, 1.07  # the part of a group's range that a searched grid may span
SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Grid:
    element: Literal["int4", "int8", "fp8"]
    group: int | None  # None is the whole row
    dtype: torch.dtype  # in which loaders hold the scales
    tries: int = 0  # scales to search among; with none, the grid ends at the largest magnitude
    zero_points: bool = False  # for a searched grid
    largest: float | None = None  # the largest magnitude, where a whole tensor shares it

    def candidates(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and zero points, `[candidates, rows]`, for weights `[columns, rows]`."""
        lowest, highest = LIMITS[self.element]
        if not self.tries:
            largest = columns.abs().amax(0, keepdim=True)
            scales = self.storable((largest if self.largest is None else largest.fill_(self.largest)) / highest)
            return scales, torch.zeros_like(scales)
        low, high = columns.amin(0).clamp(max=0), columns.amax(0).clamp(min=0)
        spans = torch.linspace(WIDEST, NARROWEST, self.tries, device=columns.device)[:, None]
        if not self.zero_points:
            scales = self.storable(spans * torch.maximum(low / lowest, high / highest))
            return scales, torch.zeros_like(scales)
        scales = self.storable(spans * (high - low) / (highest - lowest))
        centred = (lowest + highest) / 2 - (low + high) / 2 / scales
        return scales, centred.round_().clamp_(lowest, highest)

    def nearest(self, weight: Tensor) -> Tensor:
        """Plain rounding, of weights `[rows, columns]`, to the first candidate."""
        columns = weight.reshape(-1, self.group or weight.shape[1]).T
        scales, zeros = (part[0] for part in self.candidates(columns))
        return (self.snapper(zeros)(columns / scales, torch.empty_like(columns)) * scales).T.reshape(weight.shape)

    def storable(self, scales: Tensor) -> Tensor:
        return scales.clamp(min=SMALLEST_SCALE).to(self.dtype).float()

    def snapper(self, zeros: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """A function that writes the nearest `code - zero` into its second argument."""
        lowest, highest = LIMITS[self.element]
        if self.element == "fp8":
            return lambda aim, out: out.copy_(aim.clamp(lowest, highest).to(torch.float8_e4m3fn))
        low, high = lowest - zeros, highest - zeros
        return lambda aim, out: torch.round(aim, out=out).clamp_(low, high)
