"""Lays a checkpoint's quantized weights out in panels, without changing one of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.target import FLOAT8, FLOAT8_GAIN, GROUP, SCALED_INT4, SCALED_INT8, Format, Target
from unmoor.model.weights import QuantizedTensor, Tensor

STORED_FORMATS = (FLOAT8, SCALED_INT8, SCALED_INT4)
_LONG_RUN = 64


def stored_format(tensors: Sequence[Tensor]) -> Format | None:
    """None if no kernel takes these layers as they are stored; they then have to be expanded."""
    scheme, *others = {tensor.scheme if isinstance(tensor, QuantizedTensor) else None for tensor in tensors}
    if scheme is None or others or scheme.byte_zeros:
        return None
    if scheme.element == "fp8":
        return None if scheme.group else FLOAT8
    if (scheme.group or 0) % GROUP:
        return None
    return SCALED_INT4 if scheme.element == "int4" else SCALED_INT8


def lay_out(
    target: Target, form: Format, tensors: Sequence[Tensor], order: NDArray[np.int64], depth: int
) -> tuple[NDArray[np.uint8], NDArray[np.float32], int]:
    """The panels, each output's scale, and how many inputs should share a scale. `tile.py` describes the layout."""
    quantized = cast(Sequence[QuantizedTensor], tensors)
    parts, group = [tensor.read_stored() for tensor in quantized], min(quantized[0].scheme.group or depth, depth)
    groups = -(-depth // group)

    def gather(arrays: list[NDArray[Any]], width: int) -> NDArray[Any]:
        """As `[panel, output, width]`, with zeros for padding."""
        joined = np.zeros((sum(map(len, arrays)) + 1, width), arrays[0].dtype)
        np.concatenate(arrays, out=joined[:-1, : arrays[0].shape[1]])
        return joined[order].reshape(-1, target.panel, width)

    codes = gather([part.codes.view(np.uint8) for part in parts], depth)
    scales = gather([part.scales for part in parts], groups)
    if form == FLOAT8:
        return codes.swapaxes(1, 2).reshape(len(codes), -1), scales.ravel() * FLOAT8_GAIN, 0

    zeros = gather([np.zeros(p.scales.shape, np.int8) if p.zeros is None else p.zeros for p in parts], groups)
    if form == SCALED_INT4:
        halves = ((codes + np.uint8(8)) & 15).view(np.uint32)
        words = halves[..., 0::2] | halves[..., 1::2] << 4
    else:
        assert not zeros.any(), "The scheme has to declare 8-bit zero points."
        words = (codes + np.uint8(target.byte_offset)).view(np.uint32)
    headers = scales.astype(np.float32).view(np.uint32) & ~np.uint32(15) | (zeros + 8).astype(np.uint32)
    run = GROUP if group % _LONG_RUN else _LONG_RUN
    lengths = np.zeros((len(codes), 1, target.panel), np.uint32)
    lengths[:, 0, :2] = group, run
    starts = np.arange(groups) * (group * words.shape[2] // depth)
    rows = np.insert(words.swapaxes(1, 2), starts, headers.swapaxes(1, 2), axis=1)
    panels = np.concatenate([lengths, rows], axis=1).reshape(len(codes), -1)
    return np.ascontiguousarray(panels).view(np.uint8), np.ones(len(order), np.float32), run
