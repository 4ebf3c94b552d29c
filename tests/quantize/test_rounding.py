import pytest
import torch

from unmoor.backends.torch.grids import LIMITS, Grid
from unmoor.errors import UnmoorError
from unmoor.quantize.rounding import column_order, round_matrix, upper_factor
from unmoor.quantize.statistics import INPUT_DAMPING, damped

GRIDS = [
    Grid("int4", 32, torch.bfloat16, tries=8, zero_points=True),
    Grid("int4", 32, torch.bfloat16, tries=8),
    Grid("int4", 64, torch.float16),
    Grid("int4", None, torch.float32),
    Grid("int8", None, torch.bfloat16),
    Grid("fp8", None, torch.bfloat16),
]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(size, seed):
    mixing = normal(size, size // 4, seed=seed)
    return mixing @ mixing.T / size + 0.02 * torch.eye(size)


def rounded(weight, grid, inputs, outputs=None):
    order = column_order(inputs.diagonal(), grid.group)
    return round_matrix(weight, grid, order, upper_factor(inputs, order), outputs)


def cost(errors, inputs, outputs):
    return float((outputs @ errors @ inputs * errors).sum())


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_each_side_of_the_feedback_lowers_the_cost(grid):
    weight, inputs, outputs = normal(96, 128), correlated(128, 1), correlated(96, 2)
    plain = grid.nearest(weight)
    columns, both = (rounded(weight, grid, inputs, side).expand() for side in (None, outputs))
    costs = [cost(result - weight, inputs, outputs) for result in (plain, columns, both)]
    assert costs[1] < 0.6 * costs[0]
    assert costs[2] < 0.6 * costs[1]


@pytest.mark.parametrize("grid", GRIDS[2:], ids=str)
def test_with_uncorrelated_inputs_it_is_plain_rounding(grid):
    weight = normal(40, 128)
    result = rounded(weight, grid, torch.diag(normal(128).exp())).expand()
    assert (result != grid.nearest(weight)).float().mean() < 0.001


def test_a_covariance_of_repetitive_text_summed_in_bfloat16_has_a_factor():
    same = normal(1, 2048).sign() * (1 + normal(1, 2048, seed=1).sigmoid() / 4)
    covariance = damped((same.bfloat16().T @ same.bfloat16()).float(), INPUT_DAMPING)
    assert torch.linalg.cholesky_ex(covariance).info
    factor = upper_factor(covariance, torch.arange(2048))
    torch.testing.assert_close(factor[0] @ factor[1:].T, covariance[0, 1:])
    with pytest.raises(UnmoorError, match="overflow"):
        upper_factor(torch.eye(4) * torch.inf, torch.arange(4))


def test_more_tries_lower_the_error():
    weight = normal(64, 128)
    few, many = (rounded(weight, Grid("int4", 32, torch.bfloat16, tries, True), torch.eye(128)) for tries in (1, 24))
    assert (many.expand() - weight).square().sum() < 0.85 * (few.expand() - weight).square().sum()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_awkward_rows_give_codes_and_scales_that_a_file_can_hold(grid):
    weight = normal(5, 128)
    weight[0], weight[1], weight[2], weight[3, 7] = 0, 3, weight[2].abs() * 1e-12, 1e3
    result = rounded(weight, grid, correlated(128, 1), correlated(8, 2)[:5, :5])
    lowest, highest = LIMITS[grid.element]
    stored = torch.float8_e4m3fn if grid.element == "fp8" else torch.int8
    for part in (result.codes, result.zeros):
        assert lowest <= part.min() <= part.max() <= highest
        assert torch.equal(part.to(stored).float(), part)
    assert torch.equal(result.scales.to(grid.dtype).float(), result.scales)
    assert result.scales.min() > 0
