"""Opening a Hugging Face folder."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unmoor.checkpoint.containers.tree import open_tree
from unmoor.checkpoint.huggingface.config import Config, read_generation_config
from unmoor.checkpoint.huggingface.families import FAMILIES
from unmoor.checkpoint.huggingface.family import Family
from unmoor.checkpoint.huggingface.files import load_weights
from unmoor.checkpoint.huggingface.layout import EXTRA_LAYERS, idle_shapes, role_of, slots, stored_name
from unmoor.checkpoint.huggingface.peft import apply_adapter
from unmoor.checkpoint.huggingface.pooling import read_pooling
from unmoor.checkpoint.quantized.modelopt import without_idle_smoothing
from unmoor.checkpoint.quantized.provenance import read_provenance
from unmoor.checkpoint.quantized.reading import ADAPTER_REFUSAL, decode_folder, layout_of
from unmoor.checkpoint.record import Checkpoint
from unmoor.choices import FLOAT_TYPES
from unmoor.errors import CheckpointError
from unmoor.model.graph import TABLES
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor
from unmoor.text.loading import has_tokenizer, load_tokenizer
from unmoor.text.tokenizer import Tokenizer

_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias", ".decoder.bias": ".bias"}
# Saved by older releases of transformers, and computed afresh by all.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq|embeddings\.position_ids)")


def open_huggingface(folder: Path, adapter: Path | None, exact_merge: bool) -> Checkpoint:
    config, tree = Config.read(folder / "config.json"), open_tree(folder)
    family, layout = _family_of(config), layout_of(folder, config)
    if layout and adapter:
        raise CheckpointError(ADAPTER_REFUSAL)
    spec = family.read(config.values)
    container, stored = load_weights(folder, "model", "pytorch_model")
    if layout:
        spec = replace(spec, cache_scales=decode_folder(folder, config, stored, spec.layers))
    stored = _respell(stored, family)
    head, tokens = (f"{stored_name(family, spec, layer)}.weight" for layer in ("head", "tokens"))

    if spec.tied_embeddings and (table := stored.get(tokens) or stored.get(head)):
        stored.setdefault(tokens, table)
        # As in transformers, a stored head that differs from the table wins over the config.
        if head not in stored or _same_ends(stored[head], table):
            stored[head] = table
    if adapter:
        stored = apply_adapter(adapter, stored, family, exact_merge)
    if head not in stored or (
        spec.head == "masked_lm" and f"{stored_name(family, spec, 'head_dense')}.weight" not in stored
    ):
        spec = replace(spec, head="none")
    spec = replace(spec, tied_embeddings=spec.head != "none" and stored[head] is stored.get(tokens))

    weights = _take_weights(stored, family, spec, config.values)
    extra_weights = {
        f"{layer}.{kind}": stored.pop(name)
        for layer in EXTRA_LAYERS
        for kind in ("weight", "bias")
        if layer in family.outer_names and (name := f"{stored_name(family, spec, layer)}.{kind}") in stored
    }
    idle = {head, *idle_shapes(family, spec)}
    if unused := [name for name in stored if name not in idle]:
        hint = "" if layout else " Heads for classification and other tasks are not implemented."
        raise CheckpointError(
            f"{folder} holds {unused[0]}, which is no part of the {family.model_type} model in its config.json.{hint}"
        )

    holds_tokenizer = has_tokenizer(path.name for path in folder.iterdir())

    def tokenizer() -> Tokenizer:
        if not holds_tokenizer:
            raise CheckpointError(f"{folder} holds no tokenizer. Supply one with --tokenizer.")
        return load_tokenizer(folder)

    return Checkpoint(
        format=f"{layout or 'Hugging Face'} ({container})",
        spec=spec,
        weights=weights,
        load_tokenizer=tokenizer,
        tokenizer_description="Hugging Face" if holds_tokenizer else None,
        generation_config=read_generation_config(tree, config),
        provenance=read_provenance(tree),
        pooling=read_pooling(folder),
        extra_weights=extra_weights,
    )


def _family_of(config: Config) -> Family:
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"Unmoor does not implement the architecture {model_type!r}. It knows {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]


def _respell(stored: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """The names that today's transformers would give, whichever release and class saved the tensors."""
    prefix = "" if any(name.startswith(family.prefix) for name in stored) else family.prefix
    heads = tuple(name[1:].partition(".")[0] for name in family.outer_names.values() if name.startswith("/"))
    respelled = {}
    for name in sorted(stored):  # so a masked-LM head's decoder.bias, which is the one used, replaces its twin
        today = name if name.startswith(heads) else prefix + name
        for old, new in _SPELLINGS.items():
            today = today.replace(old, new)
        if not _BUFFERS.fullmatch(today):
            respelled[today] = stored[name]
    return respelled


def _same_ends(first: Tensor, second: Tensor) -> bool:
    """The first and last rows tell a copy from a separately trained matrix, without reading either whole."""
    if first.shape != second.shape or len(first.shape) != 2 or 0 in first.shape:
        return False
    return np.array_equal(first.read()[[0, -1]], second.read()[[0, -1]])


def _take_weights(
    stored: dict[str, Tensor], family: Family, spec: Spec, config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Moves the model's tensors out of `stored`, under our names."""
    if spec.experts and spec.layers * spec.experts.count > len(stored):
        raise CheckpointError(f"The weights do not hold {spec.experts.count} separate experts for each layer.")
    weights: dict[str, Tensor] = {}
    for name, slot in slots(family, spec, config).items():
        if (tensor := stored.pop(name, None)) is None:
            raise CheckpointError(f"The weights lack {name}, which the model in config.json needs.")
        if tensor.shape != slot.shape:
            raise CheckpointError(f"Tensor {name} has shape {tensor.shape}, but config.json implies {slot.shape}.")
        if tensor.dtype.name not in FLOAT_TYPES:
            raise CheckpointError(f"Tensor {name} is {tensor.dtype.name}; Unmoor reads {', '.join(FLOAT_TYPES)}.")
        if isinstance(tensor, QuantizedTensor) and (slot.transposed or role_of(min(slot.parts)) in TABLES):
            raise CheckpointError(f"Tensor {name} is quantized, but Unmoor reads only linear layers so.")
        weights.update(slot.split(tensor))
        if isinstance(tensor, QuantizedTensor) and (factors := stored.pop(name.replace(".weight", ".smoothing"), None)):
            weights |= {part.replace(".weight", ".smoothing"): factors for part in slot.parts}
    return without_idle_smoothing(weights)
