"""Small graphs that between them have every feature, and steps that take every path through a back end."""

from dataclasses import replace

import numpy as np

from tests.backends.test_arithmetic import SPECS as FAMILIES
from tests.backends.test_stored import COMPRESSED, random_quantized
from tests.tiny import LLAMA, random_graph
from unmoor.backends.protocol import Span
from unmoor.model.graph import build_graph
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.spec import Experts, Rotary
from unmoor.model.weights import Tensor

SPECS = {name: spec for name, spec in FAMILIES.items() if name != "wide"}
SPECS["normed heads, layer norm"] = replace(FAMILIES["gpt"], qk_norm=True, rotary=Rotary(8), norm_plus_one=True)
TOKENS = np.random.default_rng(0).integers(0, LLAMA.vocab_size, 160).tolist()
SCHEMES = [*COMPRESSED, Scheme("int4", 24), Scheme("fp8", 128), Scheme("fp8", inputs=Rounding("fp8", 0.004))]

_MIXED = {
    "q": Scheme("int4", 32),
    "k": Scheme("int8"),
    "v": Scheme("int8"),
    "attention_out": Scheme("int4", 32),  # a group straddles two ranks
    "gate": Scheme("fp8"),
    "up": Scheme("fp8"),
    "down": Scheme("int8", inputs=Rounding("int8")),  # a token's scale depends on both ranks' inputs
    "head": Scheme("int8"),
}


def quantized_graph(spec=LLAMA):
    rng, weights = np.random.default_rng(0), dict(random_graph(spec, biases=True).weights)
    for name, tensor in list(weights.items()):
        *_, role, kind = name.split(".")
        if kind == "weight" and role in _MIXED:
            weights[name] = random_quantized(tensor.shape, _MIXED[role], rng)
    smoothing = rng.uniform(0.5, 2, spec.heads * spec.head_size).astype(np.float32)
    return build_graph(spec, weights | {"layers.0.attention_out.smoothing": Tensor.of(smoothing)})


def mixture_graph():
    """Its one key-value head is copied to each rank, and its tied vocabulary does not divide evenly."""
    spec = replace(LLAMA, kv_heads=1, tied_embeddings=True, block="parallel", experts=Experts(3, 2, renormalize=True))
    return random_graph(spec, biases=True)


def all_logits(backend):
    """Two prompts, the rest of one beside a decoded token, and a decode step with a draft and a row of padding."""
    per = 32 // backend.block_size
    one, other = [b for n in (4, 0, 2, 5, 6) for b in range(n * per, (n + 1) * per)], range(3 * per, 4 * per)
    if not backend.spec.causal:
        steps = [[Span(TOKENS[:70], 0, one, 70, [0] * 30 + [1] * 40), Span(TOKENS[70:73], 0, other, 3)]]
    else:
        steps = [
            [Span(TOKENS[:45], 0, one, 45), Span(TOKENS[150:153], 0, other, 0)],
            [Span(TOKENS[153:154], 3, other, 1), Span(TOKENS[45:70], 45, one, 20)],
            [Span(TOKENS[70:72], 70, one, 2), Span(TOKENS[154:155], 4, other, 1)],
        ]
    return np.concatenate([backend.logits(spans).numpy() for spans in steps])


def row_errors(got, wanted):
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
