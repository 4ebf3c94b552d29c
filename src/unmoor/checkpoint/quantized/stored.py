"""Taking quantized layers out of a file's tensors. Kernels trust what passes the checks here."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from unmoor.choices import FLOAT_TYPES
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor

CODE_TYPES: dict[str, np.dtype[Any]] = {
    "int4": np.dtype(np.int8),
    "int8": np.dtype(np.int8),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
}
CacheScales = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Module:
    """The tensors of one layer. Taking one removes it from `tensors`, so that what nobody takes can be refused."""

    name: str
    tensors: dict[str, Tensor]

    def __contains__(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.tensors

    def peek(self, key: str) -> Tensor:
        if key not in self:
            raise CheckpointError(f"The weights lack {self.name}.{key}, which the model in config.json needs.")
        return self.tensors[f"{self.name}.{key}"]

    def matrix_shape(self, key: str) -> tuple[int, int]:
        if len(shape := self.peek(key).shape) != 2 or 0 in shape:
            raise CheckpointError(f"Tensor {self.name}.{key} has shape {shape}, and is no matrix.")
        return shape[0], shape[1]

    def take(self, key: str, shape: tuple[int, ...], dtypes: Collection[str] = FLOAT_TYPES) -> Tensor:
        """Writers disagree on axes of length one, so those are added or dropped to fit `shape`."""
        name, tensor = f"{self.name}.{key}", self.peek(key)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(f"Tensor {name} has shape {tensor.shape}, but config.json implies {shape}.")
        if tensor.dtype.name not in dtypes:
            raise CheckpointError(f"Tensor {name} is {tensor.dtype.name}, but config.json implies {min(dtypes)}.")
        del self.tensors[name]
        return Tensor(shape, tensor.dtype, lambda: tensor.read().reshape(shape))

    def scale(self, key: str) -> float:
        if not 0 < (scale := float(self.take(key, ()).read())) < math.inf:
            raise CheckpointError(f"Tensor {self.name}.{key} is {scale}; a scale must be positive and finite.")
        return scale


def scalar(value: float, shape: tuple[int, ...]) -> Tensor:
    return Tensor.of(np.full(shape, value, np.float32))


def checked_matrix(
    name: str,
    shape: tuple[int, int],
    scheme: Scheme,
    read_codes: Callable[[], NDArray[Any]],
    read_scales: Callable[[], NDArray[Any]],
    read_zeros: Callable[[], NDArray[Any]] | None = None,
) -> QuantizedTensor:
    """Scales and zeros may be one for the whole matrix."""
    groups = (shape[0], math.ceil(shape[1] / (scheme.group or shape[1])))

    def read() -> Quantized:
        codes, scales = read_codes(), np.broadcast_to(read_scales(), groups).astype(np.float32, order="C")
        zeros = np.broadcast_to(read_zeros(), groups).astype(np.int8, order="C") if read_zeros else None
        if not np.isfinite(scales).all():
            raise CheckpointError(f"{name} has a scale that is not finite. Quantize the model again.")
        if not all(_in_range(part, scheme) for part in (codes, zeros) if part is not None):
            raise CheckpointError(f"{name} holds a value that is no {scheme.element} number. Quantize the model again.")
        return Quantized(codes, scales, zeros)

    return QuantizedTensor.lazy(shape, scheme, read)


def take_cache_scales(tensors: dict[str, Tensor], layers: int) -> CacheScales:
    """Each layer's `k_scale` and `v_scale`, whichever of its modules holds them."""
    found = {
        (int(match[2]), match[3]): Module(match[1], tensors).scale(f"{match[3]}_scale")
        for name in list(tensors)
        if (match := re.fullmatch(r"(\D*(\d{1,9})\.\D*)\.([kv])_scale", name))
    }
    # Model Optimizer can leave them out, and engines then use 1.
    if found and found.keys() != {(layer, kind) for layer in range(layers) for kind in "kv"}:
        raise CheckpointError(f"The weights do not hold one k_scale and one v_scale for each of {layers} layers.")
    return tuple((found.get((layer, "k"), 1.0), found.get((layer, "v"), 1.0)) for layer in range(layers))


def _in_range(values: NDArray[Any], scheme: Scheme) -> bool:
    if scheme.element == "fp8":  # its two NaNs are the largest byte of each sign
        return bool(values.view(np.int8).max() < 0x7F and values.view(np.uint8).max() < 0xFF)
    return scheme.element == "int8" or bool(-8 <= values.min() <= values.max() <= 7)
