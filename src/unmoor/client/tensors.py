"""Arrays for a model's inputs, shaped and typed as its config declares them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.client.connection import Tensors
from unmoor.errors import RequestError

_DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}


def datatype_of(array: NDArray[Any]) -> str:
    return _DATATYPES[array.dtype]


def array_of(values: object, datatype: str) -> NDArray[Any]:
    if datatype not in _DTYPES:
        raise RequestError(f"This client cannot handle tensors of type {datatype}.")
    return np.asarray(values, _DTYPES[datatype])


def input_names(config: Mapping[str, Any]) -> list[str]:
    return [tensor["name"] for tensor in config.get("input", ())]


def fill_inputs(config: Mapping[str, Any], values: Mapping[str, object]) -> Tensors:
    """One row of inputs. A required input with no value is zero or empty; a value with no input is left out."""
    batch = [1] if config.get("max_batch_size") else []
    inputs = {}
    for tensor in config.get("input", ()):
        if tensor["name"] in values or not tensor.get("optional"):
            datatype = tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
            value = array_of(values.get(tensor["name"], "" if datatype == "BYTES" else 0), datatype)
            inputs[tensor["name"]] = np.full(batch + [max(int(dim), 1) for dim in tensor["dims"]], value, value.dtype)
    return inputs
