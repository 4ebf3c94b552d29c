"""Small models with random weights."""

import numpy as np

from unmoor.model.graph import build_graph, weight_shapes
from unmoor.model.spec import Rotary, Spec
from unmoor.model.weights import Tensor

LLAMA = Spec(
    family="llama",
    vocab_size=301,
    context_length=256,
    hidden_size=72,
    layers=2,
    heads=6,
    kv_heads=2,
    head_size=12,
    ffn_size=100,
    norm="rms",
    rotary=Rotary(12),
    activation="silu",
    gated=True,
)


def random_graph(spec=LLAMA, biases=False, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {}
    for name, shape in weight_shapes(spec).items():
        is_norm, is_table = len(shape) == 1, name in ("tokens", "positions", "token_types")
        if name != "head" or not spec.tied_embeddings:
            noise = rng.standard_normal(shape, np.float32)
            arrays[f"{name}.weight"] = (not spec.norm_plus_one) + noise / 10 if is_norm else noise * shape[1] ** -0.5
        if biases and not is_table:
            arrays[f"{name}.bias"] = rng.standard_normal(shape[0]) / 10
    return build_graph(spec, {name: Tensor.of(array.astype(dtype)) for name, array in arrays.items()})
