"""Changes to the weights that let another architecture compute the same function.

Each takes a model and the Spec that the architecture would give it, and removes one difference between the two.
New values are float32, since 16 bits would round them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.huggingface.layout import role_of
from unmoor.checkpoint.quantized.matrices import take_rows
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

Rewritten = tuple[Spec, Weights] | None


def shift_norms(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    if spec.norm_plus_one == target.norm_plus_one:
        return None
    shift = 1 if spec.norm_plus_one else -1
    norms = {name: _computed(weights[name], np.add, shift) for name in weights if name.endswith("_norm.weight")}
    return replace(spec, norm_plus_one=target.norm_plus_one), {**weights, **norms}


def pair_rotary_halves(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    """Ordering the channels of queries and keys alike leaves their products as they were."""
    if not (spec.rotary and spec.rotary.interleaved and target.rotary):
        return None
    turned = spec.rotary.channels
    order = np.r_[0:turned:2, 1:turned:2, turned : spec.head_size]
    reordered = {
        name: take_rows(tensor, (np.arange(0, tensor.shape[0], spec.head_size)[:, None] + order).ravel())
        for name, tensor in weights.items()
        if _has_rows_of(name, "q", "k", "q_norm", "k_norm")
    }
    return replace(spec, rotary=replace(spec.rotary, interleaved=False)), {**weights, **reordered}


def scale_queries(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    if spec.attention_scale == target.attention_scale or (spec.qk_norm and spec.norm_plus_one):
        return None
    factor = (spec.attention_scale or spec.head_size**-0.5) / (target.attention_scale or spec.head_size**-0.5)
    last = "q_norm" if spec.qk_norm else "q"
    if isinstance(weights[f"layers.0.{last}.weight"], QuantizedTensor):
        return None
    scaled = {name: _computed(weights[name], np.multiply, factor) for name in weights if role_of(name) == last}
    return replace(spec, attention_scale=target.attention_scale), {**weights, **scaled}


def scale_embeddings(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    if spec.embedding_scale == target.embedding_scale:
        return None
    table = weights["tokens.weight"]
    changed = {"tokens.weight": _computed(table, np.multiply, spec.embedding_scale / target.embedding_scale)}
    if spec.tied_embeddings and spec.head != "none":
        changed["head.weight"] = table
    return replace(spec, embedding_scale=target.embedding_scale, tied_embeddings=False), {**weights, **changed}


def repeat_key_value_heads(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    if target.kv_heads == spec.kv_heads or target.kv_heads != spec.heads:
        return None
    heads = np.arange(spec.kv_heads * spec.head_size).reshape(spec.kv_heads, -1)
    rows = heads.repeat(spec.heads // spec.kv_heads, axis=0).ravel()
    repeated = {name: take_rows(tensor, rows) for name, tensor in weights.items() if _has_rows_of(name, "k", "v")}
    return replace(spec, kv_heads=spec.heads), {**weights, **repeated}


def add_token_types(spec: Spec, weights: Weights, target: Spec) -> Rewritten:
    if spec.token_types or not target.token_types:
        return None
    table = zeros((target.token_types, spec.hidden_size), weights["tokens.weight"].dtype)
    return replace(spec, token_types=target.token_types), {**weights, "token_types.weight": table}


REWRITES: dict[str, Callable[[Spec, Weights, Spec], Rewritten]] = {
    "norm weights shifted by one": shift_norms,
    "query and key rows reordered for rotary positions": pair_rotary_halves,
    "attention scale folded into the queries": scale_queries,
    "embedding scale folded into the table": scale_embeddings,
    "key-value heads repeated": repeat_key_value_heads,
    "zero token types added": add_token_types,
}


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return Tensor(shape, dtype, lambda: np.zeros(shape, dtype))


def _has_rows_of(name: str, *roles: str) -> bool:
    return role_of(name) in roles and not name.endswith(".smoothing")


def _computed(tensor: Tensor, operation: np.ufunc, operand: float) -> Tensor:
    def read() -> NDArray[Any]:
        return np.asarray(operation(tensor.read(), np.float32(operand), dtype=np.float32))

    return Tensor(tensor.shape, np.dtype(np.float32), read)
