"""Tiny models rounded to the nearest value, as material for the writers."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from tests.reference import reference_logits
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.huggingface.layout import role_of
from unmoor.checkpoint.quantized.export import Export
from unmoor.checkpoint.quantized.writing import check_export, write_quantized
from unmoor.model.graph import build_graph
from unmoor.model.quantization import Quantized, Rounding, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor

TOKENIZER = CHECKPOINTS / "megatron-gpt-v3/tokenizer"
LINEARS = ("q", "k", "v", "attention_out", "gate", "up", "down")
SCHEMES = {
    "fp8": Scheme("fp8", inputs=Rounding("fp8", 2**-6)),
    "fp8_dynamic": Scheme("fp8", inputs=Rounding("fp8")),
    "int8_sq": Scheme("int8", inputs=Rounding("int8", 2**-4)),
    "int4_awq": Scheme("int4", 16),
    "w4a8_awq": Scheme("int4", 16, inputs=Rounding("fp8", 2**-6)),
}


def fixture(name):
    facts = expected(name)
    tokenizer = facts.get("external_tokenizer") and CHECKPOINTS / name / facts["external_tokenizer"]
    return open_checkpoint(checkpoint_path(name), tokenizer)


def rounded(tensor, scheme, asymmetric=False):
    weight = tensor.read().astype(np.float32)
    groups = weight.reshape(len(weight), -1, scheme.group or weight.shape[1])
    highest = {"int4": 7, "int8": 127, "fp8": 448}[scheme.element]
    scales = (np.abs(groups).max(2) / highest * 1.01).astype(ml_dtypes.bfloat16).astype(np.float32)
    if scheme == SCHEMES["fp8"]:
        scales[:] = 2**-8
    codes = groups / scales[..., None]
    if scheme.element == "fp8":
        stored = Quantized(codes.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).reshape(weight.shape), scales)
    else:
        zeros = np.random.default_rng(0).integers(-2, 3, scales.shape, np.int8) * asymmetric
        codes = (codes.round() + zeros[..., None]).clip(-highest - 1, highest).astype(np.int8)
        stored = Quantized(codes.reshape(weight.shape), scales, zeros if asymmetric else None)
    return QuantizedTensor.lazy(tensor.shape, scheme, lambda: stored)


def quantized(checkpoint, scheme, asymmetric=False, cached=False, smoothed=()):
    """`scheme` may be a function of the tensor's name, which gives None for one that stays as it is."""
    weights, spec = dict(checkpoint.weights), checkpoint.spec
    for name, tensor in checkpoint.weights.items():
        chosen = scheme(name) if callable(scheme) else scheme
        if name.endswith(".weight") and role_of(name) in LINEARS and chosen:
            weights[name] = rounded(tensor, chosen, asymmetric and chosen.element == "int4")
            if role_of(name) in smoothed:
                factors = np.random.default_rng(0).integers(4, 12, tensor.shape[1]) / 8
                weights[name.replace(".weight", ".smoothing")] = Tensor.of(factors.astype(ml_dtypes.bfloat16))
    scales = tuple((2.0 ** -(3 + layer), 0.046875) for layer in range(spec.layers)) if cached else ()
    return replace(checkpoint, spec=replace(spec, cache_scales=scales), weights=weights)


def written(checkpoint, out, *settings, **more_settings):
    export = Export(*settings, **more_settings)
    check_export(checkpoint, out, export)
    write_quantized(checkpoint, out, export, {"algorithm": "nearest"})
    return open_checkpoint(out)


def logits_of(checkpoint, ids):
    return reference_logits(build_graph(checkpoint.spec, checkpoint.weights), ids)


def assert_same_matrices(actual, wanted):
    """Every quantized matrix, with its smoothing, and the scales of the cache."""
    assert actual.spec.cache_scales == wanted.spec.cache_scales
    for name, tensor in wanted.weights.items():
        if isinstance(tensor, QuantizedTensor):
            assert actual.weights[name].scheme == tensor.scheme
            assert actual.weights[name].read_stored().codes.tobytes() == tensor.read_stored().codes.tobytes()
        if isinstance(tensor, QuantizedTensor) or name.endswith(".smoothing"):
            np.testing.assert_array_equal(actual.weights[name].read(), tensor.read())
    assert all(name in wanted.weights for name in actual.weights if name.endswith(".smoothing"))


def assert_agree(actual, wanted):
    """Where inputs are rounded, the last bit of a sum can move one by a whole step, so most tokens must agree."""
    errors = np.abs(actual - wanted).max(1)
    assert np.quantile(errors, 0.25) < 2e-4 and errors.max() < wanted.std() / 2, errors
