"""Tensors, their encodings on the wire, and models that are served in terms of them."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from unmoor.errors import RequestError

if TYPE_CHECKING:
    from unmoor.api import Model
    from unmoor.serve.statistics import Trace

Array = NDArray[Any]
Tensors = dict[str, Array]  # a BYTES tensor is an object array of bytes
Replies = AsyncGenerator[tuple[Tensors, bool], None]  # each reply's outputs, and whether it is known to be the last

DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
MAX_STRINGS = 1 << 17  # in one input; each costs a Python object
MAX_NUMBERS = 1 << 31
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_JSON_TYPES: Mapping[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    dims: tuple[int, ...]  # without the batch dimension; -1 is any size
    optional: bool = False
    shared: bool = False  # all its rows together apply to every row of the batch, so their number is free


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives."""

    backend: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    max_batch_size: int = 0  # above 0, every tensor has a leading batch dimension
    decoupled: bool = False  # a request may get any number of replies
    context_length: int | None = None  # of a language model

    @cached_property
    def input_specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def output_specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.outputs}

    @cached_property
    def _required(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.inputs if not spec.optional)

    def shape(self, spec: TensorSpec) -> tuple[int, ...]:
        return (-1, *spec.dims) if self.max_batch_size else spec.dims

    def admit(self, name: str, datatype: str, shape: Sequence[int], earlier: Collection[str] = ()) -> None:
        """Checks one input's description, so that no data is decoded for an input that will be refused."""
        if (spec := self.input_specs.get(name)) is None:
            raise RequestError(f"Unexpected input {name!r}; the model takes {', '.join(self.input_specs)}.", name)
        if name in earlier:
            raise RequestError(f"Input {name!r} is given twice.", name)
        if datatype != spec.datatype:
            raise RequestError(f"Input {name!r} is {datatype}, but the model expects {spec.datatype}.", name)
        expected = self.shape(spec)
        if len(shape) != len(expected) or not all(map(_fits, shape, expected)):
            note = ", of which the first is the batch dimension" if self.max_batch_size else ""
            raise RequestError(f"Input {name!r} has shape {list(shape[:8])}; expected {list(expected)}{note}.", name)
        if math.prod(filter(None, shape)) > (most := MAX_STRINGS if datatype == "BYTES" else MAX_NUMBERS):
            raise RequestError(f"The shape of input {name!r} has more than {most} elements.", name)

    def check(self, inputs: Tensors, outputs: Iterable[str] = ()) -> int:
        """Checks that admitted inputs make a whole request, and returns its batch size."""
        if missing := self._required.difference(inputs):
            raise RequestError(f"Missing required input: {', '.join(sorted(missing))}.", min(missing))
        for name in outputs:
            if name not in self.output_specs:
                raise RequestError(f"Unexpected output {name!r}; the model gives {', '.join(self.output_specs)}.", name)
        if not self.max_batch_size:
            return 1
        rows, *others = {len(array) for name, array in inputs.items() if not self.input_specs[name].shared} or {1}
        if others:
            raise RequestError(f"The inputs' batch sizes differ: {sorted([rows, *others])}.")
        if not 0 < rows <= self.max_batch_size:
            raise RequestError(f"The batch size is {rows}; it must be from 1 to {self.max_batch_size}.")
        return rows


def _fits(size: object, expected: int) -> bool:
    return type(size) is int and (size == expected if expected >= 0 else size >= 0)


@dataclass(slots=True)
class TensorRequest:
    inputs: Tensors
    parameters: Mapping[str, Any] = field(default_factory=dict)
    outputs: Collection[str] = ()  # the ones asked for; none means all
    trace: "Trace | None" = None


class TensorModel(ABC):
    """Anything that can be served to Triton's clients."""

    signature: Signature
    model: "Model | None" = None  # the language model behind it, which the OpenAI routes then serve too

    @abstractmethod
    def infer(self, request: TensorRequest) -> Replies:
        """Answers a checked request, on the event loop. Closing the generator cancels the work."""

    @property
    def healthy(self) -> bool:
        return self.model is None or self.model.healthy

    def close(self) -> None:
        """Frees the model. It may block."""
        if self.model is not None:
            self.model.close()


def datatype_of(dtype: DTypeLike) -> str:
    dtype = np.dtype(dtype)
    return "BYTES" if dtype.kind in "SU" else _DATATYPES[dtype]


def strings(texts: Iterable[str]) -> Array:
    """A flat BYTES tensor."""
    return np.array([text.encode() for text in texts], object)


def to_raw(array: Array) -> bytes:
    if array.dtype.kind not in "OSU":
        return array.tobytes()
    items = [item if isinstance(item, bytes) else str(item).encode() for item in array.ravel().tolist()]
    return b"".join([_LENGTH.pack(len(item)) + item for item in items])


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes) -> Array:
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype != "BYTES":
        if len(raw) != count * dtype.itemsize:
            raise RequestError(f"Input {name!r} has {len(raw)} bytes; its shape needs {count * dtype.itemsize}.", name)
        return np.frombuffer(bytearray(raw), dtype).reshape(shape)  # a copy, which a model may write to
    items: list[bytes] = []
    end = 0
    while len(items) < count and (start := end + _LENGTH.size) <= len(raw):
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(raw[start:end])
    if len(items) != count or end != len(raw):
        raise RequestError(f"The {len(raw)} bytes of input {name!r} are not {count} length-prefixed strings.", name)
    return np.array(items, dtype).reshape(shape)


def to_json(name: str, array: Array) -> list[Any]:
    """The elements, flat."""
    if array.dtype.kind not in "OS":
        return array.ravel().tolist()
    try:
        return [item.decode() if isinstance(item, bytes) else str(item) for item in array.ravel().tolist()]
    except UnicodeDecodeError:
        raise RequestError(f"Output {name!r} is not UTF-8 text; ask for it as binary data.", name) from None


def flatten(data: Any) -> list[Any]:
    """The elements of a JSON scalar, list or nest of lists."""
    items = data if type(data) is list else [data]
    while items and all(type(item) is list for item in items):
        items = [element for item in items for element in item]
    return items


def from_json(name: str, datatype: str, shape: Sequence[int], items: list[Any]) -> Array:
    """From flat JSON values, none of which is coerced to another kind."""
    if not _JSON_TYPES.get(DTYPES[datatype].kind, {int, float}).issuperset(map(type, items)):
        raise RequestError(f"Input {name!r} holds a value that is not {datatype}.", name)
    return from_items(name, datatype, shape, [item.encode() for item in items] if datatype == "BYTES" else items)


def from_items(name: str, datatype: str, shape: Sequence[int], items: Sequence[Any]) -> Array:
    dtype = DTYPES[datatype]
    if len(items) != math.prod(shape):
        raise RequestError(f"Input {name!r} has {len(items)} elements; its shape needs {math.prod(shape)}.", name)
    if items and dtype.kind not in "bO":
        limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
        if min(items) < int(limits.min) or max(items) > int(limits.max):
            raise RequestError(f"Input {name!r} holds a value outside the range of {datatype}.", name)
    return np.array(list(items), dtype).reshape(shape)
