"""Llamas with random weights, made in memory, for the GPU's benchmark and tests."""

import functools
import zlib
from dataclasses import replace

import ml_dtypes
import numpy as np

from unmoor.model.graph import build_graph, weight_shapes
from unmoor.model.quantization import Quantized, Rounding, Scheme
from unmoor.model.spec import Llama3Scaling, Rotary, Spec
from unmoor.model.weights import QuantizedTensor, Tensor

_8B = Spec(
    family="llama",
    vocab_size=128256,
    context_length=8192,
    hidden_size=4096,
    layers=32,
    heads=32,
    kv_heads=8,
    head_size=128,
    ffn_size=14336,
    norm="rms",
    rotary=Rotary(128, 500_000.0),
    activation="silu",
    gated=True,
)
SHAPES = {
    "llama-3.2-1b": replace(
        _8B,
        hidden_size=2048,
        layers=16,
        head_size=64,
        ffn_size=8192,
        rotary=Rotary(64, 500_000.0, llama3=Llama3Scaling(32.0)),
        tied_embeddings=True,
    ),
    "llama-3-8b": _8B,
    "tiny": replace(
        _8B, vocab_size=320, hidden_size=64, layers=1, heads=4, kv_heads=1, head_size=16, ffn_size=64, rotary=Rotary(16)
    ),
}
# Each format's scheme for the blocks' matrices, and its options for what is still in floats.
FORMATS = {
    "bf16": (None, {}),
    "fp8": (Scheme("fp8", inputs=Rounding("fp8", 0.05)), {}),
    "int8": (None, {"quantize": "int8"}),
    "int4": (None, {"quantize": "int4"}),
}


def _noise(name, shape, spread, dtype):
    """A prime number of random values, repeated: drawing billions would take minutes."""
    pool = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(min(np.prod(shape), 1_000_003), np.float32)
    return np.resize((pool * spread).astype(dtype), shape)


def _fp8(name, shape):
    scales = np.full((shape[0], 1), shape[1] ** -0.5 / 50, np.float32)
    return Quantized(_noise(name, shape, 50, ml_dtypes.float8_e4m3fn), scales)


def random_llama(spec, scheme=None):
    bfloat16, weights = np.dtype(ml_dtypes.bfloat16), {}
    for name, shape in weight_shapes(spec).items():
        if len(shape) == 1:
            tensor = Tensor.of(np.ones(shape, bfloat16))
        elif scheme and name.startswith("layers"):
            tensor = QuantizedTensor.lazy(shape, scheme, functools.partial(_fp8, name, shape))
        else:
            tensor = Tensor(shape, bfloat16, functools.partial(_noise, name, shape, shape[1] ** -0.5, bfloat16))
        if name != "head" or not spec.tied_embeddings:
            weights[f"{name}.weight"] = tensor
    return build_graph(spec, weights)
