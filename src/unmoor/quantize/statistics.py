"""Covariances of inputs and gradients, which calibration sees only a sample of."""

from torch import Tensor

# Added to the diagonal: a share of its mean, and a share of each entry. Gradients are the noisier estimate.
INPUT_DAMPING = (0.02, 0.05)
OUTPUT_DAMPING = (0.001, 0.6)
_TOKENS_PER_COLUMN = 4  # at which the inputs' correlations are halved


def input_damping(columns: int, tokens: int) -> tuple[float, float]:
    """The fewer tokens there are for each column, the more of their correlations are chance, or the text's topic."""
    return INPUT_DAMPING[0], max(INPUT_DAMPING[1], _TOKENS_PER_COLUMN * columns / max(tokens, 1))


def damped(covariance: Tensor, damping: tuple[float, float]) -> Tensor:
    """Makes a covariance safely invertible, in place. With no data it becomes the identity."""
    diagonal = covariance.diagonal()
    diagonal += damping[0] * (float(diagonal.mean()) or 1) + damping[1] * diagonal
    return covariance


def weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """Rows whose products count `weights` times."""
    return rows * weights.sqrt()[:, None].to(rows.dtype)
