"""Rules that move range from a layer's inputs to its weights. Each gives the factors for the weights' columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from unmoor.backends.torch.grids import Grid

Pool = Callable[[Tensor], Tensor]

BALANCE = 0.125  # theory says a quarter, but feedback from a coarsely rounded column widens the others' ranges
AWQ_ROWS = 512  # enough to rank the exponents
LARGEST_FACTOR = 2.0**7


def smoothquant(weight: Tensor, largest_inputs: Tensor, alpha: float, pool: Pool) -> Tensor:
    return _centred(_positive(pool(largest_inputs)) ** alpha / _positive(pool(weight.abs().amax(0))) ** (1 - alpha))


def balanced(weight: Tensor, costs: Tensor, pool: Pool) -> Tensor:
    """`costs` are what an error in each column costs after feedback."""
    return _centred((_positive(pool(costs)) / _positive(pool(weight.square().mean(0)))) ** BALANCE)


def awq(weight: Tensor, mean_inputs: Tensor, covariance: Tensor, grid: Grid, pool: Pool) -> Tensor:
    """Of the exponents 0, 0.1, ... 1, the one under which plain rounding changes the outputs least."""
    groups = weight.abs().unflatten(1, (-1, grid.group or weight.shape[1]))
    relative = _positive(pool((groups / groups.amax(2, keepdim=True).clamp(min=1e-30)).mean(0).flatten()))
    inputs, some = _positive(pool(mean_inputs)), weight[:: -(-len(weight) // AWQ_ROWS)]

    def cost(factors: Tensor) -> float:
        errors = grid.nearest(some * factors) / factors - some
        return float((errors @ covariance * errors).sum())

    return min((_centred(inputs ** (step / 10) / relative ** (1 - step / 10)) for step in range(11)), key=cost)


def _positive(statistic: Tensor) -> Tensor:
    """A channel that calibration never saw in use may still be used."""
    return statistic.clamp(min=1e-3 * (float(statistic.median()) or float(statistic.max()) or 1))


def _centred(factors: Tensor) -> Tensor:
    return torch.clamp(factors / factors.log().mean().exp(), 1 / LARGEST_FACTOR, LARGEST_FACTOR)
