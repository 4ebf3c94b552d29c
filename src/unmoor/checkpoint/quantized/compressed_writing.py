"""A model's tensors and `quantization_config`, as the compressed-tensors package stores them."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from unmoor.checkpoint.huggingface.family import Family, Fields
from unmoor.checkpoint.huggingface.layout import stored_name
from unmoor.checkpoint.huggingface.matching import Match
from unmoor.checkpoint.quantized.packing import pack_words
from unmoor.checkpoint.quantized.stored import CODE_TYPES, scalar
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Scheme
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

ELEMENTS = {"int4": (4, "int"), "int8": (8, "int"), "fp8": (8, "float")}
_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)
_EXPERTS = r"re:.*\.experts\..*"


def check_compressed(match: Match) -> None:
    for name, tensor in match.weights.items():
        if name.endswith(".smoothing"):
            raise CheckpointError(f"compressed-tensors has no place for {name}. Choose the modelopt or trtllm format.")
        if isinstance(tensor, QuantizedTensor) and tensor.shape[1] % (tensor.scheme.group or 1):
            raise CheckpointError(
                f"{name} has {tensor.shape[1]} inputs, which groups of {tensor.scheme.group} do not divide. "
                "Choose another group size."
            )
    if match.spec.cache_scales and not match.family.names["k"].endswith(("k_proj", "qkv_proj")):
        raise CheckpointError(
            f"compressed-tensors has no KV-cache scales for {match.family.architecture}. Leave the cache unquantized."
        )


def encode_compressed(match: Match, tensors: Weights, linears: list[str]) -> tuple[dict[str, Tensor], Fields]:
    """`tensors` and `linears`, which are all the linear layers, are named as transformers names them."""
    dtype = match.weights["tokens.weight"].dtype
    stored, members = dict(tensors), defaultdict(list)
    for module in linears:
        if isinstance(matrix := tensors.get(f"{module}.weight"), QuantizedTensor):
            del stored[f"{module}.weight"]
            group, parts = _encode(matrix, dtype, _format(matrix.scheme, module, match.family))
            stored |= {f"{module}.{key}": part for key, part in parts.items()}
            members[json.dumps(group)].append(module)
    for layer, scales in enumerate(match.spec.cache_scales):
        attention = stored_name(match.family, match.spec, f"layers.{layer}.k").rpartition(".")[0]
        stored |= {f"{attention}.{kind}_scale": scalar(scale, (1,)) for kind, scale in zip("kv", scales, strict=True)}

    groups = [{"targets": modules, **json.loads(group)} for group, modules in members.items()]
    formats = {group["format"] for group in groups} or {"dense"}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "config_groups": {f"group_{number}": group for number, group in enumerate(_with_short_targets(groups))},
        "ignore": [module for module in linears if f"{module}.weight_scale" not in stored],
        "kv_cache_scheme": _arguments("fp8", "tensor") if match.spec.cache_scales else None,
    }
    return stored, config


def _encode(matrix: QuantizedTensor, dtype: np.dtype[Any], layout: str) -> tuple[Fields, dict[str, Tensor]]:
    scheme, (rows, columns), read = matrix.scheme, matrix.shape, matrix.read_stored
    sample, inputs = read(), scheme.inputs
    one_scale = scheme.element == "fp8" and inputs and inputs.scale and sample.scales.min() == sample.scales.max()
    strategy = "group" if scheme.group else "tensor" if one_scale else "channel"
    scale_shape = (1,) if strategy == "tensor" else sample.scales.shape
    scale_type = dtype if (sample.scales.astype(dtype) == sample.scales).all() else np.dtype(np.float32)
    scale_rows, bits = scale_shape[0], ELEMENTS[scheme.element][0]

    def read_zeros() -> Any:
        return read().zeros

    parts = {
        "weight_scale": Tensor(
            scale_shape, scale_type, lambda: read().scales[:scale_rows].astype(scale_type).reshape(scale_shape)
        )
    }
    if layout == "pack-quantized":
        words = (rows, math.ceil(columns * bits / 32))
        parts["weight_packed"] = Tensor(words, _INT32, lambda: pack_words(read().codes, bits))
        parts["weight_shape"] = Tensor.of(np.array(matrix.shape, np.int64))
        zeros = Tensor(
            (math.ceil(rows * bits / 32), *scale_shape[1:]), _INT32, lambda: pack_words(read_zeros().T, bits).T
        )
    else:
        parts["weight"] = Tensor(matrix.shape, CODE_TYPES[scheme.element], lambda: read().codes)
        zeros = Tensor(scale_shape, _INT8, read_zeros)
    if sample.zeros is not None:
        parts["weight_zero_point"] = zeros
    if inputs and inputs.scale:
        parts["input_scale"] = scalar(inputs.scale, (1,))
    weights = _arguments(scheme.element, strategy) | {"symmetric": sample.zeros is None, "group_size": scheme.group}
    activations = inputs and _arguments(inputs.element, "tensor" if inputs.scale else "token")
    return {"format": layout, "weights": weights, "input_activations": activations}, parts


def _format(scheme: Scheme, module: str, family: Family) -> str:
    if scheme.element == "fp8":
        return "float-quantized"
    if ".experts." in module:  # transformers takes their integers only packed
        return "pack-quantized"
    if family.model_type == "falcon":  # and fails on this family's layers unless they have a `weight`
        return "int-quantized"
    return "int-quantized" if scheme.inputs and scheme.inputs.element == "int8" else "pack-quantized"


def _arguments(element: str, strategy: str) -> Fields:
    bits, kind = ELEMENTS[element]
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, "dynamic": strategy == "token"}


def _with_short_targets(groups: list[Fields]) -> list[Fields]:
    if len(groups) == 1:
        return [groups[0] | {"targets": ["Linear"]}]
    with_experts = [group for group in groups if any(".experts." in module for module in group["targets"])]
    if len(with_experts) == 1:  # transformers finds the experts' scheme by a pattern that mentions them
        others = [module for module in with_experts[0]["targets"] if ".experts." not in module]
        with_experts[0]["targets"] = [_EXPERTS, *others]
    return groups
