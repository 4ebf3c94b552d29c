"""The quantized layers of a compressed-tensors checkpoint, whichever tool wrote it."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.huggingface.patterns import first_matches
from unmoor.checkpoint.quantized.compressed_writing import ELEMENTS
from unmoor.checkpoint.quantized.packing import unpack_words
from unmoor.checkpoint.quantized.stored import CODE_TYPES, Module, checked_matrix
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor

logger = logging.getLogger(__name__)

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_INTEGERS = ("int32", "int64")


@dataclass(frozen=True)
class _Group:
    """One of `config_groups`."""

    scheme: Scheme  # a static scale of the inputs is each layer's own, and is left out here
    static_inputs: bool
    rows_to_a_scale: int | None  # None is one scale for the matrix
    symmetric: bool


def decode_compressed(config: Config, tensors: dict[str, Tensor]) -> bool:
    """Makes each quantized layer of `tensors` one `.weight`, and tells whether the KV cache is quantized."""
    if config.get("quantization_status", str, "compressed") != "compressed":
        config.refuse("quantization_status", "Save the model with save_compressed=True.")
    if config.part("sparsity_config").get("format", str, "dense") != "dense":
        config.refuse("sparsity_config", "Save the model without sparse compression.")
    groups = config.part("config_groups")
    by_target: dict[str, _Group] = {}
    for name in groups.values:
        group = _read_group(groups.part(name), config)
        by_target |= dict.fromkeys(_names(groups.part(name), "targets"), group)
    _check_transforms(config.part("transform_config").part("config_groups"))
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    by_pattern = _by_pattern(by_target, modules)
    scattered = 0
    for name in modules:
        if (own := by_target.get(name) or by_pattern.get(name) or by_target.get("Linear")) is None:
            raise CheckpointError(f"{name} is quantized, but none of config_groups has it among its targets.")
        tensors[f"{name}.weight"] = weight = _decode(Module(name, tensors), own)
        scattered += not isinstance(weight, QuantizedTensor)
    if scattered:
        logger.warning(
            "%d layers have actorder=group, and are expanded to float32. Pass --quantize to shrink them.", scattered
        )
    if config.flag("kv_cache_scheme") and _read_inputs(config.part("kv_cache_scheme")) != (Rounding("fp8"), True):
        config.refuse("kv_cache_scheme", "It reads FP8 with one static scale.")
    return config.flag("kv_cache_scheme")


def _read_group(group: Config, whole: Config) -> _Group:
    if (holder := group if group.flag("format") else whole).get("format", str) not in _FORMATS:
        holder.refuse("format", f"It reads {', '.join(_FORMATS)}.")
    if group.flag("output_activations"):
        group.refuse("output_activations")
    if not group.flag("weights"):
        group.refuse("weights")
    weights = group.part("weights")
    element, symmetric = _element(weights), weights.get("symmetric", bool, True)
    if weights.flag("dynamic"):
        weights.refuse("dynamic")
    if element == "fp8" and not symmetric:
        weights.refuse("symmetric")
    rows: int | None
    match weights.get("strategy", str):
        case "tensor":
            rows, columns = None, None
        case "channel":
            rows, columns = 1, None
        case "group":
            rows, columns = 1, weights.size("group_size")
        case "block" if symmetric:
            block = weights.get("block_structure", list)
            if len(block) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in block):
                weights.refuse("block_structure")
            rows, columns = block
        case _:
            weights.refuse("strategy", "It reads tensor, channel, group and block.")
    inputs, static = _read_inputs(group.part("input_activations")) if group.flag("input_activations") else (None, False)
    scheme = Scheme(element, columns, inputs, byte_zeros=element == "int8" and not symmetric)
    return _Group(scheme, static, rows, symmetric)


def _read_inputs(arguments: Config) -> tuple[Rounding | None, bool]:
    """The rounding, and whether its scale is stored."""
    element, strategy = _element(arguments), arguments.get("strategy", str, "tensor")
    if element == "int4":
        arguments.refuse("num_bits", "Inputs may have 8 bits, or be left as they are.")
    if not arguments.get("symmetric", bool, True):
        arguments.refuse("symmetric")
    if (strategy, arguments.flag("dynamic")) == ("group", True):
        logger.warning("This checkpoint rounds its inputs in groups at run time. Unmoor leaves them unrounded.")
        return None, False
    if strategy != ("token" if arguments.flag("dynamic") else "tensor"):
        arguments.refuse("strategy", "It reads a static scale for the tensor, or a dynamic one for each token.")
    return Rounding(element), strategy == "tensor"


def _element(arguments: Config) -> Literal["int4", "int8", "fp8"]:
    kind = (arguments.get("num_bits", int, 8), arguments.get("type", str, "int").lower())
    for element, known in ELEMENTS.items():
        if kind == known:
            return cast(Literal["int4", "int8", "fp8"], element)
    raise CheckpointError(
        f"{arguments.file} has num_bits {kind[0]} of type {kind[1]}, which Unmoor does not implement. "
        "It reads int4, int8 and FP8."
    )


def _decode(module: Module, group: _Group) -> Tensor:
    scheme = group.scheme
    if scheme.inputs and group.static_inputs:
        scheme = replace(scheme, inputs=replace(scheme.inputs, scale=module.scale("input_scale")))
    bits, packed = ELEMENTS[scheme.element][0], "weight_packed" in module and scheme.element != "fp8"
    if packed:
        rows, columns = (max(size, 1) for size in module.take("weight_shape", (2,), _INTEGERS).read().tolist())
        words = module.take("weight_packed", (rows, math.ceil(columns * bits / 32)), ["int32"])
        codes = Tensor((rows, columns), CODE_TYPES["int8"], lambda: unpack_words(words.read(), bits, columns))
    else:
        rows, columns = module.matrix_shape("weight")
        codes = module.take("weight", (rows, columns), [CODE_TYPES[scheme.element].name])
    height = min(group.rows_to_a_scale or rows, rows)
    shape = (math.ceil(rows / height), math.ceil(columns / (scheme.group or columns)))
    scales = module.take("weight_scale", shape)

    def read_scales() -> NDArray[Any]:
        return np.asarray(scales.read()[np.arange(rows) // height])

    read_zeros = None
    if not group.symmetric and packed and module.peek("weight_zero_point").dtype == np.int32:
        zero_words = module.take("weight_zero_point", (math.ceil(rows * bits / 32), shape[1]), ["int32"])
        read_zeros = Tensor(shape, codes.dtype, lambda: unpack_words(zero_words.read().T, bits, rows).T).read
    elif not group.symmetric:
        read_zeros = module.take("weight_zero_point", shape, ["int8"]).read
    matrix = checked_matrix(module.name, (rows, columns), scheme, codes.read, read_scales, read_zeros)
    return _in_stored_order(matrix, module) if "weight_g_idx" in module else matrix


def _in_stored_order(matrix: QuantizedTensor, module: Module) -> Tensor:
    """With `actorder: group`, a group's columns lie anywhere in the row, which no back end keeps compressed."""
    scheme, columns = matrix.scheme, matrix.shape[1]
    groups = module.take("weight_g_idx", (columns,), _INTEGERS).read()
    contiguous = np.arange(columns) // (scheme.group or columns)
    if (groups == -1).all() or (groups == contiguous).all():
        return matrix
    if scheme.inputs or (np.sort(groups) != contiguous).any():
        raise CheckpointError(f"Unmoor cannot apply {module.name}.weight_g_idx. Quantize with actorder=weight.")

    def read() -> NDArray[Any]:
        stored = matrix.read_stored()
        values = stored.codes.astype(np.float32) - (0 if stored.zeros is None else stored.zeros[:, groups])
        return np.asarray(values * stored.scales[:, groups], np.float32)

    return Tensor(matrix.shape, np.dtype(np.float32), read)


def _check_transforms(groups: Config) -> None:
    """One that only multiplies weights was folded into them before they were quantized."""
    for name in groups.values:
        for step in groups.part(name).get("apply", list, []):
            if not isinstance(step, dict) or step.get("location") not in ("weight_input", "weight_output"):
                raise CheckpointError(
                    f"The transform {name} in transform_config acts at run time, which Unmoor does not implement. "
                    "It reads only transforms that are folded into the weights."
                )


def _names(config: Config, key: str) -> list[str]:
    if not all(isinstance(name, str) for name in config.get(key, list, [])):
        config.refuse(key)
    return config.get(key, list, [])


def _by_pattern(by_target: dict[str, _Group], modules: list[str]) -> dict[str, _Group]:
    targets = [target for target in by_target if target.startswith("re:")]
    try:
        found = first_matches([target.removeprefix("re:") for target in targets], modules)
    except ValueError as error:
        raise CheckpointError(f"config.json has targets that cannot be used. {error}") from error
    return {module: by_target[targets[index]] for module, index in found.items()}
