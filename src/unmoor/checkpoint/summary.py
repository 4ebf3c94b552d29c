"""What `unmoor inspect` tells of a checkpoint."""

import dataclasses
import math
from collections import Counter
from typing import Any

from unmoor.checkpoint.record import Checkpoint
from unmoor.model.spec import Spec

# Roughly, with a weight's share of the scales.
_QUANTIZED_BITS = {"int8": 8.1, "int4": 4.5}


def summarize(checkpoint: Checkpoint) -> dict[str, Any]:
    spec = checkpoint.spec
    counts: Counter[str] = Counter()
    stored = in_layers = 0
    for name, tensor in checkpoint.weights.items():
        count = math.prod(tensor.shape)
        counts[tensor.dtype.name] += count
        stored += count * tensor.dtype.itemsize
        in_layers += count if name.startswith("layers.") else 0
    parameters = counts.total()
    outside_bits = (parameters - in_layers) * _QUANTIZED_BITS["int8"]  # tables and the head never go below 8 bits
    quantized = {kind: math.ceil((in_layers * bits + outside_bits) / 8) for kind, bits in _QUANTIZED_BITS.items()}
    cached_values = 2 * spec.layers * spec.kv_heads * spec.head_size if spec.causal else 0
    return {
        "format": checkpoint.format,
        "architecture": dataclasses.asdict(spec),
        "parameters": parameters,
        "dtype": counts.most_common(1)[0][0],
        "tensor_parallel": checkpoint.tensor_parallel,
        "pipeline_parallel": checkpoint.pipeline_parallel,
        "tokenizer": checkpoint.tokenizer_description,
        "pooling": checkpoint.pooling and dataclasses.asdict(checkpoint.pooling),
        "memory_bytes": {
            "weights": {"stored": stored, "float32": 4 * parameters, **quantized},
            "kv_cache_per_token": cached_values * checkpoint.weights["layers.0.k.weight"].dtype.itemsize,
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
    if per_token := memory["kv_cache_per_token"]:
        lines["KV cache"] = f"{_bytes(per_token)} a token, {_bytes(per_token * spec.context_length)} a full context"
    if checkpoint.pooling:
        lines["Pooling"] = checkpoint.pooling.mode + (", normalized" if checkpoint.pooling.normalize else "")
    return lines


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
