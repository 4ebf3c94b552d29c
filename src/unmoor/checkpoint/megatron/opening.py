"""Opens a NeMo, Megatron-LM or Megatron-Bridge checkpoint, and merges its adapter."""

import os
from pathlib import Path

from unmoor.checkpoint.megatron.architecture import build_spec
from unmoor.checkpoint.megatron.layouts import Adapter, Saved, read_layout
from unmoor.checkpoint.megatron.locate import locate
from unmoor.checkpoint.megatron.options import brief
from unmoor.checkpoint.megatron.unfuse import Lora, unfuse
from unmoor.checkpoint.megatron.vocabulary import open_vocabulary
from unmoor.checkpoint.record import Checkpoint, Supplied
from unmoor.errors import CheckpointError


def open_megatron(path: Path, supplied: Supplied, adapter: Path | None = None) -> Checkpoint | None:
    """The checkpoint at `path`, or None if it is of another kind."""
    if (place := locate(path)) is None:
        return None
    saved, lora = read_layout(place), None
    if adapter is not None:
        if saved.adapter:
            raise CheckpointError(f"{path} is itself an adapter. Open its base model to use --adapter.")
        adapter_place = locate(adapter)
        lora = _lora(read_layout(adapter_place) if adapter_place else None, adapter, supplied.exact_merge)
    elif saved.adapter:
        lora, saved = _lora(saved, path, supplied.exact_merge), _base(saved.adapter, Path(place.tree.name))

    vocabulary = open_vocabulary(saved.tokenizer, supplied, saved.options.flag("encoder"))
    spec = build_spec(saved.options, saved.tensors, supplied.heads, vocabulary.size)
    weights = unfuse(saved.tensors, spec, saved.options, saved.fusion, lora)
    extras = {name: weights.pop(name) for name in list(weights) if name.startswith(("pooler.", "binary_head."))}
    return Checkpoint(
        format=f"{saved.format} with LoRA" if lora else saved.format,
        spec=spec,
        weights=weights,
        load_tokenizer=vocabulary.load,
        tokenizer_description=vocabulary.description,
        tensor_parallel=saved.tensor_parallel,
        pipeline_parallel=saved.pipeline_parallel,
        generation_config=saved.generation_config,
        extra_weights={**extras, **saved.task_head},
    )


def _lora(saved: Saved | None, path: Path, exact: bool) -> Lora:
    if saved is None or saved.adapter is None or not saved.tensors:
        raise CheckpointError(f"{path} is not a NeMo 2 or Megatron-Bridge adapter, which this model needs.")
    transform = saved.adapter.transform
    if not (kind := transform.text("_target_")).endswith(".LoRA"):
        raise CheckpointError(f"{path} is an adapter of the kind {brief(kind)}. Unmoor merges only LoRA.")
    rank = transform.count("dim") or 32
    if any(name.parameter == "lora_in" and mosaic.shape[0] != rank for name, mosaic in saved.tensors.items()):
        raise CheckpointError(f"The config of {path} gives dim as {rank}, but its matrices have another rank.")
    return Lora(saved.tensors, (transform.number("alpha") or 32) / rank, exact)


def _base(adapter: Adapter, folder: Path) -> Saved:
    """The base model: where it was in training, or under the same name beside the adapter."""
    recorded = Path(adapter.base)
    for path in (folder.parent / recorded, folder.parent / recorded.name) if recorded.name else ():
        reachable = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises under another user's folder)
        if reachable and (place := locate(path)) and not (saved := read_layout(place)).adapter:
            return saved
    raise CheckpointError(
        f"{folder} is a LoRA adapter, and its base model is no longer at {brief(adapter.base)}. "
        f"Open the base model and add --adapter {folder}."
    )
