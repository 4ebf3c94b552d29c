"""Rules that move range from a layer's inputs to its weights. Each gives the factors for the weights' columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from unmoor.backends.torch.grids import Grid

Pool = Callable[[Tensor], Tensor]

BALANCE = 0.125  # theory says a quarter, but feedback from a coarsely rounded column widens the others' ranges
AWQ_ROWS = 512  # enough to rank the exponents
LARGEST_FACTOR = 2.0**7
HEADROOM_QUANTILE = 0.99
CEILINGS = [2 ** (-step / 2) for step in range(13)]  # as shares of the largest input after plain SmoothQuant


def with_headroom(largest_inputs: Tensor, weight: Tensor) -> Tensor:
    """How large each input may get on other text, from its largest in two halves of this one, `[2, columns]`.

    Smoothing leaves a quiet channel little room, and other text often wakes one. So every channel gets the margin by
    which the halves differ in the least steady ones, measured by its effect on the outputs.
    """
    effects = _positive(torch.linalg.vector_norm(weight, dim=0))
    effects = effects.maximum(effects.median() / 16)  # or a pruned column's margin would set the step for all
    surprises = (largest_inputs[0] - largest_inputs[1]).abs() * effects
    return largest_inputs.amax(0) + surprises.quantile(HEADROOM_QUANTILE) / effects


def smoothquant(weight: Tensor, largest_inputs: Tensor, costs: Tensor, alpha: float, pool: Pool) -> Tensor:
    """SmoothQuant's factors, raised for the channels that would still stand out.

    The largest input sets the step for all the others. Channels above a ceiling are brought down to it, and the
    ceiling is the one at which the errors of rounding the inputs and the weights add up to least. `costs` are what
    an error in each column costs for a token.
    """
    largest, sizes = _positive(pool(largest_inputs)), weight.abs()
    plain = largest**alpha / _positive(pool(sizes.amax(0))) ** (1 - alpha)
    energies, top = weight.square().sum(0), (largest / plain).max()

    def cost(factors: Tensor) -> float:
        of_inputs = (largest / factors).max().square() * (energies @ factors.square())
        of_weights = (sizes * factors).amax(1).square().sum() * (costs @ factors**-2)
        return float(of_inputs + of_weights)

    return min((_centred(plain.maximum(largest / (top * ceiling))) for ceiling in CEILINGS), key=cost)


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
