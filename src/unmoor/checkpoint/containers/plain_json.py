"""A checkpoint's JSON files."""

import json
from typing import TypeVar

from unmoor.checkpoint.containers.region import Region
from unmoor.errors import CheckpointError

T = TypeVar("T")


def load_json(region: Region, kind: type[T]) -> T:
    try:
        value = json.loads(region.bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{region.name} is not valid JSON ({error}). Repair it or download it again.") from error
    if not isinstance(value, kind):
        raise CheckpointError(f"{region.name} holds a {type(value).__name__} where a {kind.__name__} belongs.")
    return value
