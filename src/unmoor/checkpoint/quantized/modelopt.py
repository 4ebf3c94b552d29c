"""Model Optimizer's algorithms and linear layers. Its Hugging Face layout and TensorRT-LLM's differ in their names."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.huggingface.family import Fields
from unmoor.checkpoint.quantized.matrices import regroup
from unmoor.checkpoint.quantized.packing import pack_row_pairs, unpack_row_pairs
from unmoor.checkpoint.quantized.stored import CODE_TYPES, Module, checked_matrix, scalar
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

_STATIC = 1.0  # stands for the scale that each layer has for its inputs
_GROUPED = 128  # stands for the checkpoint's group size
ALGORITHMS = {
    "FP8": Scheme("fp8", inputs=Rounding("fp8", _STATIC)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", inputs=Rounding("fp8")),
    "W8A8_SQ_PER_CHANNEL": Scheme("int8", inputs=Rounding("int8", _STATIC)),
    "W4A16_AWQ": Scheme("int4", _GROUPED),
    "W4A8_AWQ": Scheme("int4", _GROUPED, inputs=Rounding("fp8", _STATIC)),
}
REMEDY = "Choose the algorithm int4_awq, w4a8_awq, int8, int8_sq, fp8 or fp8_dynamic, or the compressed-tensors format."
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Spelling:
    weight_scale: str
    dynamic_weight_scale: str  # its name where the inputs are rounded for each token
    second_scale: str
    input_scale: str
    smoothing: str
    packed_type: np.dtype[Any]
    scalar_shape: tuple[int, ...]


HUGGINGFACE = Spelling(
    "weight_scale", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", np.dtype(np.uint8), ()
)
TRTLLM = Spelling(
    "weights_scaling_factor",
    "per_channel_scale",
    "weights_scaling_factor_2",
    "activation_scaling_factor",
    "prequant_scaling_factor",
    np.dtype(np.int8),
    (1,),
)


def algorithm_of(scheme: Scheme) -> str | None:
    inputs = scheme.inputs and replace(scheme.inputs, scale=scheme.inputs.scale and _STATIC)
    plain = replace(scheme, group=scheme.group and _GROUPED, inputs=inputs)
    return next((name for name, known in ALGORITHMS.items() if known == plain), None)


def with_one_algorithm(weights: Weights, cached: bool) -> tuple[dict[str, Tensor], Fields]:
    """The weights with one size of group, and the `quantization` that describes them."""
    matrices = {name: tensor for name, tensor in weights.items() if isinstance(tensor, QuantizedTensor)}
    algorithms = {algorithm_of(matrix.scheme) for matrix in matrices.values()}
    if None in algorithms or len(algorithms) > 1:
        raise CheckpointError(f"This format has no algorithm for how these layers are quantized. {REMEDY}")
    for name in weights:
        weight = matrices.get(name.replace(".smoothing", ".weight"))
        if name.endswith(".smoothing") and (weight is None or weight.scheme.element == "fp8"):
            raise CheckpointError(f"This format has no place for {name}: it smooths only integer layers.")
    quantization: Fields = {
        "quant_algo": next(iter(algorithms), None),
        "kv_cache_quant_algo": "FP8" if cached else None,
    }
    if group := math.gcd(*(matrix.scheme.group or 0 for matrix in matrices.values())):
        for name, matrix in matrices.items():
            if matrix.shape[0] % 2 or matrix.shape[1] % group:
                raise CheckpointError(
                    f"{name} is {matrix.shape[0]} by {matrix.shape[1]}, but this format needs pairs of rows and whole "
                    f"groups of {group}. Choose another group size, or an 8-bit algorithm."
                )
        matrices = {name: regroup(matrix, group) for name, matrix in matrices.items()}
        quantization |= {"group_size": group, "has_zero_point": False, "pre_quant_scale": True}
    return {**weights, **matrices}, quantization


def warn_of_group(quantization: Fields) -> None:
    if (group := quantization.get("group_size", 128)) not in (64, 128):
        logging.getLogger(__name__).warning(
            "TensorRT-LLM's kernels take groups of 64 or 128, and these have %d.", group
        )


def encode_linear(
    name: str, matrix: QuantizedTensor, spelling: Spelling, siblings: Sequence[Tensor] = ()
) -> dict[str, Tensor]:
    """`siblings` are the matrices that an engine fuses with this one."""
    scheme, (rows, columns), algorithm = matrix.scheme, matrix.shape, algorithm_of(matrix.scheme)
    shape = (
        (rows, columns // scheme.group) if scheme.group else spelling.scalar_shape if algorithm == "FP8" else (rows,)
    )

    def read_scales() -> NDArray[Any]:
        stored = matrix.read_stored()
        if stored.zeros is not None and stored.zeros.any():
            raise CheckpointError(f"{name} has zero points, for which this format has no place. {REMEDY}")
        if algorithm == "FP8" and stored.scales.min() != stored.scales.max():
            raise CheckpointError(f"{name} has several scales, but this format's FP8 has one. {REMEDY}")
        return (stored.scales[0] if algorithm == "FP8" else stored.scales).reshape(shape)

    def read_second_scale() -> NDArray[Any]:
        """Kernels turn the weights into FP8 under this scale, so the code -8 in the widest group must fit in 448."""
        fused = [each for each in (matrix, *siblings) if isinstance(each, QuantizedTensor)]
        widest = max(np.abs(each.read_stored().scales).max() for each in fused)
        return np.full(spelling.scalar_shape, widest * 8 / 448, np.float32)

    parts = {_scale_name(scheme, spelling): Tensor(shape, _FLOAT32, read_scales)}
    if scheme.element == "int4":
        packed = spelling.packed_type
        parts["weight"] = Tensor(
            (rows // 2, columns), packed, lambda: pack_row_pairs(matrix.read_stored().codes).view(packed)
        )
    else:
        parts["weight"] = Tensor(matrix.shape, CODE_TYPES[scheme.element], lambda: matrix.read_stored().codes)
    if scheme.inputs and scheme.inputs.scale:
        parts[spelling.input_scale] = scalar(scheme.inputs.scale, spelling.scalar_shape)
    if algorithm == "W4A8_AWQ":
        parts[spelling.second_scale] = Tensor(spelling.scalar_shape, _FLOAT32, read_second_scale)
    return parts


def read_quantization(quantization: Config) -> tuple[Scheme | None, bool]:
    """The scheme of the quantized layers, and whether the KV cache is quantized."""
    if quantization.get("kv_cache_quant_algo", str, "FP8") != "FP8":
        quantization.refuse("kv_cache_quant_algo", "It reads FP8.")
    if quantization.flag("has_zero_point"):
        quantization.refuse("has_zero_point")
    scheme = None
    if quantization.flag("quant_algo"):
        if (scheme := ALGORITHMS.get(quantization.get("quant_algo", str))) is None:
            quantization.refuse("quant_algo", f"It reads {', '.join(ALGORITHMS)}.")
        scheme = replace(scheme, group=scheme.group and quantization.size("group_size", _GROUPED))
    return scheme, quantization.flag("kv_cache_quant_algo")


def is_quantized(module: Module, scheme: Scheme, spelling: Spelling) -> bool:
    return _scale_name(scheme, spelling) in module


def decode_linear(module: Module, scheme: Scheme, spelling: Spelling) -> tuple[QuantizedTensor, Tensor | None]:
    """The matrix, and the layer's smoothing."""
    algorithm, (rows, columns) = algorithm_of(scheme), module.matrix_shape("weight")
    # Older releases store FP8 as bytes, and either kind of byte holds a pair of int4.
    types = ["int8", "uint8" if scheme.element == "int4" else CODE_TYPES[scheme.element].name]
    stored = module.take("weight", (rows, columns), types)
    rows *= 2 if scheme.element == "int4" else 1

    def read_codes() -> NDArray[Any]:
        codes = stored.read().view(CODE_TYPES[scheme.element])
        return unpack_row_pairs(codes) if scheme.element == "int4" else codes

    shape = () if algorithm == "FP8" else (rows, math.ceil(columns / (scheme.group or columns)))
    scales = module.take(_scale_name(scheme, spelling), shape)
    if scheme.inputs and scheme.inputs.scale:
        scheme = replace(scheme, inputs=replace(scheme.inputs, scale=module.scale(spelling.input_scale)))
    if algorithm == "W4A8_AWQ":
        module.scale(spelling.second_scale)  # only kernels that multiply in FP8 need it
    smoothing = module.take(spelling.smoothing, (columns,)) if spelling.smoothing in module else None
    return checked_matrix(module.name, (rows, columns), scheme, read_codes, scales.read), smoothing


def without_idle_smoothing(weights: Weights) -> dict[str, Tensor]:
    """These layouts store factors of one for a layer that is not smoothed."""

    def is_idle(name: str) -> bool:
        if not np.isfinite(factors := weights[name].read()).all():
            raise CheckpointError(f"{name} is not finite. Quantize the model again.")
        return bool((factors == 1).all())

    return {name: tensor for name, tensor in weights.items() if not (name.endswith(".smoothing") and is_idle(name))}


def _scale_name(scheme: Scheme, spelling: Spelling) -> str:
    return spelling.dynamic_weight_scale if scheme.inputs and not scheme.inputs.scale else spelling.weight_scale
