"""The kernels against NumPy, on every instruction set."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.backends.targets import every_byte_dot, every_target, with_targets
from tests.reference import ReferenceBackend, reference_logits
from tests.tiny import LLAMA, random_graph
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.model.graph import build_graph
from unmoor.model.spec import Experts, Llama3Scaling, Rotary
from unmoor.model.weights import Tensor

GPT = replace(LLAMA, kv_heads=6, norm="layer", rotary=None, activation="gelu_tanh", gated=False, tied_embeddings=True)
BERT = replace(GPT, causal=False, block="post_norm", embedding_norm=True, token_types=2, head="masked_lm")
SPECS = {
    "llama": LLAMA,
    "gpt": GPT,
    "bert": replace(BERT, activation="gelu"),
    "partial rotary, 1 + w": replace(GPT, rotary=Rotary(6), norm_plus_one=True, activation="relu2"),
    "interleaved, scaled": replace(LLAMA, rotary=Rotary(8, 500.0, True, 2.0, Llama3Scaling(original_context=32))),
    "q and k norms, wide heads": replace(LLAMA, qk_norm=True, head_size=80, rotary=Rotary(80), embedding_scale=3.0),
    "windows": replace(LLAMA, windows=(5, 37), attention_scale=0.7),
    "one kv head, parallel": replace(GPT, heads=11, kv_heads=1, block="parallel", activation="relu"),
    "experts": replace(LLAMA, experts=Experts(5, 2, renormalize=True)),
    "experts as routed": replace(LLAMA, experts=Experts(3, 2, renormalize=False)),
    "wide": replace(LLAMA, hidden_size=576, ffn_size=3100, head_size=64, rotary=Rotary(64), layers=1),
}
TOKENS = np.random.default_rng(0).integers(0, LLAMA.vocab_size, 77).tolist()
NARROW_FORMATS = [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}]
ERRORS = {"float16": (1e-4, 2e-3), "bfloat16": (1e-3, 2e-2), "int8": (3e-3, 4e-2), "int4": (4e-2, 0.3)}


@cache
def solved(name):
    graph = random_graph(SPECS[name], biases=True)
    return graph, reference_logits(graph, TOKENS)


def logits(graph, target, token_ids=TOKENS, **options):
    backend = CpuBackend(graph, BackendOptions(cache_tokens=512, **options), target)
    return backend.logits([Span(token_ids, 0, range(backend.block_count)[::-1], len(token_ids))]).numpy()


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@every_target
@pytest.mark.parametrize("name", SPECS)
def test_float32_matches_numpy(name, target):
    graph, want = solved(name)
    np.testing.assert_allclose(logits(graph, target), want, atol=3e-5)


@every_target
@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_lose_nothing_in_float32(stored, target):
    graph = random_graph(dtype=stored)
    np.testing.assert_allclose(logits(graph, target, dtype="float32"), reference_logits(graph, TOKENS), atol=3e-5)


@every_target
@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_head_gives_the_same_embeddings_as_a_table(stored, target):
    tied = random_graph(GPT, dtype=stored)
    untied = build_graph(replace(GPT, tied_embeddings=False), tied.weights)
    np.testing.assert_array_equal(logits(tied, target), logits(untied, target))
    with pytest.raises(IndexError):
        logits(tied, target, [GPT.vocab_size])


@with_targets(NARROW_FORMATS)
@pytest.mark.parametrize("name", ["llama", "gpt", "wide"])
def test_each_format_is_as_precise_as_its_width(name, options, target):
    (graph, want), (least, most) = solved(name), ERRORS[next(iter(options.values()))]
    assert least < relative_error(logits(graph, target, **options), want) < most


@every_byte_dot
@pytest.mark.parametrize("name", ["llama", "gpt", "q and k norms, wide heads", "windows", "one kv head, parallel"])
def test_a_cache_of_bytes_adds_little_to_the_error_of_int8(name, target):
    graph, want = solved(name)
    in_bytes, in_floats = (logits(graph, target, quantize="int8", kv_cache=cache) for cache in (None, "float"))
    assert not np.array_equal(in_bytes, in_floats)
    assert relative_error(in_bytes, want) < 1.3 * relative_error(in_floats, want)


@every_byte_dot
def test_a_cache_of_bytes_keeps_a_long_tail_of_small_weights(target):
    """The first token gets 1,000 times the weight of any other, yet the others together get a fifth of it all."""
    spec = replace(LLAMA, hidden_size=64, heads=1, kv_heads=1, head_size=64, layers=1, rotary=None, attention_scale=1.0)
    graph = random_graph(spec)
    arrays = {name: np.ones(t.shape, np.float32) * name.endswith("norm.weight") for name, t in graph.weights.items()}
    arrays["tokens.weight"][:64] = arrays["head.weight"][:64] = np.eye(64)
    arrays["layers.0.v.weight"] = arrays["layers.0.attention_out.weight"] = np.eye(64, dtype=np.float32)
    arrays["layers.0.q.weight"][0, 2], arrays["layers.0.k.weight"][0, 0] = np.log(1000) / 64, 1
    graph, tokens = build_graph(spec, {name: Tensor.of(array) for name, array in arrays.items()}), [0, *[1] * 254, 2]
    got, want = logits(graph, target, tokens, quantize="int8")[-1], reference_logits(graph, tokens)[-1]
    assert want[1] / want[0] == pytest.approx(0.254, rel=0.01)
    assert got[1] / got[0] == pytest.approx(0.254, rel=0.15)


@every_byte_dot
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("size", [1.0, 1e15])
def test_extreme_bytes_do_not_saturate(quantize, size, target):
    """One spike in each block rotates into 64 bytes of 127, so every product is as large as a product can be."""
    spec = replace(LLAMA, hidden_size=256, ffn_size=256, gated=False, activation="relu", layers=1, norm_eps=0.0)
    graph = random_graph(spec)
    spikes = np.where(np.arange(256) % 64 == 0, 1, 0).astype(np.float32)
    signs = np.resize(np.float32([1, -1]), spec.vocab_size)[:, None]
    arrays = {name: np.ones(t.shape, np.float32) * name.endswith("norm.weight") for name, t in graph.weights.items()}
    arrays["tokens.weight"], arrays["head.weight"] = signs * spikes * np.float32(size), signs * spikes
    arrays["layers.0.up.weight"], arrays["layers.0.down.weight"] = np.outer(spikes, spikes), np.outer(spikes, spikes)
    graph = build_graph(spec, {name: Tensor.of(array) for name, array in arrays.items()})
    np.testing.assert_allclose(logits(graph, target, quantize=quantize), reference_logits(graph, TOKENS), rtol=1e-3)


@every_target
def test_an_encoder_batches_sequences_with_their_token_types(target):
    graph = random_graph(SPECS["bert"], biases=True)
    spans = [Span(TOKENS[:40], 0, range(10, 20), 40, [0] * 15 + [1] * 25), Span(TOKENS[40:43], 0, [3], 3)]
    got = CpuBackend(graph, target=target).hidden(spans)
    np.testing.assert_allclose(got, ReferenceBackend(graph).hidden(spans), atol=3e-5)


@with_targets([{}, {"dtype": "float16"}, {"quantize": "int8"}])
def test_a_sequence_that_overflows_does_not_spoil_the_next_in_its_blocks(options, target):
    graph = random_graph()
    table = graph.weights["tokens.weight"].read()
    table[0] = np.inf
    backend = CpuBackend(graph, BackendOptions(cache_tokens=64, **options), target)
    healthy = Span([5, 6, 7], 0, [0], 3)
    before = backend.logits([healthy]).numpy()
    assert np.isnan(backend.logits([Span([0] * 8, 0, [0], 1)]).numpy()).all()
    np.testing.assert_array_equal(backend.logits([healthy]).numpy(), before)
