"""Linear layers on the device. Quantized ones stay compressed there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from unmoor.backends.torch.arrays import from_numpy
from unmoor.model import weights as stored
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.weights import QuantizedTensor, Weights

RUN = 64  # inputs that a kernel multiplies at once. Rows are padded to two runs, which share bytes if they are int4
BAND = 4096  # rows to hold in float32 at once
_INT4_GROUP = 32
_INT4_SPANS = (1.0, 0.95, 0.9, 0.85)  # of a group's range, for its grid to cover


@dataclass(frozen=True)
class Compressed:
    scheme: Scheme
    depth: int
    codes: Tensor  # int8; or uint8, for FP8's bits and for two int4 codes that have had 8 added
    scales: Tensor  # [out, groups], float32
    zeros: Tensor | None

    @classmethod
    def of(cls, parts: Sequence[Quantized], scheme: Scheme, place: torch.device) -> "Compressed":
        bits = [from_numpy(part.codes.view(np.int8)).to(place) for part in parts]
        depth = bits[0].shape[1]
        codes = pad(torch.cat(bits), (0, -depth % (2 * RUN)))
        if scheme.element == "int4":
            low, high = (codes + 8).view(torch.uint8).unflatten(1, (-1, 2, RUN)).unbind(2)
            codes = (low | high << 4).flatten(1)
        scales, zeros = np.concatenate([part.scales for part in parts]), None
        if any(part.zeros is not None for part in parts):
            filled = [np.zeros(p.scales.shape, np.int8) if p.zeros is None else p.zeros for p in parts]
            zeros = from_numpy(np.concatenate(filled)).to(place)
        codes = codes.view(torch.uint8) if scheme.element == "fp8" else codes
        return cls(scheme, depth, codes, from_numpy(scales).to(place), zeros)

    def bands(self) -> Iterator[Tensor]:
        """The weights in float32, some rows at a time."""
        groups = torch.arange(self.depth, device=self.codes.device) // (self.scheme.group or self.depth)
        for start in range(0, len(self.codes), BAND):
            rows = slice(start, start + BAND)
            codes = self.codes[rows]
            if self.scheme.element == "int4":
                pairs = codes.unflatten(1, (-1, RUN))
                codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).view(torch.int8) - 8
            values = (codes.view(torch.float8_e4m3fn) if self.scheme.element == "fp8" else codes).float()
            values = values[:, : self.depth]
            if self.zeros is not None:
                values = values - self.zeros[rows, groups]
            yield values * self.scales[rows, groups]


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


def rounded_on_load(element: str | None, place: torch.device, layer: str, tensor: stored.Tensor) -> stored.Tensor:
    """`--quantize`. Routers are never rounded, and the head keeps 8 bits: errors there cost the most."""
    if element is None or layer.endswith("router") or isinstance(tensor, QuantizedTensor):
        return tensor
    narrow = element == "int4" and not layer.startswith("head")

    def read_stored() -> Quantized:
        bands = [(_to_int4 if narrow else _to_int8)(band.float()) for band in read(tensor, place, None).split(BAND)]
        return Quantized(*(torch.cat(parts).cpu().numpy() for parts in zip(*bands, strict=True)))

    return QuantizedTensor.lazy(tensor.shape, Scheme("int4", _INT4_GROUP) if narrow else Scheme("int8"), read_stored)


def _to_int8(weight: Tensor) -> tuple[Tensor, ...]:
    scales = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return (weight / scales).round().to(torch.int8), scales


def _to_int4(weight: Tensor) -> tuple[Tensor, ...]:
    """Each group takes the grid that fits it best."""
    groups = pad(weight, (0, -weight.shape[1] % _INT4_GROUP)).unflatten(1, (-1, _INT4_GROUP))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []
    for span in _INT4_SPANS:
        scales = (span * (high - low) / 15).clamp(min=1e-30)
        zeros = (-0.5 - (low + high) / 2 / scales).round().clamp(-8, 7)
        codes = ((groups / scales).round() + zeros).clamp(-8, 7)
        fit = [((codes - zeros) * scales - groups).square().sum(2, keepdim=True), codes, scales, zeros]
        best = [torch.where(fit[0] < best[0], new, old) for new, old in zip(fit, best, strict=True)] if best else fit
    _, codes, scales, zeros = (part.flatten(1) for part in best)
    return codes[:, : weight.shape[1]].to(torch.int8), scales, zeros.to(torch.int8)
