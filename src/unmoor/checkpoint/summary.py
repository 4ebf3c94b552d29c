"""What `unmoor inspect` tells of a checkpoint."""

import dataclasses
import math
from collections import Counter
from typing import Any

from unmoor.checkpoint.record import Checkpoint
from unmoor.model.graph import TABLES
from unmoor.model.quantization import Scheme
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor

# Roughly, with a weight's share of the scales.
_QUANTIZED_BITS = {"int8": 8.1, "int4": 4.5}


def summarize(checkpoint: Checkpoint) -> dict[str, Any]:
    spec = checkpoint.spec
    counts: Counter[str] = Counter()
    stored = in_layers = in_tables = table_bytes = 0
    for name, tensor in checkpoint.weights.items():
        count = 0 if name.endswith(".smoothing") else math.prod(tensor.shape)
        counts[tensor.scheme.element if isinstance(tensor, QuantizedTensor) else tensor.dtype.name] += count
        stored += _stored_bytes(tensor)
        in_layers += count if name.startswith("layers.") else 0
        if name.removesuffix(".weight") in TABLES:
            in_tables, table_bytes = in_tables + count, table_bytes + _stored_bytes(tensor)
    parameters = counts.total()
    # Rounding leaves the tables as they are, and makes the head, tied or not, a matrix of 8 bits.
    in_head = parameters - in_layers - in_tables + spec.tied_embeddings * spec.vocab_size * spec.hidden_size
    outside_bits = 8 * table_bytes + in_head * _QUANTIZED_BITS["int8"]
    quantized = {kind: math.ceil((in_layers * bits + outside_bits) / 8) for kind, bits in _QUANTIZED_BITS.items()}
    cached_values = 2 * spec.layers * spec.kv_heads * spec.head_size if spec.causal else 0
    schemes = Counter(_scheme(t.scheme) for t in checkpoint.weights.values() if isinstance(t, QuantizedTensor))
    return {
        "format": checkpoint.format,
        "architecture": dataclasses.asdict(spec),
        "parameters": parameters,
        "dtype": counts.most_common(1)[0][0],
        "quantized_matrices": dict(schemes.most_common()),
        "provenance": dict(checkpoint.provenance) or None,
        "tensor_parallel": checkpoint.tensor_parallel,
        "pipeline_parallel": checkpoint.pipeline_parallel,
        "tokenizer": checkpoint.tokenizer_description,
        "pooling": checkpoint.pooling and dataclasses.asdict(checkpoint.pooling),
        "memory_bytes": {
            "weights": {"stored": stored, "float32": 4 * parameters, **({} if schemes else quantized)},
            "kv_cache_per_token": cached_values * _cached_bytes(checkpoint),
        },
    }


def describe(checkpoint: Checkpoint) -> dict[str, str]:
    """The summary for people, as labelled lines."""
    spec, summary = checkpoint.spec, summarize(checkpoint)
    memory = summary["memory_bytes"]
    tensor, pipeline = checkpoint.tensor_parallel, checkpoint.pipeline_parallel
    lines = {
        "Format": checkpoint.format,
        "Architecture": f"{spec.family}, {'decoder' if spec.causal else 'encoder'}: {', '.join(_features(spec))}",
        "Size": f"{summary['parameters']:,} parameters in {summary['dtype']}",
        "Shape": f"{spec.layers} layers, hidden size {spec.hidden_size}, MLP size {spec.ffn_size}",
        "Attention": f"{spec.heads} heads of {spec.head_size}, {spec.kv_heads} for keys and values",
        "Context": f"{spec.context_length:,} tokens",
        "Vocabulary": f"{spec.vocab_size:,} tokens",
        "Parallel layout": f"tensor {tensor or 'not recorded'}, pipeline {pipeline or 'not recorded'}",
        "Tokenizer": checkpoint.tokenizer_description or "none; supply one with --tokenizer",
        "Memory": ", ".join(f"{_bytes(size)} {kind}" for kind, size in memory["weights"].items()),
    }
    if schemes := summary["quantized_matrices"]:
        lines["Quantized"] = "; ".join(f"{count} matrices in {scheme}" for scheme, count in schemes.items())
    if algorithm := checkpoint.provenance.get("algorithm"):
        lines["Algorithm"] = str(algorithm)
    if per_token := memory["kv_cache_per_token"]:
        lines["KV cache"] = f"{_bytes(per_token)} a token, {_bytes(per_token * spec.context_length)} a full context"
        lines["KV cache"] += ", in FP8" if spec.cache_scales else ""
    if pooling := checkpoint.pooling:
        lines["Pooling"] = pooling.refusal or pooling.mode + (", normalized" if pooling.normalize else "")
    return lines


def _stored_bytes(tensor: Tensor) -> int:
    """In memory, a group's scale and zero point take four bytes together."""
    if not isinstance(tensor, QuantizedTensor):
        return math.prod(tensor.shape) * tensor.dtype.itemsize
    (rows, columns), scheme = tensor.shape, tensor.scheme
    codes = math.ceil(columns / 2) if scheme.element == "int4" else columns
    return rows * (codes + 4 * math.ceil(columns / (scheme.group or columns)))


def _cached_bytes(checkpoint: Checkpoint) -> int:
    keys = checkpoint.weights["layers.0.k.weight"]
    return 1 if checkpoint.spec.cache_scales else 2 if isinstance(keys, QuantizedTensor) else keys.dtype.itemsize


def _scheme(scheme: Scheme) -> str:
    weights = f"{scheme.element}, groups of {scheme.group}" if scheme.group else scheme.element
    inputs = scheme.inputs
    return f"{weights}, {'static' if inputs.scale else 'dynamic'} {inputs.element} inputs" if inputs else weights


def _features(spec: Spec) -> list[str]:
    features = [
        "RMSNorm" if spec.norm == "rms" else "LayerNorm",
        f"gated {spec.activation}" if spec.gated else spec.activation,
        "rotary positions" if spec.rotary else "learned positions",
    ]
    if any(spec.windows):
        features.append("sliding window")
    if spec.experts:
        features.append(f"{spec.experts.active} of {spec.experts.count} experts")
    if spec.tied_embeddings:
        features.append("tied embeddings")
    return features


def _bytes(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"
