"""One rank's share of a graph. It is a graph too, so a back end runs it as it would a whole one.

Tensor parallelism divides the heads, the MLP's width and the vocabulary. What an op adds to the hidden states is then
a partial sum, and the logits are a slice. Pipeline parallelism divides the layers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.containers.arrays import StripedTensor
from unmoor.errors import UnmoorError
from unmoor.model.graph import TABLES, Attention, Embed, Graph, Linear, Mixture, Norm, Op
from unmoor.model.quantization import Quantized
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor

_SUMMED = ("attention_out", "down")  # divided by inputs; the other divided layers go by outputs


@dataclass(frozen=True)
class Share:
    part: int = 0
    parts: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1


def check_split(spec: Spec, parts: int, stages: int) -> None:
    if not _divides(spec, parts):
        sizes = [size for size in range(1, spec.heads + 1) if _divides(spec, size)]
        raise UnmoorError(
            f"Tensor parallel {parts} does not divide this model's {spec.heads} attention heads, {spec.kv_heads} "
            f"key-value heads and MLP width of {spec.ffn_size}. Use one of {', '.join(map(str, sizes))}."
        )
    if spec.layers % stages:
        sizes = [size for size in range(1, spec.layers + 1) if spec.layers % size == 0]
        raise UnmoorError(
            f"Pipeline parallel {stages} does not divide this model's {spec.layers} layers. "
            f"Use one of {', '.join(map(str, sizes))}."
        )


def _divides(spec: Spec, parts: int) -> bool:
    """Ranks that outnumber the key-value heads keep a copy of one each."""
    return not (spec.heads % parts or spec.ffn_size % parts or (spec.kv_heads % parts and parts % spec.kv_heads))


def shard(graph: Graph, share: Share, convert: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor) -> Graph:
    """Nothing is read. `convert` sees whole rows of each linear layer, so that no split changes its result."""
    check_split(graph.spec, share.parts, share.stages)
    spec, parts = graph.spec, share.parts
    local = replace(
        spec, heads=spec.heads // parts, kv_heads=max(1, spec.kv_heads // parts), ffn_size=spec.ffn_size // parts
    )
    body, head = _stage(graph, share), graph.head if share.is_last else ()
    layers = set(_layer_names(body + head))
    weights = {}
    for name, tensor in graph.weights.items():
        layer, _, kind = name.rpartition(".")
        role = layer.rpartition(".")[2]
        if layer not in layers or (role in _SUMMED and kind == "bias" and share.part):
            continue
        if kind != "smoothing" and (rows := _own_rows(role, spec, local, share)):
            tensor = _rows(tensor, rows)
        if kind == "weight" and len(tensor.shape) == 2 and layer not in TABLES:
            tensor = convert(layer, tensor)
        if role in _SUMMED and kind != "bias" and parts > 1:
            width = tensor.shape[-1] // parts
            tensor = _columns(tensor, share.part * width, width)
        weights[name] = tensor
    return Graph(local, weights, body, head)


def _stage(graph: Graph, share: Share) -> tuple[Op, ...]:
    spec, body = graph.spec, graph.body
    before, after = 1 + spec.embedding_norm, spec.block != "post_norm"
    length = (len(body) - before - after) // share.stages
    start = before + share.stage * length
    return body[start if share.stage else 0 : None if share.is_last else start + length]


def _layer_names(ops: Sequence[Op]) -> Iterator[str]:
    for op in ops:
        match op:
            case Embed():
                yield from TABLES
            case Norm():
                yield op.name
            case Linear():
                yield from op.names
            case Attention():
                yield from op.qk_norms or ()
            case Mixture():
                yield from _layer_names([part for expert in op.experts for part in expert])


def _own_rows(role: str, spec: Spec, local: Spec, share: Share) -> range | None:
    sizes = {
        "q": local.heads * spec.head_size,
        **dict.fromkeys(("k", "v"), local.kv_heads * spec.head_size),
        **dict.fromkeys(("gate", "up"), local.ffn_size),
        **dict.fromkeys(("tokens", "head"), math.ceil(spec.vocab_size / share.parts)),
    }
    if share.parts == 1 or role not in sizes:
        return None
    index = share.part // max(1, share.parts // spec.kv_heads) if role in ("k", "v") else share.part
    return range(index * sizes[role], (index + 1) * sizes[role])


def _rows(tensor: Tensor, rows: range) -> Tensor:
    if isinstance(tensor, StripedTensor) and len(tensor.shape) == 2 and rows.start < tensor.shape[0]:
        tensor, rows = tensor.window(rows, range(tensor.shape[1])), range(len(rows))

    def cut(array: NDArray[Any]) -> NDArray[Any]:
        """Rows past the vocabulary's end are zeros."""
        held = array[rows.start : rows.stop]
        missing = np.zeros((len(rows) - len(held), *array.shape[1:]), array.dtype)
        return np.concatenate([held, missing]) if len(missing) else held

    shape = (len(rows), *tensor.shape[1:])
    if isinstance(tensor, QuantizedTensor):
        return QuantizedTensor.lazy(shape, tensor.scheme, lambda: _apply(tensor.read_stored(), cut, cut))
    return Tensor(shape, tensor.dtype, lambda: cut(tensor.read()))


def _columns(tensor: Tensor, start: int, width: int) -> Tensor:
    def cut(array: NDArray[Any]) -> NDArray[Any]:
        return array[..., start : start + width]

    shape = (*tensor.shape[:-1], width)
    if isinstance(tensor, StripedTensor) and len(shape) == 2:
        return tensor.window(range(shape[0]), range(start, start + width))
    if not isinstance(tensor, QuantizedTensor):
        return Tensor(shape, tensor.dtype, lambda: cut(tensor.read()))
    # A group that straddles two ranks becomes several smaller ones with the same scale.
    whole = tensor.scheme.group
    scheme = replace(tensor.scheme, group=whole and math.gcd(whole, width))
    groups = np.arange(start, start + width, scheme.group or width) // (whole or tensor.shape[1])
    return QuantizedTensor.lazy(shape, scheme, lambda: _apply(tensor.read_stored(), cut, lambda x: x[:, groups]))


_Cut = Callable[[NDArray[Any]], NDArray[Any]]


def _apply(stored: Quantized, to_codes: _Cut, to_groups: _Cut) -> Quantized:
    zeros = None if stored.zeros is None else to_groups(stored.zeros)
    return Quantized(to_codes(stored.codes), to_groups(stored.scales), zeros)
