"""Quantizes one block, op by op, while the original and the quantized model run side by side.

Each op is fed what the quantized ops before it really produce, and aims at what the original produces, so that it
makes up for part of their error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from unmoor.backends.cpu.machine import trim_heap
from unmoor.backends.torch.grids import LIMITS, Grid
from unmoor.model.graph import HIDDEN, Linear, Mixture, Op
from unmoor.model.quantization import Scheme
from unmoor.quantize import smoothing
from unmoor.quantize.folds import Fold, apply_fold, find_fold, storable_factors
from unmoor.quantize.layout import is_expert, is_rounded
from unmoor.quantize.rounding import Rounded, column_order, round_matrix, upper_factor
from unmoor.quantize.runner import Batch, Matrix, Runner
from unmoor.quantize.schemes import has_zero_points
from unmoor.quantize.settings import ALGORITHMS, Recipe
from unmoor.quantize.statistics import damped, input_damping, weighted

TRIES, FAST_TRIES = 24, 8  # grids for each group
FIRST_TOKEN_WEIGHT = 30.0  # most heads attend to a sample's first token, so its errors reach all the others


@dataclass(frozen=True)
class Job:
    """What all the blocks of a run share."""

    recipe: Recipe
    schemes: Mapping[Linear, Scheme]
    dtype: torch.dtype  # of the scales and vectors that are written
    holds_smoothing: bool  # the format can scale a layer's inputs where no fold can

    def smooths(self, op: Linear, fold: Fold | None) -> bool:
        """Without a fold it costs time, which `int4` gains too little from. No format has it for experts."""
        rule = ALGORITHMS[self.recipe.algorithm or ""].smoothing
        return rule is not None and bool(fold or (self.holds_smoothing and rule != "balanced" and not is_expert(op)))

    def grid(self, op: Linear) -> Grid:
        scheme = self.schemes[op]
        searched = self.recipe.algorithm == scheme.element == "int4"
        tries = (FAST_TRIES if self.recipe.fast else TRIES) if searched else 0
        return Grid(scheme.element, scheme.group, self.dtype, tries, has_zero_points(self.recipe, op, scheme))


@dataclass
class Result:
    """A block's new tensors, by layer and by tensor name."""

    layers: dict[str, Rounded] = field(default_factory=dict)
    input_scales: dict[str, float] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    cache_scales: tuple[float, float] | None = None


@dataclass(frozen=True)
class Pair:
    """The same tokens in both models."""

    original: Batch
    quantized: Batch
    shares: Tensor | None = None  # within an expert, each token's share


class Inputs:
    """Sums over the tokens that reach an op."""

    def __init__(self, op: Linear, weight: Tensor) -> None:
        rows, columns = weight.shape
        self.op, self.weight, self.tokens = op, weight, 0
        self.total_weight = 0.0  # of the tokens
        self.largest = torch.zeros(2, columns, device=weight.device)  # in two halves of the text
        self.magnitudes = torch.zeros(columns, device=weight.device)
        self.covariance = torch.zeros(columns, columns, device=weight.device)
        # The inputs' products with the drift, for two halves of the text. Drift at the inputs is cheaper to sum.
        self.drift = torch.zeros(2, columns, rows if op.add else columns, device=weight.device)

    def add(self, pair: Pair, weights: Tensor) -> None:
        wanted, got = pair.original.values, pair.quantized.values
        magnitudes = wanted[self.op.x].abs()
        for largest, half in zip(self.largest, magnitudes.chunk(2), strict=False):  # a lone token has one half
            torch.maximum(largest, half.amax(0), out=largest)
        self.magnitudes += magnitudes.mean(0).float() * len(magnitudes)
        drift = (wanted[self.op.x] - got[self.op.x]).to(self.weight.dtype)
        if self.op.add:
            drift = drift @ self.weight.T + (wanted[self.op.out] - got[self.op.out]).to(drift.dtype)
        x, drift = weighted(got[self.op.x].to(drift.dtype), weights), weighted(drift, weights)
        self.covariance += x.T @ x
        self.tokens += len(x)
        self.total_weight += float(weights.sum())
        for total, x_half, drift_half in zip(self.drift, x.tensor_split(2), drift.tensor_split(2), strict=True):
            total += x_half.T @ drift_half

    def correction(self, order: Tensor, factor: Tensor) -> Tensor:
        """The change of weights that best predicts the drift, as far as the two halves of the text agree on it."""
        first, second = (torch.linalg.solve_triangular(factor, half[order], upper=True) for half in self.drift)
        if not self.op.add:
            first, second = ((half.to(self.weight.dtype) @ self.weight.T).float() for half in (first, second))
        both = first + second
        agreement = 4 * torch.linalg.vecdot(first, second) / torch.linalg.vecdot(both, both).clamp(min=1e-30)
        both *= agreement.clamp(min=0)[:, None]
        change: Tensor = torch.linalg.solve_triangular(factor.T, both, upper=False)
        return change[order.argsort()].T


