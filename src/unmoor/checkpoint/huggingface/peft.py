"""PEFT's LoRA adapters, merged into the tensors as transformers names and stores them."""

import math
import re
from pathlib import Path

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.huggingface.family import Family
from unmoor.checkpoint.huggingface.files import load_weights
from unmoor.checkpoint.huggingface.patterns import first_matches
from unmoor.checkpoint.lora import merge_lora
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor, Weights

# Each makes the adapter something other than a fixed sum of the base matrix and a low-rank one.
_REFUSED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("trainable_token_indices", "target_parameters", "ensure_weight_tying"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The other initializations change the base weights too.
_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_DOWN = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")


def apply_adapter(folder: Path, stored: Weights, family: Family, exact: bool) -> dict[str, Tensor]:
    config = _read_config(folder)
    saved = load_weights(folder, "adapter_model", "adapter_model")[1]
    adapter = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
    if not adapter:
        raise CheckpointError(f"The adapter in {folder} holds no tensors.")
    merged = dict(stored)

    def target(name: str) -> str:
        for candidate in (name, family.prefix + name):
            if candidate in stored:
                return candidate
        raise CheckpointError(f"The adapter holds {name}, which the model lacks. It was trained on another model.")

    pairs = [
        (match[1], match[2] == "embedding_A", adapter.pop(name), adapter.pop(_up_name(match), None))
        for name in list(adapter)
        if (match := _DOWN.fullmatch(name))
    ]
    # What remains was trained whole: modules_to_save, biases and resized tables.
    for name, tensor in adapter.items():
        merged[target(name.replace(".base_layer.", "."))] = tensor
    modules = [module for module, *_ in pairs]
    ranks = _by_module(config, "r", "rank_pattern", modules)
    alphas = _by_module(config, "lora_alpha", "alpha_pattern", modules)
    for (module, is_table, down, up), rank, alpha in zip(pairs, ranks, alphas, strict=True):
        name = target(f"{module}.weight")
        if up is None:
            raise CheckpointError(f"The adapter has only one of the two matrices for {module}.")
        if down.shape[:1] != (rank,):
            raise CheckpointError(f"{config.file} gives {module} the rank {rank:g}, but its matrix is {down.shape}.")
        if is_table or (family.transposed and name.startswith(f"{family.prefix}{family.layer}.")):
            down, up = _transposed(up), _transposed(down)
        scale = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        merged[name] = merge_lora(merged[name], down, up, scale, name, exact)
    return merged


def _read_config(folder: Path) -> Config:
    if not (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{folder} has no adapter_config.json. A Hugging Face model takes a PEFT LoRA folder.")
    config = Config.read(folder / "adapter_config.json")
    if config.get("peft_type", str) != "LORA":
        config.refuse("peft_type", "Only LORA is merged.")
    for key in filter(config.flag, _REFUSED):
        config.refuse(key, "Merge the adapter with PEFT's merge_and_unload, and open the result.")
    if config.values.get("init_lora_weights") not in _INITIALIZATIONS:
        config.refuse("init_lora_weights", "Have PEFT save it as a plain LoRA.")
    return config


def _up_name(down: re.Match[str]) -> str:
    return f"{down[1]}.lora_{down[2].replace('A', 'B')}"


def _by_module(config: Config, key: str, patterns_key: str, modules: list[str]) -> list[float]:
    """Each module's value: that of the first pattern to match the end of its name, or else that of `key`."""
    exceptions = config.part(patterns_key)
    try:
        found = first_matches([rf"(.*\.)?({pattern})$" for pattern in exceptions.values], modules)
    except ValueError as error:
        raise CheckpointError(f"{config.file} has a {patterns_key} that cannot be used. {error}") from error
    values = list(map(exceptions.number, exceptions.values))
    return [values[found[module]] if module in found else config.number(key, 8) for module in modules]


def _transposed(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape[::-1], tensor.dtype, lambda: tensor.read().T)
