"""Writing a quantized model in one of the three layouts, and refusing beforehand what that layout cannot hold."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unmoor.checkpoint.huggingface.families import FAMILIES
from unmoor.checkpoint.huggingface.family import Fields
from unmoor.checkpoint.huggingface.layout import idle_shapes, stored_name
from unmoor.checkpoint.huggingface.matching import Match, find_match
from unmoor.checkpoint.huggingface.writing import Contents, model_files, stored_tensors, text_files, write_folder
from unmoor.checkpoint.quantized import modelopt
from unmoor.checkpoint.quantized.compressed_writing import check_compressed, encode_compressed
from unmoor.checkpoint.quantized.export import Export
from unmoor.checkpoint.quantized.matrices import cast
from unmoor.checkpoint.quantized.modelopt_folder import QUANT_CONFIG, encode_modelopt, modelopt_documents
from unmoor.checkpoint.quantized.provenance import PROVENANCE_FILE, provenance_document
from unmoor.checkpoint.quantized.trtllm.architectures import ARCHITECTURES
from unmoor.checkpoint.quantized.trtllm.writing import check_ranks, rank_files
from unmoor.checkpoint.record import Checkpoint
from unmoor.checkpoint.staging import check_replaceable
from unmoor.errors import CheckpointError
from unmoor.model.graph import TABLES, weight_shapes
from unmoor.model.weights import QuantizedTensor, Weights

# Loaders quantize only torch's Linear, which GPT-2 does not use. Its models are written as OPT, which equals it.
_FAMILIES = [family for family in FAMILIES.values() if not family.transposed]


def check_output(out: Path) -> None:
    """Refuses a path that holds something, or that cannot be written."""
    check_replaceable(out)
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise CheckpointError(f"{out} already holds something. Name a new or empty folder.")
    parent = next(folder for folder in out.resolve().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise CheckpointError(f"Cannot write {out}: {parent} is not a folder that you may write in.")


def check_export(checkpoint: Checkpoint, out: Path, export: Export, algorithm: str | None = None) -> None:
    """Looks only at shapes and schemes, so the weights need not exist yet."""
    check_output(out)
    if algorithm == "int4" and export.format != "compressed-tensors":
        raise CheckpointError(f"The {export.format} format has no place for int4's zero points. {modelopt.REMEDY}")
    _, _, quantization = _plan(checkpoint, export)
    modelopt.warn_of_group(quantization)


def write_quantized(checkpoint: Checkpoint, out: Path, export: Export, provenance: Mapping[str, Any]) -> None:
    """Writes `out` whole or not at all, holding a few matrices at a time."""
    check_output(out)
    match, contents, quantization = _plan(checkpoint, export)
    if export.format == "trtllm":
        contents |= rank_files(match, quantization, export)
    else:
        tensors, settings = _encoded(match, stored_tensors(match, checkpoint.extra_weights), quantization, contents)
        contents |= model_files(match, tensors, settings, contents["tokenizer.json"])
    contents[PROVENANCE_FILE] = provenance_document(provenance, export)
    write_folder(out, contents, lambda: check_output(out))


def _plan(checkpoint: Checkpoint, export: Export) -> tuple[Match, Contents, Fields]:
    """The model in the terms of the layout's nearest architecture, its text files, and Model Optimizer's settings."""
    weights = checkpoint.weights
    quantization: Fields = {}
    if export.format != "compressed-tensors":
        weights, quantization = modelopt.with_one_algorithm(weights, bool(checkpoint.spec.cache_scales))
    contents, token_ids = text_files(checkpoint)
    tokenizer_json = contents["tokenizer.json"]
    if export.format == "trtllm":
        match = find_match(checkpoint.spec, weights, {}, tokenizer_json, ARCHITECTURES.values(), "TensorRT-LLM")
        check_ranks(match, export)
    else:
        match = find_match(checkpoint.spec, weights, token_ids, tokenizer_json, _FAMILIES)
    if export.format == "compressed-tensors":
        check_compressed(match)
    if export.dtype or export.format == "trtllm":  # where every float has the same type
        dtype = np.dtype(export.dtype or weights["tokens.weight"].dtype)
        match = replace(match, weights={name: cast(tensor, dtype, name) for name, tensor in match.weights.items()})
    return match, contents, quantization


def _encoded(match: Match, tensors: Weights, quantization: Fields, contents: Contents) -> tuple[Weights, Fields]:
    """The tensors to store, and what config.json says of them. Model Optimizer's own file is added to `contents`."""
    settings: Fields = {"torch_dtype": match.weights["tokens.weight"].dtype.name}
    matrices = (name for name, shape in weight_shapes(match.spec).items() if len(shape) == 2 and name not in TABLES)
    linears = list(dict.fromkeys(stored_name(match.family, match.spec, name) for name in matrices))
    linears += [name.removesuffix(".weight") for name in idle_shapes(match.family, match.spec)]
    plain = [name for name in linears if not isinstance(tensors.get(f"{name}.weight"), QuantizedTensor)]
    if plain == linears and not match.spec.cache_scales:
        return tensors, settings
    if quantization:
        contents[QUANT_CONFIG], settings["quantization_config"] = modelopt_documents(quantization, plain)
        return encode_modelopt(match, tensors), settings
    if match.spec.cache_scales:  # compressed-tensors reads this key even of a family that does not have it
        settings["num_key_value_heads"] = match.spec.kv_heads
    tensors, settings["quantization_config"] = encode_compressed(match, tensors, linears)
    return tensors, settings
