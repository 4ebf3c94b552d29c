"""A model as TensorRT-LLM's config.json and rank files."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from unmoor.checkpoint.huggingface.family import Fields
from unmoor.checkpoint.huggingface.matching import Match
from unmoor.checkpoint.huggingface.rewrites import zeros
from unmoor.checkpoint.huggingface.writing import Contents, Shard
from unmoor.checkpoint.quantized import modelopt
from unmoor.checkpoint.quantized.export import Export
from unmoor.checkpoint.quantized.matrices import cast, join, take_columns, take_rows
from unmoor.checkpoint.quantized.provenance import producer
from unmoor.checkpoint.quantized.stored import scalar
from unmoor.checkpoint.quantized.trtllm.ranks import Place, Ranks, tensor_sizes
from unmoor.errors import CheckpointError
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

logger = logging.getLogger(__name__)

_NAMES = modelopt.TRTLLM


def check_ranks(match: Match, export: Export) -> None:
    ranks, weights = Ranks(match.spec, export.tensor_parallel, export.pipeline_parallel), match.weights
    places = ranks.places(match.family)
    for place in places:
        layers = [layer for member in place.members for layer in member]
        if len({isinstance(weights.get(f"{layer}.weight"), QuantizedTensor) for layer in layers}) > 1:
            raise CheckpointError(f"TensorRT-LLM fuses {', '.join(layers[:3])}, so all or none must be quantized.")
        if place.stacked and any(f"{layer}.smoothing" in weights for layer in layers):
            raise CheckpointError("TensorRT-LLM cannot smooth each expert on its own. Choose the modelopt format.")
    if fault := _broken_group(weights, places, ranks.tensor):
        sizes = [size for size in tensor_sizes(match.spec) if not _broken_group(weights, places, size)]
        raise CheckpointError(
            f"A tensor parallel size of {ranks.tensor} {fault}. "
            f"Choose from {', '.join(map(str, sizes))}, or a smaller group, or an 8-bit algorithm."
        )


def rank_files(match: Match, quantization: Fields, export: Export) -> Contents:
    spec, weights = match.spec, dict(match.weights)
    ranks = Ranks(spec, export.tensor_parallel, export.pipeline_parallel)
    weights.setdefault("head.weight", weights["tokens.weight"])  # every release loads a copy, but not all share one
    files = {ranks.file(stage, rank): Shard() for stage in range(ranks.pipeline) for rank in range(ranks.tensor)}
    excluded = set()
    for place in ranks.places(match.family):
        first = weights[f"{place.members[0][0]}.weight"]
        if len(first.shape) == 2 and not isinstance(first, QuantizedTensor):
            excluded.add(place.name)
        for rank in range(ranks.tensor):
            members = [_member(place, layers, weights, ranks, rank) for layers in place.members]
            parts = _stacked(members) if place.stacked else members[0]
            files[ranks.file(place.stage, rank)].update({f"{place.name}.{key}": part for key, part in parts.items()})
    for number, (keys, values) in enumerate(spec.cache_scales):
        stage, index = ranks.block(number)
        for kind, scale in (("k", keys), ("v", values), ("kv", max(keys, values))):
            name = f"transformer.layers.{index}.attention.{kind}_cache_scaling_factor"
            for rank in range(ranks.tensor):
                files[ranks.file(stage, rank)][name] = scalar(scale, (1,))
    if window := match.config["sliding_window"]:
        logger.warning("TensorRT-LLM takes the attention window at run time: set max_attention_window to %d.", window)
    quantization = quantization | {"exclude_modules": sorted(excluded)}
    return {"config.json": _config(match, quantization, ranks), **files}


def _broken_group(weights: Weights, places: list[Place], size: int) -> str | None:
    for place in places:
        layer = place.members[0][0]
        if isinstance(matrix := weights.get(f"{layer}.weight"), QuantizedTensor) and (group := matrix.scheme.group):
            if place.axis == 1 and matrix.shape[1] // size % group:
                return f"splits a group: each rank would get {matrix.shape[1] // size} inputs of {layer}, in {group}s"
            if place.axis == 0 and matrix.shape[0] // size % 2:
                return f"splits a pair of rows of {layer}, which share their bytes"
    return None


def _member(place: Place, layers: list[str], weights: Weights, ranks: Ranks, rank: int) -> dict[str, Tensor]:
    """One rank's tensors for a layer, or for one expert of it."""

    def share(layer: str, kind: str, axis: int | None) -> Tensor:
        tensor = weights[f"{layer}.{kind}"]
        if axis is None:
            return tensor
        part = ranks.share(layer, tensor.shape[axis], rank)
        if axis == 1:
            return take_columns(tensor, part)
        if (missing := part.stop - tensor.shape[0]) <= 0:
            return take_rows(tensor, part)
        padding = zeros((min(missing, len(part)), *tensor.shape[1:]), tensor.dtype)
        return join([take_rows(tensor, range(part.start, tensor.shape[0])), padding], 0, layer)

    weight = join([share(layer, "weight", place.axis) for layer in layers], 0, place.name)
    if isinstance(weight, QuantizedTensor):
        parts = modelopt.encode_linear(place.name, weight, _NAMES)
        if f"{layers[0]}.smoothing" in weights:
            parts[_NAMES.smoothing] = share(layers[0], "smoothing", 0 if place.axis == 1 else None)
        elif weight.scheme.element != "fp8":
            parts[_NAMES.smoothing] = Tensor.of(np.ones(weight.shape[1], weights["tokens.weight"].dtype))
    else:
        parts = {"weight": cast(weight, np.dtype(np.float32), place.name) if layers[0].endswith("router") else weight}
    if f"{layers[0]}.bias" in weights:
        parts["bias"] = join([share(layer, "bias", 0 if place.axis == 0 else None) for layer in layers], 0, place.name)
    return parts


def _stacked(experts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    def stack(key: str) -> Tensor:
        if key == _NAMES.input_scale:  # the experts' inputs are rounded once for all of them
            return scalar(max(float(expert[key].read().max()) for expert in experts), (1,))
        first = experts[0][key]
        return Tensor((len(experts), *first.shape), first.dtype, lambda: np.stack([e[key].read() for e in experts]))

    return {key: stack(key) for key in experts[0]}


def _config(match: Match, quantization: Fields, ranks: Ranks) -> dict[str, Any]:
    mapping = {"world_size": ranks.tensor * ranks.pipeline, "tp_size": ranks.tensor, "pp_size": ranks.pipeline}
    if match.spec.experts:
        mapping |= {"moe_tp_size": ranks.tensor, "moe_ep_size": 1}
    return {
        "producer": producer(),
        "architecture": match.family.architecture,
        "dtype": match.weights["tokens.weight"].dtype.name,
        "logits_dtype": "float32",
        **{key: value for key, value in match.config.items() if key not in ("architectures", "model_type")},
        "use_parallel_embedding": True,
        "embedding_sharding_dim": 0,
        "share_embedding_table": False,
        "mapping": mapping,
        "quantization": quantization,
    }
