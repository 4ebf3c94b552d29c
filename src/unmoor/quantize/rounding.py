"""Rounds a matrix so that its errors cancel where they matter.

An error `D` costs about `trace(D.T @ G @ D @ H)`, where `H` is the covariance of the layer's inputs and `G` that of
the loss's gradients at its outputs. Each column is rounded after taking up the errors of the columns before it, through
a factor of `H` (as in GPTQ), and each band of rows does the same through a factor of `G` (as in YAQA).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unmoor.backends.torch.grids import Grid
from unmoor.errors import CheckpointError

BANDS = 8
RUN = 64  # columns rounded between two matrix products, where no group sets their number


@dataclass(frozen=True)
class Rounded:
    """Each value is `(code - zero) * scale`."""

    codes: Tensor  # [out, in]
    scales: Tensor  # [out, groups]
    zeros: Tensor

    def expand(self) -> Tensor:
        codes = self.codes.reshape(*self.scales.shape, -1)
        return (codes - self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)

    def rows(self, index: Tensor | slice) -> "Rounded":
        return Rounded(self.codes[index], self.scales[index], self.zeros[index])


def upper_factor(covariance: Tensor, order: Tensor) -> Tensor:
    """The upper triangular `R` for which `R @ R.T` is the covariance in this order.

    Sums made in bfloat16 over repetitive text can fall short of positive definite. Their diagonal is then raised.
    """
    backwards = order.flip(0)
    for growth in (1, 1.1, 1.5, 5):
        factor = covariance[backwards[:, None], backwards]
        factor.diagonal().mul_(growth)
        factor, failed = torch.linalg.cholesky_ex(factor)
        if not failed and factor.diagonal().isfinite().all():
            return torch.flip(factor, (0, 1))
    raise CheckpointError("The model's values overflow on the calibration text. Check that it can generate text.")


def column_order(importance: Tensor, group: int | None) -> Tensor:
    """Important columns go first, while most others can still make up for them. A group's columns stay together."""
    ranked, within = importance.view(-1, group or len(importance)).sort(descending=True, stable=True)
    groups = ranked.mean(1).argsort(descending=True, stable=True)
    return (within[groups] + groups[:, None] * within.shape[1]).flatten()


def round_matrix(weight: Tensor, grid: Grid, order: Tensor, factor: Tensor, outputs: Tensor | None = None) -> Rounded:
    """`factor` is the `upper_factor` of `H` in `order`, a `column_order`. `outputs` is `G`."""
    costs = factor.diagonal().square()
    feedback = factor / factor.diagonal()
    groups = weight.shape[1] // (grid.group or weight.shape[1])
    result = Rounded(torch.empty_like(weight), *weight.new_empty(2, len(weight), groups))
    group_order = order[:: weight.shape[1] // groups] // (weight.shape[1] // groups)
    errors = weight.new_empty(weight.shape[1], len(weight))
    done = 0
    for rows, carry in _bands(weight, outputs):
        columns = weight[rows][:, order].T.contiguous()
        target = columns if carry is None else torch.addmm(columns, errors[:, :done], carry)
        codes, scales, zeros, left = _round_columns(target, grid, feedback, costs)
        torch.add(left, columns - target, out=errors[:, done : done + len(rows)])
        result.codes[rows[:, None], order] = codes.T
        result.scales[rows[:, None], group_order] = scales.T
        result.zeros[rows[:, None], group_order] = zeros.T
        done += len(rows)
    return result


def _bands(weight: Tensor, outputs: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each band's rows, and how much of each earlier row's error they take up."""
    if outputs is None:
        for rows in torch.arange(len(weight), device=weight.device).split(1024):
            yield rows, None
        return
    order = column_order(outputs.diagonal(), None)
    factor, done = upper_factor(outputs, order), 0
    for rows in order.chunk(BANDS):
        band = slice(done, done + len(rows))
        yield rows, torch.linalg.solve_triangular(factor[band, band], factor[:done, band], upper=True, left=False)
        done += len(rows)


def _round_columns(weight: Tensor, grid: Grid, feedback: Tensor, costs: Tensor) -> tuple[Tensor, ...]:
    """Takes `[in, rows]`, and gives codes, scales, zeros and errors in the same layout."""
    codes, errors = torch.empty_like(weight), torch.empty_like(weight)
    chosen = [] if grid.group else [tuple(part[0] for part in grid.candidates(weight))]
    for start in range(0, len(weight), grid.group or RUN):
        run = slice(start, start + (grid.group or RUN))
        target = torch.addmm(weight[run], feedback[:start, run].T, errors[:start])
        within = feedback[run, run]
        # Earlier errors are best spread over the whole run before its own rounding starts.
        target = weight[run] + torch.linalg.solve_triangular(within.T, target - weight[run], upper=False)
        scales, zeros = grid.candidates(target) if grid.group else (part[None] for part in chosen[0])
        levels, scale, zero = _best_run(target, scales, zeros, grid, within, costs[run])
        codes[run], errors[run] = levels + zero, weight[run] - levels * scale
        if grid.group:
            chosen.append((scale, zero))
    return codes, *(torch.stack(parts) for parts in zip(*chosen, strict=True)), errors


def _best_run(
    target: Tensor, scales: Tensor, zeros: Tensor, grid: Grid, feedback: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds a run of columns on every candidate grid, feedback included, and keeps each row's cheapest."""
    snap = grid.snapper(zeros.flatten())
    # In units of each scale: what each column would aim at if all those before it were rounded to zero.
    aims = ((feedback.T @ target)[:, None] / scales).flatten(1)
    levels = torch.empty_like(aims)
    before = levels.T
    for column, (aim, level, taken) in enumerate(zip(aims, levels, feedback.T.contiguous(), strict=True)):
        snap(aim.addmv_(before[:, :column], taken[:column], alpha=-1), level)
    best = ((costs @ aims.sub_(levels).square_()).view_as(scales) * scales.square()).argmin(0)
    rows = torch.arange(len(best), device=best.device)
    return levels.view(-1, *scales.shape)[:, best, rows], scales[best, rows], zeros[best, rows]
