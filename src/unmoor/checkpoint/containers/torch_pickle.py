"""What `torch.save` writes: a zip from PyTorch 1.6 on, and a run of pickles followed by raw storages before that."""

import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.containers.inert_pickle import File, dotted_name, unpickle
from unmoor.checkpoint.containers.region import Region, checked_sizes, damaged, parsing
from unmoor.checkpoint.containers.tree import ZIP_MAGIC, open_zip
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

_PRE_ZIP_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_BROADCAST = 1 << 24  # elements in a view that is larger than its storage
_STORAGE_TYPES: dict[str, Any] = {
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Double": np.float64,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
    "ComplexFloat": np.complex64,
    "ComplexDouble": np.complex128,
    "Untyped": np.uint8,
}
_STORAGES = {f"{name}Storage": np.dtype(kind) for name, kind in _STORAGE_TYPES.items()}
_OTHER_TYPES = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.uint16, np.uint32, np.uint64)
_DTYPES = {dtype.name: dtype for dtype in (*_STORAGES.values(), *map(np.dtype, _OTHER_TYPES))}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    size: int  # in bytes


class _StoredTensor(Tensor):
    def __setstate__(self, state: object) -> None:
        raise ValueError("the pickle rewrites a tensor")


def torch_dtype(placeholder: object) -> np.dtype[Any]:
    """The NumPy type for a pickled `torch.dtype`."""
    return _look_up(_DTYPES, placeholder)


def _look_up(table: dict[str, np.dtype[Any]], placeholder: object) -> np.dtype[Any]:
    name = dotted_name(placeholder) or ""
    if (dtype := table.get(name.rpartition(".")[2])) is None:
        raise CheckpointError(f"The checkpoint has a tensor of type {name!r}, which Unmoor cannot read.")
    return dtype


def load_torch(region: Region, align: bool = True) -> Any:
    """The saved object, with a lazy `Tensor` for each tensor and an inert placeholder for any other class.

    A caller that copies the data anyway saves a second copy by not asking to `align` it.
    """
    with parsing(region.name):
        return _load_zip(region, align) if region.starts_with(ZIP_MAGIC) else _load_pre_zip(region, align)


def _load_zip(region: Region, align: bool) -> Any:
    archive = open_zip(region)
    archive = archive.under(archive.names()[0])
    if "byteorder" in archive and archive.file("byteorder").bytes() != b"little":
        raise CheckpointError(f"{region.name} was saved on a big-endian machine, which Unmoor does not support.")
    return _load(io.BytesIO(archive.file("data.pkl").bytes()), lambda key: archive.file(f"data/{key}"), align)[0]


def _load_pre_zip(region: Region, align: bool) -> Any:
    file = region.open()
    magic, _version, machine = (unpickle(file) for _ in range(3))
    if magic != _PRE_ZIP_MAGIC or not machine["little_endian"]:
        raise damaged(region.name, "torch.save on a little-endian machine did not write it")
    regions: dict[str, Region] = {}
    saved, storages = _load(file, regions.__getitem__, align)
    keys, position = unpickle(file), file.tell()
    for key in keys:
        regions[key] = region.slice(position + 8, storages[key].size)  # after a count of its elements
        position += 8 + storages[key].size
    if len(regions) != len(storages):
        raise damaged(region.name, "a storage is missing")
    return saved


def _load(file: File, locate: Callable[[str], Region], align: bool) -> tuple[Any, dict[str, _Storage]]:
    storages: dict[str, _Storage] = {}

    def load_storage(reference: Any) -> Any:
        if reference[0] != "storage":
            return None  # old files record the source code of module classes in this way
        _, kind, key, _device, count, *view = reference
        if any(view) or type(count) is not int or type(key) is not str:
            raise ValueError("a storage is malformed")
        dtype = _look_up(_STORAGES, kind)
        return storages.setdefault(key, _Storage(key, dtype, count * dtype.itemsize))

    def rebuild(storage: _Storage, offset: int, shape: Any, strides: Any, dtype: np.dtype[Any] | None = None) -> Tensor:
        if type(storage) is not _Storage:
            raise ValueError("a tensor has no storage")
        dtype, shape, strides = dtype or storage.dtype, checked_sizes(shape), checked_sizes(strides)
        extent = _extent(offset, shape, strides, storage.size // dtype.itemsize)

        def read() -> NDArray[Any]:
            flat = locate(storage.key).map(dtype, (extent,), offset * dtype.itemsize, align)
            steps = [
                stride * dtype.itemsize if size > 1 and extent else 0
                for size, stride in zip(shape, strides, strict=True)
            ]
            return np.ndarray(shape, dtype, flat.view(np.uint8), strides=steps)

        return _StoredTensor(shape, dtype, read)

    functions: dict[str, Callable[..., Any]] = {
        "torch._utils._rebuild_tensor": lambda *args: rebuild(*args[:4]),
        "torch._utils._rebuild_tensor_v2": lambda *args: rebuild(*args[:4]),
        "torch._utils._rebuild_tensor_v3": lambda *args: rebuild(
            args[0], args[1], args[2], args[3], torch_dtype(args[6])
        ),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        "torch._tensor._rebuild_from_type_v2": lambda *args: args[0](*args[2]),
    }
    return unpickle(file, functions, load_storage), storages


def _extent(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], capacity: int) -> int:
    """How many elements of its storage a view spans."""
    checked_sizes([offset])
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if offset + extent > capacity or math.prod(size or 1 for size in shape) > max(capacity, _MAX_BROADCAST):
        raise ValueError("a tensor reaches outside its storage")
    return extent
