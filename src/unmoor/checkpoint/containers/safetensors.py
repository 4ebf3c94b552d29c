"""Safetensors files. The library's NumPy side copies what it reads, and holds a whole file in memory to write it."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from unmoor.checkpoint.containers.arrays import strips
from unmoor.checkpoint.containers.region import Region, checked_sizes, damaged, parsing
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor, Weights

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
SMALL_BYTES = 192 << 20

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}


def load_safetensors(region: Region) -> dict[str, Tensor]:
    header_size = int.from_bytes(region.slice(0, 8).bytes(), "little")
    if header_size > MAX_HEADER_BYTES:
        raise damaged(region.name, "it does not start with a safetensors header")
    header = region.slice(8, header_size)
    data = region.slice(8 + header_size, region.size - 8 - header_size)
    tensors, claimed = {}, 0
    with parsing(region.name):
        for name, entry in json.loads(header.bytes()).items():
            if name == "__metadata__":
                continue
            if (dtype := DTYPES.get(entry["dtype"])) is None:
                raise CheckpointError(f"Tensor {name} has the type {entry['dtype']}, which Unmoor does not read.")
            shape, (start, end) = checked_sizes(entry["shape"]), entry["data_offsets"]
            if math.prod(shape) * dtype.itemsize != end - start:
                raise damaged(region.name, f"the shape of {name} does not fit its bytes")
            tensors[name] = Tensor(shape, dtype, partial(data.slice(start, end - start).map, dtype, shape))
            claimed += end - start
    if claimed > data.size:
        raise damaged(region.name, "its tensors overlap")
    return tensors


def save_safetensors(path: Path, tensors: Weights, count: Callable[[int], None]) -> None:
    """Holds one large tensor or two small ones at a time, and tells `count` of the bytes written."""
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps all aligned
        start, end = end, end + byte_size(tensor)
        entries[name] = {"dtype": type_names[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-(len(header) + 8) % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header)

    def write(name: str) -> None:
        with path.open("r+b") as file:
            file.seek(8 + len(header) + entries[name]["data_offsets"][0])
            tensor = tensors[name]
            for rows in strips(tensor) if tensor.shape else [tensor.read().reshape(1)]:
                count(file.write(rows.view(np.uint8).data))

    # One thread maps and reorders its tensor while the other writes.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [name for name in entries if byte_size(tensors[name]) <= SMALL_BYTES]))
    for name in entries:
        if byte_size(tensors[name]) > SMALL_BYTES:
            write(name)


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
