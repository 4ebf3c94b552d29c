"""The memory of the KV cache."""

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.target import BYTE_CACHE, ROTATION, SIZES, Format, Target, padded
from unmoor.model.spec import Spec


def _depth(spec: Spec, target: Target, form: Format) -> int:
    return padded(spec.head_size, ROTATION if form == BYTE_CACHE else target.panel)


def token_bytes(spec: Spec, target: Target, form: Format) -> int:
    """An encoder never looks back at a layer's keys and values, so its layers share one layer's room."""
    layers = spec.layers if spec.causal else 1
    return layers * spec.kv_heads * 2 * form.column_bytes(_depth(spec, target, form))


class Cache:
    def __init__(self, spec: Spec, target: Target, form: Format, block_count: int) -> None:
        self.form, self.depth, self.block_count = form, _depth(spec, target, form), block_count
        self.touched = 0  # blocks are first used in order
        block_bytes = target.panel * token_bytes(spec, target, form)
        self.block_stride = block_bytes // SIZES[form.weights]
        layers = spec.layers if spec.causal else 1
        self.head_stride = self.block_stride // (layers * spec.kv_heads)
        self._blocks = Arena().zeros((block_count, layers, block_bytes // layers), np.uint8)

    @property
    def untouched_bytes(self) -> int:
        return self._blocks[self.touched :].nbytes

    def layer(self, layer: int) -> NDArray[np.uint8]:
        return self._blocks[:, layer % self._blocks.shape[1]]
