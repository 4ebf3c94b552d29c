"""NumPy arrays as torch tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """Shares the array's memory if it can. Unlike `torch.from_numpy`, it takes bfloat16, FP8 and mapped files."""
    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
