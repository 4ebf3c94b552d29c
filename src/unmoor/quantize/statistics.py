"""Covariances of inputs and gradients, which calibration sees only a sample of."""

from torch import Tensor

# Added to the diagonal: a share of its mean, and a share of each entry. Gradients are the noisier estimate.
INPUT_DAMPING = (0.02, 0.05)
OUTPUT_DAMPING = (0.001, 0.6)


def damped(covariance: Tensor, damping: tuple[float, float]) -> Tensor:
    """Makes a covariance safely invertible, in place. With no data it becomes the identity."""
    diagonal = covariance.diagonal()
    diagonal += damping[0] * (float(diagonal.mean()) or 1) + damping[1] * diagonal
    return covariance


def weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """Rows whose products count `weights` times."""
    return rows * weights.sqrt()[:, None].to(rows.dtype)
