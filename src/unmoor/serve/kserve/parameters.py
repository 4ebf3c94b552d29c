"""The parameters that the KServe protocol reserves, whichever way they arrive."""

from collections.abc import Iterable, Mapping
from typing import Any

from unmoor.errors import RequestError

MAX_ID_LENGTH = 1024  # every reply of a stream repeats it
EMPTY_FINAL = "triton_enable_empty_final_response"
# None of these changes what a stateless model answers.
_FOR_THE_SERVER = frozenset(
    {"binary_data_output", EMPTY_FINAL, "priority", "timeout"} | {"sequence_id", "sequence_start", "sequence_end"}
)


def model_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a request's parameters that are meant for the model."""
    kept = {key: value for key, value in parameters.items() if key not in _FOR_THE_SERVER and value is not None}
    for key in kept:
        if key.startswith("triton_"):
            raise RequestError(f"Parameter {key!r} is not known, and names that start 'triton_' are reserved.", key)
    return kept


def checked_id(request_id: str) -> str:
    if len(request_id) > MAX_ID_LENGTH:
        raise RequestError(f"A request's id may have at most {MAX_ID_LENGTH} characters.", "id")
    return request_id


def check_tensor_parameters(tensor: str, keys: Iterable[str]) -> None:
    for key in keys:
        if key == "classification" or key.startswith("shared_memory_"):
            raise RequestError(f"Tensor {tensor!r} has the parameter {key!r}, which is not supported.", tensor)


def check_load_parameters(keys: Iterable[str]) -> None:
    for key in keys:
        raise RequestError(f"Load takes a name in the model repository and nothing else, so not {key!r}.", key)
