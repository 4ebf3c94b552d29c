"""Weights that a checkpoint stores quantized, and the FP8 cache, against NumPy."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.backends.targets import HOST, every_byte_dot, every_target
from tests.backends.test_arithmetic import TOKENS, logits, relative_error
from tests.reference import reference_logits
from tests.tiny import LLAMA, random_graph
from unmoor.backends.cpu import records
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.errors import CheckpointError
from unmoor.model.graph import build_graph
from unmoor.model.quantization import Quantized, Rounding, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor

SPEC = replace(LLAMA, hidden_size=200, ffn_size=330, layers=1)
ASYMMETRIC_INT8 = Scheme("int8", 32, byte_zeros=True)
COMPRESSED = [
    Scheme("int4", 32),
    Scheme("int4", 64),
    Scheme("int4", 128, Rounding("fp8", 0.02)),
    Scheme("int4"),
    Scheme("int8", 96),
    Scheme("int8", inputs=Rounding("int8")),
    Scheme("int8", inputs=Rounding("int8", 0.02)),
    Scheme("fp8"),
    Scheme("fp8", inputs=Rounding("fp8")),
]


def random_quantized(shape, scheme, rng):
    groups = (shape[0], -(-shape[1] // (scheme.group or shape[1])))
    if scheme.element == "fp8":
        codes = rng.permuted(np.resize(np.r_[0:127, 128:255].astype(np.uint8), shape)).view(ml_dtypes.float8_e4m3fn)
    else:
        half = 8 if scheme.element == "int4" else 128
        codes = rng.integers(-half, half, shape, np.int8)
    scales = rng.uniform(0.5, 1.5, groups) / (codes.astype(np.float32).std() * shape[1] ** 0.5)
    zeros = rng.integers(-8, 8, groups, np.int8) if scheme.element == "int4" and scheme.group else None
    zeros = rng.integers(-128, 128, groups, np.int8) if scheme.byte_zeros else zeros
    return QuantizedTensor.lazy(shape, scheme, lambda: Quantized(codes, scales.astype(np.float32), zeros))


def quantized_graph(scheme, names=None):
    rng, weights = np.random.default_rng(0), dict(random_graph(SPEC, biases=True).weights)
    for name, tensor in list(weights.items()):
        if name in names if names else name.startswith("layers") and len(tensor.shape) == 2:
            weights[name] = random_quantized(tensor.shape, scheme, rng)
    weights["layers.0.down.smoothing"] = Tensor.of(rng.uniform(0.5, 2, SPEC.ffn_size).astype(np.float32))
    return build_graph(SPEC, weights)


@every_byte_dot
@pytest.mark.parametrize("scheme", COMPRESSED, ids=str)
def test_stored_weights_run_compressed(scheme, target):
    graph = quantized_graph(scheme)
    backend = CpuBackend(graph, BackendOptions(cache_tokens=128, kv_cache="float"), target)
    products = [call for call in backend.program.calls if isinstance(call.record, records.Multiply)]
    assert all(call.form.name.startswith(("scaled", "float8")) for call in products[:-1])
    blocks = range(backend.block_count)
    whole = backend.logits([Span(TOKENS, 0, blocks, len(TOKENS))]).numpy()
    # Where inputs are rounded to few bits, a slight difference can tip one over to the next level.
    assert relative_error(whole, reference_logits(graph, TOKENS)) < (0.06 if scheme.inputs else 0.03)
    for count in range(1, 6):
        alone = backend.logits([Span(TOKENS[-count:], len(TOKENS) - count, blocks, count)]).numpy()
        np.testing.assert_array_equal(alone, whole[-count:])


@every_target
@pytest.mark.parametrize("scheme", [*COMPRESSED, Scheme("int4", 24), Scheme("fp8", 128)], ids=str)
def test_float32_computes_exactly_what_is_stored(scheme, target):
    """Only layers after attention are quantized, so that an input that tips over affects no other row."""
    graph = quantized_graph(scheme, names=[f"layers.0.{name}.weight" for name in ("gate", "up", "down")])
    errors = np.abs(logits(graph, target, dtype="float32") - reference_logits(graph, TOKENS)).max(axis=1)
    assert np.median(errors) < 3e-5


@every_byte_dot
@pytest.mark.parametrize(
    "scheme", [Scheme("int8", inputs=Rounding("int8")), Scheme("fp8"), Scheme("int4", 24), ASYMMETRIC_INT8], ids=str
)
def test_these_schemes_add_no_error_of_their_own(scheme, target):
    graph = quantized_graph(scheme, names=["head.weight"])
    assert np.median(np.abs(logits(graph, target) - reference_logits(graph, TOKENS)).max(axis=1)) < 3e-5


@every_target
def test_an_fp8_cache_rounds_by_its_scales(target):
    plain = random_graph()
    scaled = replace(plain, spec=replace(LLAMA, cache_scales=((0.004, 0.3), (1.0, 17.0))))
    errors = np.abs(logits(scaled, target) - reference_logits(scaled, TOKENS)).max(axis=1)
    assert np.median(errors) < 3e-5
    assert 5e-3 < relative_error(logits(plain, target, kv_cache="fp8"), reference_logits(plain, TOKENS)) < 6e-2
    np.testing.assert_array_equal(logits(scaled, target, kv_cache="float"), logits(plain, target))


def test_layers_that_share_an_input_must_treat_it_alike():
    with pytest.raises(CheckpointError, match="share an input"):
        CpuBackend(quantized_graph(Scheme("fp8", inputs=Rounding("fp8")), names=["layers.0.k.weight"]), target=HOST)


def test_quantize_shrinks_what_has_to_be_expanded():
    graph = quantized_graph(ASYMMETRIC_INT8, names=["head.weight"])
    backend = CpuBackend(graph, BackendOptions(quantize="int8", cache_tokens=128))
    assert {call.form.name for call in backend.program.calls if call.kernel == "multiply"} == {"int8"}
    assert relative_error(logits(graph, HOST, quantize="int8"), reference_logits(graph, TOKENS)) < 0.04
