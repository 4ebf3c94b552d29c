"""Telling how a Hugging Face folder is quantized, and undoing that for a reader who wants plain weights."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.quantized.compressed_reading import decode_compressed
from unmoor.checkpoint.quantized.matrices import fused_layers
from unmoor.checkpoint.quantized.modelopt_folder import QUANT_CONFIG, decode_modelopt, quantization_in
from unmoor.checkpoint.quantized.stored import CacheScales, take_cache_scales
from unmoor.checkpoint.record import Checkpoint
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor, Weights, input_treatment

ADAPTER_REFUSAL = (
    "An adapter cannot be merged into stored integers. Pass --adapter to `unmoor quantize` with the original model, "
    "or expand this one with `unmoor convert` first."
)


def layout_of(folder: Path, config: Config) -> str | None:
    """For people: "compressed-tensors" or "Model Optimizer". None if the folder is not quantized."""
    method = config.part("quantization_config").values.get("quant_method")
    if method == "compressed-tensors":
        return "compressed-tensors"
    if method == "modelopt" or (folder / QUANT_CONFIG).exists():
        return "Model Optimizer"
    remedy = "It reads compressed-tensors and modelopt. Open the unquantized model, and pass --quantize."
    if method:
        raise CheckpointError(
            f"Unmoor does not implement the quantization_config with quant_method {method!r}. {remedy}"
        )
    for key in filter(config.flag, ("quantization_config", "quantization", "compression_config")):
        config.refuse(key, remedy)
    return None


def decode_folder(folder: Path, config: Config, tensors: dict[str, Tensor], layers: int) -> CacheScales:
    """Replaces the stored parts of each quantized layer by one `.weight`, and takes out the scales of the cache."""
    described = config.part("quantization_config")
    if layout_of(folder, config) == "compressed-tensors":
        cached = decode_compressed(described, tensors)
    elif (folder / QUANT_CONFIG).exists():
        cached = decode_modelopt(Config.read(folder / QUANT_CONFIG).part("quantization"), tensors)
    else:
        cached = decode_modelopt(quantization_in(described), tensors)
    return take_cache_scales(tensors, layers) if cached else ()


def with_shared_inputs(checkpoint: Checkpoint) -> Checkpoint:
    """Back ends prepare an input once for all its layers. Model Optimizer can smooth gate and up differently."""
    weights, unlike = checkpoint.weights, []
    for layers in fused_layers(weights):
        try:
            input_treatment(weights, layers)
        except CheckpointError:
            unlike += layers
    if not unlike:
        return checkpoint
    logging.getLogger(__name__).warning(
        "%d layers scale a shared input differently, so they are expanded to floats, with unrounded inputs.",
        len(unlike),
    )
    return replace(checkpoint, weights=_expand(weights, unlike))


def expanded(checkpoint: Checkpoint) -> Checkpoint:
    """The weights that the stored ones stand for. Neither inputs nor the cache are rounded."""
    weights = _expand(checkpoint.weights, [layer for layers in fused_layers(checkpoint.weights) for layer in layers])
    return replace(checkpoint, spec=replace(checkpoint.spec, cache_scales=()), weights=weights)


def _expand(source: Weights, layers: list[str]) -> dict[str, Tensor]:
    """To the model's type of float, with the smoothing folded in."""
    weights, dtype = dict(source), source["tokens.weight"].dtype

    def read(matrix: Tensor, smoothing: Tensor | None) -> NDArray[Any]:
        return np.asarray(matrix.read() * (smoothing.read().astype(np.float32) if smoothing else 1), dtype)

    for layer in layers:
        matrix, smoothing = source[f"{layer}.weight"], weights.pop(f"{layer}.smoothing", None)
        weights[f"{layer}.weight"] = Tensor(matrix.shape, dtype, partial(read, matrix, smoothing))
    return weights
