"""Where a family stores each of our tensors, and how to take them out and put them in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.containers.arrays import contiguous
from unmoor.checkpoint.huggingface.family import Family
from unmoor.checkpoint.quantized.matrices import join, take_rows
from unmoor.model.graph import weight_shapes
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

EXTRA_LAYERS = ("pooler", "binary_head")  # BERT's, which the graph does not use


@dataclass(frozen=True)
class Slot:
    """One stored tensor: `groups` times a share of the rows of each part, after `skipped` unused rows."""

    parts: dict[str, tuple[int, ...]]  # our names and shapes
    groups: int = 1
    skipped: int = 0
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        shape = (self.skipped + sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape

    def split(self, stored: Tensor) -> Iterator[tuple[str, Tensor]]:
        start = 0
        for name, shape in self.parts.items():
            if isinstance(stored, QuantizedTensor):
                rows = np.arange(stored.shape[0]).reshape(self.groups, -1)[:, start : start + shape[0] // self.groups]
                yield name, stored if len(self.parts) == 1 else take_rows(stored, rows.ravel())
            else:
                yield name, Tensor(shape, stored.dtype, partial(self._take, stored, start, shape))
            start += shape[0] // self.groups

    def join(self, weights: Weights) -> Tensor:
        parts = [weights[name] for name in self.parts]
        if any(isinstance(part, QuantizedTensor) for part in parts):
            joined = join(parts, 0, " and ".join(self.parts))
            rows = np.split(np.arange(joined.shape[0]), np.cumsum([part.shape[0] for part in parts[:-1]], dtype=int))
            grouped = np.hstack([part.reshape(self.groups, -1) for part in rows]).ravel()
            return joined if self.groups == 1 else take_rows(joined, grouped)
        if len(parts) == 1 and not self.skipped and not self.transposed:
            return parts[0]  # which may be able to stream its rows
        dtypes = {part.dtype for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        return Tensor(self.shape, dtype, partial(self._put, parts, dtype))

    def _take(self, stored: Tensor, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        rows = (stored.read().T if self.transposed else stored.read())[self.skipped :]
        groups = rows.reshape(self.groups, -1, *shape[1:])
        part = groups[:, start : start + shape[0] // self.groups].reshape(shape)
        return contiguous(part) if self.transposed else part

    def _put(self, parts: list[Tensor], dtype: np.dtype[Any]) -> NDArray[Any]:
        row = parts[0].shape[1:]
        pieces = [part.read().astype(dtype, copy=False).reshape(self.groups, -1, *row) for part in parts]
        if self.skipped:
            pieces.insert(0, np.zeros((1, self.skipped, *row), dtype))
        rows = (np.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]).reshape(-1, *row)
        return rows.T if self.transposed else rows


def role_of(name: str) -> str:
    """The kind of layer that one of our tensors belongs to: `up` for `layers.0.up.weight`."""
    return name.split(".")[-2]


def slots(family: Family, spec: Spec, config: Mapping[str, Any]) -> dict[str, Slot]:
    """Every tensor that transformers needs for this model, by its full name."""
    biased = family.biased(config)
    offset = family.skipped_positions(config)
    found: dict[str, Slot] = {}
    for layer, shape in weight_shapes(spec).items():
        role, theirs = layer.rpartition(".")[2], stored_name(family, spec, layer)
        groups = spec.kv_heads if family.grouped_qkv and role in ("q", "k", "v") else 1
        if role != "head" or not spec.tied_embeddings:
            transposed = family.transposed and layer.startswith("layers.")
            slot = Slot({}, groups, offset if role == "positions" else 0, transposed)
            found.setdefault(f"{theirs}.weight", slot).parts[f"{layer}.weight"] = shape
        if role in biased or (len(shape) == 1 and spec.norm == "layer"):
            # A masked-LM head keeps its bias beside the output matrix.
            slot = found.setdefault(f"{theirs.removesuffix('.decoder')}.bias", Slot({}, groups))
            slot.parts[f"{layer}.bias"] = shape[:1]
    return found


def idle_shapes(family: Family, spec: Spec) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers wants, though they take no part in the result."""
    return {
        f"{family.prefix}{family.layer}.{layer}.{name}": tuple(spec.hidden_size if n is None else n for n in shape)
        for layer in range(spec.layers)
        for name, shape in family.idle.items()
    }


def stored_name(family: Family, spec: Spec, layer: str) -> str:
    match layer.split("."):
        case ["layers", number, *expert, role]:
            if spec.block == "parallel" and not spec.shared_norm and f"parallel_{role}" in family.names:
                role = f"parallel_{role}"
            name = family.names[role].format(expert=expert[-1] if expert else None)
            return f"{family.prefix}{family.layer}.{number}.{name}"
    name = family.outer_names[layer]
    return name[1:] if name.startswith("/") else family.prefix + name
