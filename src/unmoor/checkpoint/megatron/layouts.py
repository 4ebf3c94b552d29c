"""Reads the config and the index of tensors from each kind of checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unmoor.checkpoint.containers.distributed import Distributed
from unmoor.checkpoint.containers.inert_pickle import Inert
from unmoor.checkpoint.containers.plain_json import load_json
from unmoor.checkpoint.containers.plain_yaml import load_yaml
from unmoor.checkpoint.containers.region import Region
from unmoor.checkpoint.containers.torch_pickle import load_torch
from unmoor.checkpoint.containers.tree import Tree
from unmoor.checkpoint.megatron import dialects, vocabulary
from unmoor.checkpoint.megatron.gather import RANK_FOLDER, Ranks, Tensors, gather_distributed, model_chunks
from unmoor.checkpoint.megatron.locate import RANK_FILE, Place
from unmoor.checkpoint.megatron.names import Name
from unmoor.checkpoint.megatron.options import Options
from unmoor.checkpoint.megatron.unfuse import Fusion
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

_ONE_RANK = Ranks({(0, 0, 0): ""})


@dataclass(frozen=True)
class Adapter:
    transform: Options  # its class and the arguments
    base: str  # the base model's path on the training machine


@dataclass(frozen=True, kw_only=True)
class Saved:
    format: str
    options: Options
    tensors: Tensors
    tokenizer: vocabulary.Recipe
    fusion: Fusion
    pipeline_parallel: int | None
    adapter: Adapter | None = None  # if the tensors are only an adapter's
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    task_head: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def tensor_parallel(self) -> int | None:
        """Read from the pieces, since a config may have been written before the model was split."""
        qkv = self.tensors.get(Name("qkv", "weight", 0))
        return len(qkv.tiles) if qkv else None


def read_layout(place: Place) -> Saved:
    if place.rank_file:
        return _megatron_ranks(place, _ONE_RANK, {"": place.rank_file})
    if "model_config.yaml" in place.tree:
        return _nemo1(place.tree)
    if "context" in place.tree:
        return _nemo2(place.tree)
    if "metadata.json" in place.tree:
        return _megatron_distributed(place)
    folders = list(filter(RANK_FOLDER.fullmatch, place.tree.names()))
    if not folders:
        raise CheckpointError(
            f"{place.tree.name} has neither mp_rank folders nor a metadata.json. It is incomplete, or was saved with "
            "--ckpt-format torch_dcp or fsdp_dtensor; Unmoor reads torch, torch_dist and zarr."
        )
    return _megatron_ranks(place, None, {folder: place.tree.file(f"{folder}/{RANK_FILE}") for folder in folders})


def _nemo1(tree: Tree) -> Saved:
    config = Options(load_yaml(tree.file("model_config.yaml")))
    options = dialects.from_nemo1(dialects.resolve_references(config))
    options.refuse_unsupported()
    tokenizer = vocabulary.from_nemo1(dialects.resolve_references(config, "tokenizer"), tree)
    if "model_weights" in tree:
        return _distributed("NeMo 1", Distributed(tree.under("model_weights")), options, tokenizer)

    task_head: dict[str, Tensor] = {}

    def load(folder: str) -> list[dict[str, Tensor]]:
        region = tree.file(f"{folder}/model_weights.ckpt".lstrip("/"))
        chunks = model_chunks(load_torch(region), region.name)
        for chunk in chunks:
            outside = [key for key in chunk if not key.startswith("bert_model.")]
            if len(outside) < len(chunk):
                task_head.update({key: chunk.pop(key) for key in outside})
        return chunks

    sharded = any(map(RANK_FOLDER.fullmatch, tree.names()))
    ranks = Ranks.find(tree.names(), options, tree.name) if sharded else _ONE_RANK
    return Saved(
        format="NeMo 1 (rank folders)" if sharded else "NeMo 1 (single file)",
        options=options,
        tensors=ranks.gather(load),
        tokenizer=tokenizer,
        fusion=Fusion(ranks.tensor, options["checkpoint_version"]),
        pipeline_parallel=ranks.pipeline,
        task_head=task_head,
    )


def _nemo2(tree: Tree) -> Saved:
    context, weights = tree.under("context"), tree.under("weights")
    model = Options(load_yaml(context.file("model.yaml")))
    options = dialects.from_class(model.section("config"), model.text("_target_"), model.target("config"))
    options.refuse_unsupported()
    adapter = None
    if "adapter_metadata.json" in weights:
        base = Options(load_json(weights.file("adapter_metadata.json"), dict)).text("model_ckpt_path")
        adapter = Adapter(model.section("model_transform"), base)
    generation = "artifacts/generation_config.json"
    return _distributed(
        "NeMo 2",
        Distributed(weights),
        options,
        vocabulary.from_nemo2(model.section("tokenizer"), context),
        adapter=adapter,
        generation_config=load_json(context.file(generation), dict) if generation in context else {},
    )


def _megatron_distributed(place: Place) -> Saved:
    store = Distributed(place.tree)
    args = _args(store.common_state())
    config = Options(load_yaml(place.tree.file("run_config.yaml")) if "run_config.yaml" in place.tree else {})
    if not args and not config.get("model"):
        raise CheckpointError(
            f"{place.tree.name} has weights but no config: no args in its common state and no run_config.yaml. "
            "If it is part of a NeMo checkpoint, open the folder that also has context/ or model_config.yaml."
        )
    encoder = any(key.startswith("encoder.") for key in store.names())
    options = dialects.from_args(args, mcore=True, encoder=encoder) if args else Options()
    if config.get("model"):
        options = options.plus(dialects.from_class(config.section("model"), config.target("model")))
    options.refuse_unsupported()
    base = config.section("checkpoint").text("pretrained_checkpoint")
    return _distributed(
        "Megatron-Bridge" if ".bridge." in config.text("_target_") else "Megatron-LM",
        store,
        options,
        vocabulary.from_megatron(args.plus(config.section("tokenizer")), place),
        adapter=Adapter(config.section("peft"), base) if config.get("peft") else None,
    )


def _distributed(kind: str, store: Distributed, options: Options, tokenizer: vocabulary.Recipe, **more: Any) -> Saved:
    return Saved(
        format=f"{kind} ({store.backend})",
        options=options,
        tensors=gather_distributed(store),
        tokenizer=tokenizer,
        fusion=Fusion(chunked=True),
        pipeline_parallel=options.count("pipeline_model_parallel_size"),
        **more,
    )


def _megatron_ranks(place: Place, ranks: Ranks | None, files: Mapping[str, Region]) -> Saved:
    states = {folder: load_torch(region) for folder, region in files.items()}
    first = states[min(files)]
    chunks = {folder: model_chunks(states[folder], region.name) for folder, region in files.items()}
    keys = {key for held in chunks.values() for chunk in held for key in chunk}
    mcore = not any("language_model." in key for key in keys)
    encoder = any(part in key for key in keys for part in ("tokentype_embeddings.", "lm_head.", "pooler."))
    args = _args(first)
    options = dialects.from_args(args, mcore, encoder)
    options.refuse_unsupported()
    ranks = ranks or Ranks.find(files, options, place.tree.name)
    version = 3 if mcore else Options(version=first.get("checkpoint_version") or None).number("version") or 0
    return Saved(
        format=f"Megatron-LM (per rank, version {version:g})",
        options=options,
        tensors=ranks.gather(chunks.__getitem__),
        tokenizer=vocabulary.from_megatron(args, place),
        fusion=Fusion(ranks.tensor, version),
        pipeline_parallel=ranks.pipeline,
    )


def _args(state: Any) -> Options:
    args = state.get("args") if isinstance(state, dict) else None
    values = args.state if isinstance(args, Inert) else args
    return Options(values if isinstance(values, dict) else {})
