"""Checks a device's kernels against the plain ones, on the model's own weights, before any request depends on them."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from unmoor.backends.protocol import Span
from unmoor.backends.torch.batch import Batch
from unmoor.backends.torch.functional import Lookup
from unmoor.backends.torch.matrix import Compressed
from unmoor.backends.torch.plain import Cache, Kernels
from unmoor.errors import UnmoorError
from unmoor.model.graph import Activate, Attention
from unmoor.model.spec import Spec

TRIAL_TOKENS = 256  # of cache
# Of a row's length. Rounding to bfloat16 stays well below it, and so does a value that FP8 rounds the other way.
_KERNEL_TOLERANCE = 0.05
STEP_TOLERANCE = 0.3  # ranks may add in another order when recorded, and rounded inputs magnify that


def trial_steps(spec: Spec, block_size: int) -> list[list[Span]]:
    """A step for each size of the kernels' tiles: two prompts, more of one, and two decode steps."""
    blocks = range(TRIAL_TOKENS // block_size)[::-1]
    long, short = blocks[len(blocks) // 4 :], blocks[: len(blocks) // 4]

    def span(start: int, stop: int, held: range) -> Span:
        start, stop = min(start, spec.context_length - 1) if spec.causal else 0, min(stop, spec.context_length)
        return Span([(position * 7919 + held[0]) % spec.vocab_size for position in range(start, stop)], start, held, 1)

    prompts = [span(0, 90, long), span(0, 5, short)]
    if not spec.causal:
        return [prompts, [span(0, 40, long)], [span(0, 12, long)], [span(0, 3, long)]]
    return [prompts, [span(90, 130, long)], [span(130, 142, long)], [span(142, 144, long), span(5, 6, short)]]


def compare(what: str, got: Tensor, wanted: Tensor, tolerance: float = _KERNEL_TOLERANCE) -> None:
    got, wanted = got.flatten(1).float(), wanted.flatten(1).float()
    lengths = wanted.norm(dim=1)
    close = (got - wanted).norm(dim=1) <= tolerance * lengths + 1e-6
    if not (close | ~lengths.isfinite()).all():
        raise UnmoorError(
            f"On {got.device}, {what} does not match plain PyTorch, so the model's answers would be wrong. "
            "Use --device cpu, and please report this with the GPU's name and the versions of torch and triton."
        )


class CheckedKernels(Kernels):
    """Runs the plain kernel too, the first time that a kernel meets a new shape."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._seen: set[Hashable] = set()

    def norm(
        self, spec: Spec, lookup: Lookup, name: str, x: Tensor, addend: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        got = self._kernels.norm(spec, lookup, name, x, addend, dtype)
        if self._is_new("norm", x.shape, x.dtype, addend is None, dtype):
            for part, wanted in zip(got, super().norm(spec, lookup, name, x, addend, dtype), strict=True):
                compare("the norm kernel", part, wanted)
        return got

    def activate(self, op: Activate, x: Tensor) -> Tensor:
        return self._check("activate", (op.function, x.shape), op, x)

    def store(self, spec: Spec, lookup: Lookup, op: Attention, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        queries = self._kernels.store(spec, lookup, op, x, batch, cache)
        if self._is_new("store", batch.shape):
            got = (queries, *cache.read(batch.slots))
            wanted = (super().store(spec, lookup, op, x, batch, cache), *cache.read(batch.slots))
            for pair in zip(got, wanted, strict=True):
                compare("the rotary and cache kernel", *pair)
        return queries

    def attend(self, spec: Spec, op: Attention, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return self._check("attend", (batch.shape, op.window), spec, op, q, batch, cache)

    def row_scales(self, x: Tensor, element: str) -> Tensor:
        return self._check("row_scales", (x.shape, element), x, element)

    def multiply(
        self, weight: Compressed, bias: Tensor | None, x: Tensor, input_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        scheme, rounding = weight.scheme, weight.scheme.inputs
        form = scheme.element, weight.scales_per_slab, rounding and (rounding.element, rounding.scale is None)
        key = form, weight.codes.shape, weight.zeros is None, bias is None, len(x).bit_length()
        return self._check("multiply", key, weight, bias, x, input_scales, dtype)

    def _check(self, kernel: str, key: Hashable, *arguments: Any) -> Tensor:
        got: Tensor = getattr(self._kernels, kernel)(*arguments)
        if self._is_new(kernel, key):
            compare(f"the {kernel} kernel", got, getattr(super(), kernel)(*arguments))
        return got

    def _is_new(self, *key: Hashable) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known
