"""Writing any checkpoint as a folder that stock transformers loads."""

import json
import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unmoor.checkpoint.containers.safetensors import byte_size, save_safetensors
from unmoor.checkpoint.huggingface.family import Fields
from unmoor.checkpoint.huggingface.layout import EXTRA_LAYERS, idle_shapes, slots, stored_name
from unmoor.checkpoint.huggingface.matching import Match, find_match
from unmoor.checkpoint.huggingface.pooling import pooling_files
from unmoor.checkpoint.huggingface.rewrites import zeros
from unmoor.checkpoint.progress import byte_progress
from unmoor.checkpoint.quantized.reading import expanded
from unmoor.checkpoint.record import Checkpoint
from unmoor.checkpoint.staging import staged_folder
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor, Weights, is_quantized
from unmoor.text.export import huggingface_files
from unmoor.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9


class Shard(dict[str, Tensor]):
    """The tensors of one safetensors file."""


Contents = dict[str, Any]  # by file name: bytes, a Shard, or what is written as JSON


def convert(checkpoint: Checkpoint, out: Path, overwrite: bool = False, shard_bytes: int = SHARD_BYTES) -> Match:
    """Writes `out` whole or not at all, and tells which architecture it holds."""
    check_destination(out, overwrite)
    plain = expanded(checkpoint)
    contents, token_ids = text_files(plain)
    tokenizer_json = contents["tokenizer.json"]
    match = find_match(plain.spec, plain.weights, token_ids, tokenizer_json)
    if is_quantized(checkpoint.weights) or plain.spec != checkpoint.spec:
        match.changes.insert(0, "quantization undone")
    contents |= model_files(match, stored_tensors(match, plain.extra_weights), {}, tokenizer_json, shard_bytes)
    write_folder(out, contents, lambda: check_destination(out, overwrite))
    return match


def text_files(checkpoint: Checkpoint) -> tuple[Contents, Fields]:
    """The files that no architecture changes, and the ids of the special tokens."""
    tokenizer = checkpoint.load_tokenizer()
    token_ids = _token_ids(checkpoint, tokenizer)
    contents: Contents = dict(huggingface_files(tokenizer))
    if checkpoint.spec.head == "lm":
        settings = {**checkpoint.generation_config, **token_ids}
        contents["generation_config.json"] = {
            key: value for key, value in settings.items() if value is not None and key != "_from_model_config"
        }
    if checkpoint.pooling:
        contents |= pooling_files(checkpoint.pooling, checkpoint.spec.hidden_size)
    return contents, token_ids


def model_files(
    match: Match, tensors: Weights, settings: Fields, tokenizer_json: bytes, shard_bytes: int = SHARD_BYTES
) -> Contents:
    """config.json, with `settings` added, and the files of the weights."""
    if not match.family.keeps_tokenizer(tokenizer_json):
        logger.warning("Load the tokenizer with PreTrainedTokenizerFast: AutoTokenizer would split text otherwise.")
    shards = _shards(tensors, shard_bytes)
    contents: Contents = {"config.json": _config(match, tensors) | settings, **shards}
    if len(shards) > 1:
        shard_of = {name: file for file, shard in shards.items() for name in shard}
        total = sum(map(byte_size, tensors.values()))
        contents["model.safetensors.index.json"] = {"metadata": {"total_size": total}, "weight_map": shard_of}
    return contents


def write_folder(out: Path, contents: Contents, check_unused: Callable[[], None]) -> None:
    """Writes `out` whole or not at all."""
    total = sum(byte_size(tensor) for file in contents.values() if isinstance(file, Shard) for tensor in file.values())
    with staged_folder(out) as folder:
        if total > (free := shutil.disk_usage(folder).free):
            raise CheckpointError(f"{out} needs {total / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB free.")
        with byte_progress(f"Writing {out.name}", total) as count:
            for name, content in contents.items():
                (path := folder / name).parent.mkdir(exist_ok=True)
                if isinstance(content, Shard):
                    save_safetensors(path, content, count)
                elif isinstance(content, bytes):
                    path.write_bytes(content)
                else:
                    path.write_text(json.dumps(content, indent=2) + "\n")
        check_unused()  # it may have appeared meanwhile


def check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not ((out / "config.json").is_file() and any(path.suffix in (".safetensors", ".bin") for path in out.iterdir())):
        raise CheckpointError(f"{out} exists and is not a model folder. Choose a new or empty folder.")
    if not overwrite:
        raise CheckpointError(f"{out} already holds a model. Pass --overwrite to replace it.")


def _token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    """All three are always in the config, since transformers' defaults are the ids of some other vocabulary."""
    ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": tokenizer.token_id("[PAD]"),
    }
    return {key: checkpoint.generation_config.get(key, value) for key, value in ids.items()}


def _config(match: Match, tensors: Weights) -> dict[str, Any]:
    bytes_by_type: Counter[str] = Counter()
    for tensor in tensors.values():
        bytes_by_type[tensor.dtype.name] += byte_size(tensor)
    config = {**match.config, "torch_dtype": bytes_by_type.most_common(1)[0][0]}
    if match.spec.head == "none":
        config["architectures"] = [re.sub(r"For\w+|LMHeadModel", "Model", match.family.architecture)]
    return config


def stored_tensors(match: Match, extra_weights: Weights) -> dict[str, Tensor]:
    family, spec = match.family, match.spec
    tensors = {name: slot.join(match.weights) for name, slot in slots(family, spec, match.config).items()}
    if spec.head == "masked_lm" and not spec.tied_embeddings:  # transformers then unties the bias too
        tensors[f"{stored_name(family, spec, 'head')}.bias"] = match.weights["head.bias"]
    for name, tensor in extra_weights.items():
        layer, _, kind = name.partition(".")
        if layer in EXTRA_LAYERS and layer in family.outer_names:
            tensors[f"{stored_name(family, spec, layer)}.{kind}"] = tensor
        else:
            logger.warning("Leaving out %s, for which %s has no place.", name, family.architecture)
    dtype = match.weights["tokens.weight"].dtype
    return tensors | {name: zeros(shape, dtype) for name, shape in idle_shapes(family, spec).items()}


def _shards(tensors: Weights, shard_bytes: int) -> dict[str, Shard]:
    shards: list[Shard] = []
    room = -1
    for name, tensor in tensors.items():
        if byte_size(tensor) > room:
            shards.append(Shard())
            room = shard_bytes
        shards[-1][name] = tensor
        room -= byte_size(tensor)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
