"""Megatron's distributed checkpoints, zarr and torch_dist: whole logical tensors, cut into chunks."""

import io
import json
import math
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.containers.inert_pickle import unpickle
from unmoor.checkpoint.containers.mosaic import Mosaic, Tile, check_tiles
from unmoor.checkpoint.containers.region import Region, checked_sizes, damaged, parsing
from unmoor.checkpoint.containers.torch_pickle import load_torch, torch_dtype
from unmoor.checkpoint.containers.tree import Tree
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

_ZARR_TYPES: dict[str, np.dtype[Any]] = {
    "<f4": np.dtype("<f4"),
    "<f2": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


class Distributed:
    """Opening reads the index alone. No chunk is looked at before it is read."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._file = tree, cache(tree.file)
        region = tree.file("metadata.json")
        with parsing(region.name):
            self.backend: str = json.loads(region.bytes())["sharded_backend"]
        if self.backend not in ("zarr", "torch_dist"):
            raise CheckpointError(f"{tree.name} was saved as {self.backend}; Unmoor reads zarr and torch_dist.")

    def names(self) -> list[str]:
        """The keys of the tensors, without those of pickled objects."""
        with parsing(self._tree.name):
            if self.backend == "zarr":
                return [key for key in self._tree.names() if self._tree.names(key)]
            entries = self._metadata["state_dict_metadata"]
            return [key for key, entry in entries.items() if isinstance(key, str) and "size" in (entry.state or ())]

    def tensor(self, key: str) -> Mosaic:
        with parsing(f"{key} in {self._tree.name}"):
            if self.backend == "zarr":
                return _zarr_array(self._tree.under(key))
            return self._torch_tensor(key, self._metadata["state_dict_metadata"][key].state)

    def common_state(self) -> Any:
        """Everything that is not sharded."""
        if "common.pt" in self._tree:
            return load_torch(self._tree.file("common.pt"))
        with parsing(self._tree.name):
            if self.backend == "torch_dist" and (place := self._places.get(_place_key("common_state/shard_0_1"))):
                return load_torch(self._region(place))[0]
        return {}

    @cached_property
    def _metadata(self) -> Any:
        region = self._tree.file(".metadata")
        with parsing(region.name):
            return unpickle(io.BytesIO(region.bytes())).state

    @cached_property
    def _places(self) -> dict[tuple[str, str], Any]:
        places = self._metadata["storage_data"].items()
        return {_place_key(index.state["fqn"], index.state.get("offset")): place.state for index, place in places}

    def _region(self, place: Any) -> Region:
        if place.get("transform_descriptors"):
            raise CheckpointError(f"{self._tree.name} has compressed or encrypted chunks, which Unmoor cannot read.")
        return self._file(place["relative_path"]).slice(place["offset"], place["length"])

    def _torch_tensor(self, key: str, entry: Any) -> Mosaic:
        properties = entry["properties"].state
        dtype = torch_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
        tiles = []
        for chunk in entry["chunks"]:
            corner, shape = checked_sizes(chunk.state["offsets"]), checked_sizes(chunk.state["sizes"])
            if all(shape):
                region = self._region(self._places[_place_key(key, corner)])
                tiles.append(Tile(corner, _saved_chunk(region, shape, dtype)))
        return check_tiles(Mosaic(f"{key} in {self._tree.name}", checked_sizes(entry["size"]), dtype, tiles))


def _place_key(name: object, corner: Any = None) -> tuple[str, str]:
    """Text alone, since a file could choose tuples that are slow to hash, or that all collide."""
    if not isinstance(name, str):
        raise ValueError("a chunk's name is not text")
    return name, str(checked_sizes(corner or ()))


def _saved_chunk(region: Region, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    count = math.prod(shape)
    if count * dtype.itemsize > region.size:
        raise damaged(region.name, "a chunk is smaller than its shape")
    stored = None

    def read() -> NDArray[Any]:
        nonlocal stored  # a fused matrix is read once for each of its parts
        stored = stored or load_torch(region, align=False)
        if not isinstance(stored, Tensor) or (math.prod(stored.shape), stored.dtype) != (count, dtype):
            raise damaged(region.name, "a chunk is not what the index says")
        return stored.read().reshape(shape)

    return Tensor(shape, dtype, read)


def _zarr_array(folder: Tree) -> Mosaic:
    header = json.loads(folder.file(".zarray").bytes())
    for key, plain in (("compressor", None), ("filters", None), ("order", "C"), ("dimension_separator", ".")):
        if (header.get(key) or plain) != plain:
            raise CheckpointError(f"{folder.name} sets zarr's {key}, which Megatron does not, and Unmoor cannot read.")
    if (dtype := _ZARR_TYPES.get(header["dtype"])) is None:
        raise CheckpointError(f"{folder.name} is stored as {header['dtype']}; Unmoor reads {', '.join(_ZARR_TYPES)}.")
    shape, chunk = checked_sizes(header["shape"]), checked_sizes(header["chunks"])
    counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
    if not 0 < math.prod(counts) < len(folder.names()):
        raise damaged(folder.name, "a chunk file is missing")

    def read(region: Region, used: tuple[int, ...]) -> NDArray[Any]:
        return region.map(dtype, chunk)[*map(slice, used)]  # a chunk at the edge is stored whole

    tiles = []
    for index in product(*map(range, counts)):
        region = folder.file(".".join(map(str, index)) or "0").slice(0, math.prod(chunk) * dtype.itemsize)
        corner = tuple(i * step for i, step in zip(index, chunk, strict=True))
        used = tuple(min(step, size - start) for step, size, start in zip(chunk, shape, corner, strict=True))
        tiles.append(Tile(corner, Tensor(used, dtype, partial(read, region, used))))
    return check_tiles(Mosaic(folder.name, shape, dtype, tiles))
