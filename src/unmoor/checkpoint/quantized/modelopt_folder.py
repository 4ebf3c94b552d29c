"""Model Optimizer's Hugging Face layout: the usual folder, with `hf_quant_config.json`."""

import numpy as np

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.huggingface.family import Fields
from unmoor.checkpoint.huggingface.layout import stored_name
from unmoor.checkpoint.huggingface.matching import Match
from unmoor.checkpoint.quantized import modelopt
from unmoor.checkpoint.quantized.matrices import fused_layers
from unmoor.checkpoint.quantized.provenance import producer
from unmoor.checkpoint.quantized.stored import Module, scalar
from unmoor.model.weights import QuantizedTensor, Tensor, Weights

QUANT_CONFIG = "hf_quant_config.json"
_STATIC_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}


def encode_modelopt(match: Match, tensors: Weights) -> dict[str, Tensor]:
    """`tensors` are named as transformers names them."""
    family, spec, stored = match.family, match.spec, dict(tensors)
    for layers in fused_layers(match.weights):
        siblings = [match.weights[f"{layer}.weight"] for layer in layers]
        for layer in layers:
            module = stored_name(family, spec, layer)
            if isinstance(matrix := tensors[f"{module}.weight"], QuantizedTensor):
                parts = modelopt.encode_linear(module, matrix, modelopt.HUGGINGFACE, siblings)
                if smoothing := match.weights.get(f"{layer}.smoothing"):
                    parts["pre_quant_scale"] = smoothing
                elif matrix.scheme.element == "int8":  # Model Optimizer leaves it out only where AWQ was folded
                    parts["pre_quant_scale"] = Tensor.of(np.ones(matrix.shape[1], match.weights["tokens.weight"].dtype))
                stored |= {f"{module}.{key}": part for key, part in parts.items()}
    for number, scales in enumerate(spec.cache_scales):
        for kind, scale in zip("kv", scales, strict=True):
            stored[f"{stored_name(family, spec, f'layers.{number}.{kind}')}.{kind}_scale"] = scalar(scale, ())
    return stored


def modelopt_documents(quantization: Fields, excluded: list[str]) -> tuple[Fields, Fields]:
    """`hf_quant_config.json`, and the `quantization_config` that repeats it in config.json."""
    config = {"quant_method": "modelopt", "producer": producer(), "ignore": excluded}
    config |= {key: quantization[key] for key in ("quant_algo", "group_size") if quantization.get(key)}
    if quantization["quant_algo"] == "FP8":
        group = {"input_activations": _STATIC_FP8, "weights": _STATIC_FP8, "targets": ["Linear"]}
        config["config_groups"] = {"group_0": group}
    if quantization["kv_cache_quant_algo"]:
        config["kv_cache_scheme"] = _STATIC_FP8
    return {"producer": producer(), "quantization": {**quantization, "exclude_modules": excluded}}, config


def quantization_in(config: Config) -> Config:
    """What `hf_quant_config.json` would say, for a folder that has only the `quantization_config`."""
    cache = config.values.get("kv_cache_scheme")
    return Config({"kv_cache_quant_algo": "FP8" if cache == _STATIC_FP8 else cache and str(cache), **config.values})


def decode_modelopt(quantization: Config, tensors: dict[str, Tensor]) -> bool:
    """Makes each quantized layer of `tensors` a `.weight` and perhaps a `.smoothing`; tells if the cache is FP8."""
    scheme, cached = modelopt.read_quantization(quantization)
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        if scheme and modelopt.is_quantized(module := Module(name, tensors), scheme, modelopt.HUGGINGFACE):
            tensors[f"{name}.weight"], smoothing = modelopt.decode_linear(module, scheme, modelopt.HUGGINGFACE)
            if smoothing:
                tensors[f"{name}.smoothing"] = smoothing
    return cached
