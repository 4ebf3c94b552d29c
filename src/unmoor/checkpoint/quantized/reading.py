"""Telling how a Hugging Face folder is quantized, and undoing that for a reader who wants plain weights."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.quantized.compressed_reading import decode_compressed
from unmoor.checkpoint.quantized.modelopt_folder import QUANT_CONFIG, decode_modelopt, quantization_in
from unmoor.checkpoint.quantized.stored import CacheScales, take_cache_scales
from unmoor.checkpoint.record import Checkpoint
from unmoor.errors import CheckpointError
from unmoor.model.weights import QuantizedTensor, Tensor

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


def expanded(checkpoint: Checkpoint) -> Checkpoint:
    """The weights that the stored ones stand for, in the model's type of float. Inputs and cache are not rounded."""
    source, dtype = checkpoint.weights, checkpoint.weights["tokens.weight"].dtype

    def read(name: str) -> NDArray[Any]:
        smoothing = source.get(name.replace(".weight", ".smoothing"))
        return np.asarray(source[name].read() * (smoothing.read().astype(np.float32) if smoothing else 1), dtype)

    weights = {
        name: Tensor(tensor.shape, dtype, partial(read, name)) if isinstance(tensor, QuantizedTensor) else tensor
        for name, tensor in source.items()
        if not name.endswith(".smoothing")
    }
    return replace(checkpoint, spec=replace(checkpoint.spec, cache_scales=()), weights=weights)