class BlockQuantizer:
    """Both models run as if nothing were folded. The folds change only what is stored."""

    def __init__(self, job: Job, runner: Runner, sensitivity: Mapping[str, Mapping[str, Any]]) -> None:
        self.job, self.algorithm, self.sensitivity = job, ALGORITHMS[job.recipe.algorithm or ""], sensitivity
        self.original, self.quantized = runner.fresh(), runner.fresh()
        self.result = Result()
        self._value_factors: Tensor | float = 1.0

    def quantize(self, block: Sequence[Op], pairs: Sequence[Pair]) -> Result:
        """Also takes both models' batches through the block."""
        cached: list[Tensor] = []
        if self.job.recipe.kv_cache:
            self.original.on_cache = lambda *both: cached.append(torch.stack([x.abs().amax(0).float() for x in both]))
        self._walk(block, pairs)
        for pair in pairs:
            self.original.finish(block, pair.original)
            self.quantized.finish(block, pair.quantized)
        trim_heap()
        if cached:
            keys, values = torch.stack(cached).amax(0).flatten(1)
            self.result.cache_scales = self._scale(keys, "fp8"), self._scale(values / self._value_factors, "fp8")
        return self.result

    def _walk(self, block: Sequence[Op], pairs: Sequence[Pair]) -> None:
        for index, op in enumerate(block):
            if isinstance(op, Linear) and is_rounded(op):
                self._round(op, self._gather(block, index, pairs), find_fold(block, index))
                trim_heap()
            elif isinstance(op, Mixture):
                for pair in pairs:
                    self._advance(block, pair, index)
                routes = zip(*(self.quantized.routes(pair.quantized.values[op.scores]) for pair in pairs), strict=True)
                for expert, picks in zip(op.experts, routes, strict=True):
                    self._walk(expert, [_routed(op, pair, *pick) for pair, pick in zip(pairs, picks, strict=True)])

    def _advance(self, block: Sequence[Op], pair: Pair, index: int) -> None:
        self.original.advance(block, pair.original, index)
        self.quantized.advance(block, pair.quantized, index)

    def _gather(self, block: Sequence[Op], index: int, pairs: Sequence[Pair]) -> Inputs:
        op = block[index]
        assert isinstance(op, Linear)
        inputs = Inputs(op, self.original.matrix(op).weight)
        for pair in pairs:
            self._advance(block, pair, index)
            if len(pair.original.values[op.x]):
                inputs.add(pair, self._token_weights(op, pair))
            if op.add:  # which frees the widest of the original's values early
                self.original.advance(block, pair.original, index + 1)
        trim_heap()
        return inputs

    def _token_weights(self, op: Linear, pair: Pair) -> Tensor:
        if pair.shares is not None:
            return pair.shares.square()
        # Norms divide a token's errors by the size of its residual, and a few tokens' residuals are enormous.
        sizes = pair.original.values[HIDDEN].square().mean(1)
        if op.add:
            return 1 / (sizes / sizes.median().clamp(min=1e-30)).clamp(min=1).sqrt()
        return torch.where(pair.original.positions() == 0, FIRST_TOKEN_WEIGHT, 1.0).to(sizes.device)

    def _round(self, op: Linear, inputs: Inputs, fold: Fold | None) -> None:
        grid = self.job.grid(op)
        damping = input_damping(len(inputs.covariance), inputs.tokens)
        order = column_order(damped(inputs.covariance, damping).diagonal(), grid.group)
        factor = upper_factor(inputs.covariance, order)
        weight = self.original.weight(op).float()
        weight += inputs.correction(order, factor)

        factors, largest_inputs = None, inputs.largest.amax(0)
        if self.job.smooths(op, fold):
            if self.algorithm.smoothing == "smoothquant":
                largest_inputs = smoothing.with_headroom(inputs.largest, weight)
            costs = factor.diagonal().square()[order.argsort()]
            factors = self._smoothing(inputs, largest_inputs, weight, costs, grid, fold)
        del inputs.covariance, inputs.drift
        if factors is not None:
            weight *= factors
            factor /= factors[order, None]
            largest_inputs = largest_inputs / factors
        if self.algorithm.scales == "tensor":
            grid = replace(grid, largest=float(weight.abs().max()))
        outputs = self.sensitivity[op.names[0]]["outputs"] if self.sensitivity else None
        rounded = round_matrix(weight, grid, order, factor, None if outputs is None else outputs.to(weight))
        del weight, factor

        rounding = self.job.schemes[op].inputs
        if rounding and not self.algorithm.dynamic:
            scale = self._scale(largest_inputs, rounding.element, self.job.recipe.input_floor)
            rounding = replace(rounding, scale=scale)
            self.result.input_scales |= dict.fromkeys(op.names, scale)
        expanded = rounded.expand()
        if rounding is None and factors is not None:
            self.quantized.matrices[op] = Matrix(expanded.div_(factors).to(self.quantized.dtype))
        else:
            inverse = None if factors is None else 1 / factors
            self.quantized.matrices[op] = Matrix(expanded.to(self.quantized.dtype), inverse, rounding)
        self._keep(op, rounded, factors, fold)

    def _smoothing(
        self, inputs: Inputs, largest_inputs: Tensor, weight: Tensor, costs: Tensor, grid: Grid, fold: Fold | None
    ) -> Tensor:
        def pool(statistic: Tensor) -> Tensor:
            return fold.pool(statistic, self.original.graph.spec) if fold else statistic

        if self.algorithm.smoothing == "smoothquant":
            alpha = self.job.recipe.smoothing_alpha
            factors = smoothing.smoothquant(weight, largest_inputs, costs / (inputs.total_weight or 1), alpha, pool)
        elif self.algorithm.smoothing == "awq":
            factors = smoothing.awq(weight, inputs.magnitudes, inputs.covariance, grid, pool)
        else:
            factors = smoothing.balanced(weight, costs, pool)
        if fold is None:
            return 1 / (1 / factors).to(self.job.dtype).float()
        return storable_factors(fold, factors, self.original, self.job.dtype)

    def _keep(self, op: Linear, rounded: Rounded, factors: Tensor | None, fold: Fold | None) -> None:
        graph, start = self.original.graph, 0
        for name in op.names:
            rows = graph.weights[f"{name}.weight"].shape[0]
            self.result.layers[name] = rounded.rows(slice(start, start := start + rows))
        if factors is None:
            return
        if fold is None:
            self.result.vectors |= {f"{name}.smoothing": 1 / factors for name in op.names}
            return
        apply_fold(fold, factors, self.original, self.result.layers, self.result.vectors)
        if fold.is_values:
            self._value_factors = fold.per_output(factors, graph.spec)

    def _scale(self, largest: Tensor, element: str, floor: float = 0.0) -> float:
        """With nothing seen, as in an expert that no token picked, the scale is 1."""
        return float((largest.max() / LIMITS[element][1]).clamp(min=floor).to(self.job.dtype)) or 1.0


def _routed(op: Mixture, pair: Pair, tokens: Tensor, shares: Tensor) -> Pair:
    original, quantized = (Batch([], {op.x: batch.values[op.x][tokens]}) for batch in (pair.original, pair.quantized))
    return Pair(original, quantized, shares)
