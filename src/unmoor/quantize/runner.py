"""Runs a graph over whole samples in PyTorch, holding the weights of one block at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from unmoor.backends.torch import functional
from unmoor.backends.torch.arrays import from_numpy
from unmoor.errors import CheckpointError
from unmoor.model.graph import HIDDEN, Activate, Attention, Embed, Graph, Linear, Mixture, Norm, Op
from unmoor.model.quantization import Rounding
from unmoor.model.weights import input_treatment
from unmoor.quantize.layout import blocks, ending, inputs_of
from unmoor.quantize.samples import Samples

BATCH_TOKENS = 2048


@dataclass
class Batch:
    """Samples end to end, with no padding, part of the way through a block."""

    lengths: list[int]
    values: dict[str, Tensor]
    done: int = 0  # how many of the block's ops have run

    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths])


@dataclass(frozen=True)
class Matrix:
    """All the layers of a Linear op."""

    weight: Tensor
    smoothing: Tensor | None = None
    inputs: Rounding | None = None


@dataclass
class Runner:
    graph: Graph
    device: torch.device
    dtype: torch.dtype  # of matrix products; the residual stream stays in float32
    on_linear: Callable[[Linear, Tensor, Tensor], None] | None = None  # sees inputs and outputs
    on_cache: Callable[[Tensor, Tensor], None] | None = None  # sees keys and values
    matrices: dict[Linear, Matrix] = field(default_factory=dict)

    def fresh(self) -> "Runner":
        """A runner that has read nothing yet."""
        return Runner(self.graph, self.device, self.dtype)

    def read(self, name: str) -> Tensor:
        tensor = from_numpy(self.graph.weights[name].read()).to(self.device)
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise CheckpointError(f"Tensor {name} holds values that are not finite, so it cannot be quantized.")
        return tensor

    def lookup(self, name: str) -> Tensor | None:
        return self.read(name) if name in self.graph.weights else None

    def weight(self, op: Linear) -> Tensor:
        return torch.cat([self.read(f"{name}.weight") for name in op.names])

    def matrix(self, op: Linear) -> Matrix:
        if op not in self.matrices:
            smoothing, inputs = input_treatment(self.graph.weights, op.names)
            factors = None if smoothing is None else from_numpy(smoothing).to(self.device)
            self.matrices[op] = Matrix(self.weight(op).to(self.dtype), factors, inputs)
        return self.matrices[op]

    def embed(self, samples: Samples, batch_size: int | None = None) -> list[Batch]:
        spec, lookup = self.graph.spec, functools.cache(self.lookup)
        size = batch_size or max(1, BATCH_TOKENS * len(samples) // sum(map(len, samples)))
        batches = []
        for start in range(0, len(samples), size):
            some = samples[start : start + size]
            batch = Batch([len(sample) for sample in some], {})
            ids = torch.tensor([token for sample in some for token in sample], device=self.device)
            hidden = functional.embed(spec, lookup, ids, batch.positions().to(self.device))
            batch.values[HIDDEN] = self._norm(hidden, "embedding_norm") if spec.embedding_norm else hidden
            batches.append(batch)
        return batches

    def logits(self, samples: Samples) -> Iterator[NDArray[Any]]:
        """Each sample's logits, from a pass through the whole model."""
        batches = self.embed(samples)
        for block in blocks(self.graph):
            self.fresh().finish_all(block, batches)
        runner = self.fresh()
        for hidden in (rows for batch in batches for rows in batch.values[HIDDEN].split(batch.lengths)):
            yield runner.finish(ending(self.graph), Batch([], {HIDDEN: hidden})).float().cpu().numpy()

    def advance(self, block: Sequence[Op], batch: Batch, stop: int) -> None:
        """Runs the ops before `stop` that have not run, and drops the values that no later op reads."""
        for op in block[batch.done : stop]:
            batch.values[op.out] = self._run(op, batch)
        batch.done = max(batch.done, stop)
        needed = {HIDDEN, block[-1].out, *(name for op in block[batch.done :] for name in inputs_of(op))}
        batch.values = {name: value for name, value in batch.values.items() if name in needed}

    def finish(self, block: Sequence[Op], batch: Batch) -> Tensor:
        """Runs the rest of a block, and leaves the batch ready for the next."""
        self.advance(block, batch, len(block))
        batch.done = 0
        return batch.values[block[-1].out]

    def finish_all(self, block: Sequence[Op], batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.finish(block, batch)

    def routes(self, scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each expert, the tokens that picked it and their shares."""
        experts = self.graph.spec.experts
        assert experts is not None
        shares, picks = functional.route(experts, scores)
        for expert in range(experts.count):
            tokens, ranks = torch.nonzero(picks == expert, as_tuple=True)
            yield tokens, shares[tokens, ranks]

    def _run(self, op: Op, batch: Batch) -> Tensor:
        assert not isinstance(op, Embed)
        x = batch.values[op.x]
        match op:
            case Norm():
                normed = self._norm(x, op.name)
                return normed if op.out == HIDDEN else normed.to(self.dtype)
            case Linear():
                y = self._linear(op, x)
                return batch.values[op.out] + y if op.add else y
            case Attention():
                return self._attend(op, x, batch)
            case Activate():
                return functional.activate(op, x)
            case Mixture():
                total = batch.values[op.out].clone()
                for expert, (tokens, shares) in zip(op.experts, self.routes(batch.values[op.scores]), strict=True):
                    total.index_add_(0, tokens, self.finish(expert, Batch([], {op.x: x[tokens]})) * shares[:, None])
                return total

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.norm(self.graph.spec, self.lookup, name, x)

    def _linear(self, op: Linear, x: Tensor) -> Tensor:
        matrix = self.matrix(op)
        if matrix.smoothing is not None:
            x = x * matrix.smoothing
        if matrix.inputs is not None:
            x = functional.rounded(x, matrix.inputs)
        y = x.to(self.dtype) @ matrix.weight.T
        start = 0
        for name in op.names:
            if (bias := self.lookup(f"{name}.bias")) is not None:
                y[:, start : start + len(bias)] += bias
            start += self.graph.weights[f"{name}.weight"].shape[0]
        if self.on_linear:
            self.on_linear(op, x, y)
        return y

    def _attend(self, op: Attention, x: Tensor, batch: Batch) -> Tensor:
        spec = self.graph.spec
        q, k, v = functional.split_heads(spec, self.lookup, op, x, batch.positions().to(self.device))
        if self.on_cache:
            self.on_cache(k, v)
        if spec.cache_scales:
            key_scale, value_scale = spec.cache_scales[op.layer]
            k, v = (
                functional.rounded(k, Rounding("fp8", key_scale)),
                functional.rounded(v, Rounding("fp8", value_scale)),
            )
        samples = zip(*(part.split(batch.lengths) for part in (q, k, v)), strict=True)
        return torch.cat([functional.attend(spec, op, *sample) for sample in samples])
