"""The kernels in plain torch. They run the model on a CPU, and are what the Triton kernels must match."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmoor.backends.torch import functional
from unmoor.backends.torch.batch import Batch
from unmoor.backends.torch.functional import Lookup
from unmoor.backends.torch.matrix import Compressed
from unmoor.model.graph import Activate, Attention
from unmoor.model.spec import Spec


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values."""

    data: Tensor  # [2, slots, kv heads, head size]; uint8 if it holds FP8's bits
    scales: tuple[float, float] | None

    def write(self, slots: Tensor, parts: tuple[Tensor, Tensor]) -> None:
        for index, part in enumerate(parts):
            if self.scales:
                part = functional.snap(part / self.scales[index], "fp8").to(torch.float8_e4m3fn).view(torch.uint8)
            self.data[index, slots] = part.to(self.data.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """In float32."""
        held = self.data[:, slots]
        keys, values = (held.view(torch.float8_e4m3fn) if self.scales else held).float()
        return (keys * self.scales[0], values * self.scales[1]) if self.scales else (keys, values)


class Kernels:
    """None of them changes its inputs, but for `store`, which extends the cache."""

    def norm(
        self, spec: Spec, lookup: Lookup, name: str, x: Tensor, addend: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """`x + addend`, and its norm."""
        total = x if addend is None else x + addend
        return total, functional.norm(spec, lookup, name, total).to(dtype)

    def activate(self, op: Activate, x: Tensor) -> Tensor:
        return functional.activate(op, x.float()).to(x.dtype)

    def store(self, spec: Spec, lookup: Lookup, op: Attention, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Norms and turns queries and keys, caches keys and values, and gives the queries."""
        q, k, v = functional.split_heads(spec, lookup, op, x.float(), batch.positions)
        cache.write(batch.slots, (k, v))
        return q.to(x.dtype)

    def attend(self, spec: Spec, op: Attention, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        result, size, done = q.new_empty(len(q), spec.heads * spec.head_size), batch.block_size, 0
        for row, _, position, table, length in batch.tiles.tolist():
            if row < done:  # a span's first tile stands for all of it
                continue
            seen, done = torch.arange(length, device=q.device), row + length - position
            keys, values = cache.read(batch.tables[table + seen // size] * size + seen % size)
            result[row:done] = functional.attend(spec, op, q[row:done].float(), keys, values)
        return result

    def row_scales(self, x: Tensor, element: str) -> Tensor:
        return functional.row_scales(x, element)

    def multiply(
        self, weight: Compressed, bias: Tensor | None, x: Tensor, input_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`input_scales`, `[tokens, 1]`, are given if the scheme rounds its inputs."""
        x = x.float()
        if weight.scheme.inputs and input_scales is not None:
            x = functional.snap(x / input_scales, weight.scheme.inputs.element) * input_scales
        y = torch.cat([x @ band.T for band in weight.bands()], 1)
        return (y if bias is None else y + bias).to(dtype)
