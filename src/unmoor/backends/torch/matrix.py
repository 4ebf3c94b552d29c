"""Linear layers on the device. Quantized ones stay compressed there."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from unmoor.backends.protocol import BackendOptions
from unmoor.backends.torch.arrays import from_numpy
from unmoor.backends.torch.grids import Grid
from unmoor.model import weights as stored
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.weights import QuantizedTensor, Weights

SLAB = 128  # inputs, for which all the rows' codes lie together, so that kernels read long stretches of memory
_BAND = 1024  # rows to hold in float32 at once
_GRIDS = {
    "int8": Grid("int8", None, torch.float32),
    "int4": Grid("int4", 32, torch.bfloat16, tries=6, zero_points=True),  # a kernel holds its scales in 16 bits
}


@dataclass(frozen=True)
class Compressed:
    """Outputs and inputs are both padded to whole slabs.

    For int4, each 16 bits hold a code from each quarter of the slab, and a scale's last 4 bits hold its zero point.
    Both have had 8 added. Scales that were saved in 16 bits do not use those last bits.
    """

    scheme: Scheme
    outputs: int
    depth: int
    codes: Tensor  # [slabs, out, ...]: int8, uint8 for FP8's bits, or int32 for eight int4 codes
    scales: Tensor  # [slabs, out, equal stretches of a slab], float32; or [out], for bytes that need no more than that
    zeros: Tensor | None = None  # for bytes, in the shape of the scales

    @classmethod
    def of(cls, parts: Sequence[Quantized], scheme: Scheme, place: torch.device) -> "Compressed":
        def joined(arrays: Iterable[NDArray[Any]]) -> Tensor:
            return pad(torch.cat([from_numpy(array).to(place) for array in arrays]), (0, 0, 0, -outputs % SLAB))

        def in_slabs(rows: Tensor) -> Tensor:
            return rows.reshape(len(rows), slabs, -1).transpose(0, 1).contiguous()

        outputs, depth = sum(len(part.codes) for part in parts), parts[0].codes.shape[1]
        slabs, scales = math.ceil(depth / SLAB), joined(part.scales for part in parts)
        zeros = joined(np.zeros(part.scales.shape, np.int8) if part.zeros is None else part.zeros for part in parts)
        codes = in_slabs(pad(joined(part.codes.view(np.int8) for part in parts), (0, -depth % SLAB)))
        codes = codes.view(torch.uint8) if scheme.element == "fp8" else codes
        if scheme.element != "int4" and scales.shape[1] == 1 and not zeros.any():
            return cls(scheme, outputs, depth, codes, scales.flatten())
        group = scheme.group or slabs * SLAB
        starts = torch.arange(0, slabs * SLAB, math.gcd(group, SLAB), device=place).clamp(max=depth - 1)
        scales, zeros = in_slabs(scales[:, starts // group]), in_slabs(zeros[:, starts // group])
        if scheme.element != "int4":
            return cls(scheme, outputs, depth, codes, scales, zeros if zeros.any() else None)
        first, second, third, fourth = (codes + 8).view(torch.uint8).chunk(4, 2)
        words = torch.stack([first | second << 4, third | fourth << 4], 3).flatten(2).view(torch.int32)
        return cls(scheme, outputs, depth, words, (scales.view(torch.int32) & ~15 | zeros + 8).view(torch.float32))

    @property
    def scales_per_slab(self) -> int:
        return self.scales.shape[2] if self.scales.ndim == 3 else 0

    def bands(self) -> Iterator[Tensor]:
        """The weights in float32, some rows at a time."""
        all_scales = self.scales if self.scales_per_slab else self.scales[None, :, None]
        for start in range(0, self.outputs, _BAND):
            rows = slice(start, min(start + _BAND, self.outputs))
            codes, scales = self.codes[:, rows], all_scales[:, rows, :, None]
            zeros = 0 if self.zeros is None else self.zeros[:, rows, :, None]
            if self.scheme.element == "int4":
                codes = torch.cat([codes.view(torch.int16) >> shift & 15 for shift in (0, 4, 8, 12)], 2)
                zeros = scales.view(torch.int32) & 15
            values = (codes.view(torch.float8_e4m3fn) if self.scheme.element == "fp8" else codes).float()
            values = (values.unflatten(2, (scales.shape[2], -1)) - zeros) * scales
            yield values.transpose(0, 1).flatten(1)[:, : self.depth]


@dataclass(frozen=True)
class Matrix:
    """Layers that take the same inputs, side by side."""

    weight: Tensor | Compressed
    bias: Tensor | None
    smoothing: Tensor | None
    input_scale: Tensor | None  # [1], if inputs are rounded with a fixed scale


def load_matrices(
    weights: Weights, names: Sequence[str], place: torch.device, dtype: torch.dtype | None
) -> list[Matrix]:
    """One matrix, unless the layers are stored in different ways. A `dtype` of None keeps the stored one."""

    def kind(name: str) -> tuple[object, bytes | None]:
        weight, smoothing = weights[f"{name}.weight"], weights.get(f"{name}.smoothing")
        form = weight.scheme if isinstance(weight, QuantizedTensor) else dtype or weight.dtype.name
        return form, None if smoothing is None else smoothing.read().tobytes()

    return [_load(weights, list(alike), place, dtype) for _, alike in groupby(names, kind)]


def _load(weights: Weights, names: list[str], place: torch.device, dtype: torch.dtype | None) -> Matrix:
    parts = [weights[f"{name}.weight"] for name in names]
    weight: Tensor | Compressed
    input_scale = None
    if quantized := [part for part in parts if isinstance(part, QuantizedTensor)]:
        scheme = quantized[0].scheme
        weight = Compressed.of([part.read_stored() for part in quantized], scheme, place)
        if scheme.inputs and scheme.inputs.scale:
            input_scale = torch.tensor([scheme.inputs.scale], dtype=torch.float32, device=place)
    else:
        weight = torch.cat([read(part, place, dtype) for part in parts])
    bias = None
    if any(f"{name}.bias" in weights for name in names):
        blanks = (stored.Tensor.of(np.zeros(part.shape[0], np.float32)) for part in parts)
        biases = (weights.get(f"{name}.bias", blank) for name, blank in zip(names, blanks, strict=True))
        bias = torch.cat(
            [read(b, place, weight.dtype if isinstance(weight, Tensor) else torch.float32) for b in biases]
        )
    smoothing = weights.get(f"{names[0]}.smoothing")
    return Matrix(weight, bias, None if smoothing is None else read(smoothing, place, torch.float32), input_scale)


def read(tensor: stored.Tensor, place: torch.device, dtype: torch.dtype | None) -> Tensor:
    return from_numpy(tensor.read()).to(place, dtype)


def rounded_on_load(options: BackendOptions, place: torch.device, layer: str, tensor: stored.Tensor) -> stored.Tensor:
    if (element := options.element_for(layer)) is None or isinstance(tensor, QuantizedTensor):
        return tensor
    grid = _GRIDS[element]

    def read_stored() -> Quantized:
        bands = [_round(band.float(), grid) for band in read(tensor, place, None).split(_BAND)]
        return Quantized(*(torch.cat(parts).cpu().numpy() for parts in zip(*bands, strict=True)))

    return QuantizedTensor.lazy(tensor.shape, Scheme(element, grid.group), read_stored)


def _round(weight: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points. Each group takes the candidate that fits it best."""
    (rows, depth), group = weight.shape, grid.group or weight.shape[1]
    columns = pad(weight, (0, -depth % group)).view(-1, group).T
    scales, zeros = (part[:, None] for part in grid.candidates(columns))
    aims = columns / scales
    levels = grid.snapper(zeros)(aims, torch.empty_like(aims))
    best = (aims.sub_(levels).square_().sum(1, keepdim=True) * scales.square()).argmin(0, keepdim=True)
    levels, scales, zeros = (part.take_along_dim(best, 0)[0] for part in (levels, scales, zeros))
    codes = (levels + zeros).T.reshape(rows, -1)[:, :depth]
    return codes.to(torch.int8), scales.view(rows, -1), zeros.view(rows, -1).to(torch.int8)
