"""Opening a TensorRT-LLM checkpoint, as a folder or as a .qnemo archive."""

from dataclasses import dataclass, replace
from pathlib import Path

from unmoor.checkpoint.containers.plain_json import load_json
from unmoor.checkpoint.containers.safetensors import load_safetensors
from unmoor.checkpoint.containers.tree import Tree, open_tree
from unmoor.checkpoint.huggingface.config import Config, read_generation_config
from unmoor.checkpoint.quantized import modelopt
from unmoor.checkpoint.quantized.matrices import join, take_rows
from unmoor.checkpoint.quantized.provenance import read_provenance
from unmoor.checkpoint.quantized.stored import CacheScales, Module
from unmoor.checkpoint.quantized.trtllm.architectures import ARCHITECTURES, OTHER_NAMES
from unmoor.checkpoint.quantized.trtllm.ranks import Place, Ranks
from unmoor.checkpoint.record import Checkpoint
from unmoor.errors import CheckpointError
from unmoor.model.graph import TABLES, weight_shapes
from unmoor.model.quantization import Scheme
from unmoor.model.spec import Spec
from unmoor.model.weights import Tensor
from unmoor.text import loading
from unmoor.text.tokenizer import Tokenizer

_NAMES = modelopt.TRTLLM
_NEMO_TOKENIZER_FOLDERS = ("nemo_context/nemo_tokenizer", "nemo_context", "tokenizer", "")

File = dict[str, Tensor]


def open_trtllm(path: Path, supplied: Tokenizer | None) -> Checkpoint:
    tree = open_tree(path)
    config = Config(load_json(tree.file("config.json"), dict))
    known = ARCHITECTURES | OTHER_NAMES
    if (family := known.get(config.get("architecture", str))) is None:
        config.refuse("architecture", f"Of TensorRT-LLM's architectures it reads {', '.join(known)}.")
    spec, mapping = family.read(config.values), config.part("mapping")
    if mapping.get("moe_ep_size", int, 1) > 1:
        mapping.refuse("moe_ep_size")
    if config.flag("use_parallel_embedding") and config.flag("embedding_sharding_dim"):
        config.refuse("embedding_sharding_dim")
    scheme, cached = modelopt.read_quantization(config.part("quantization"))
    ranks = Ranks(spec, mapping.size("tp_size", 1), mapping.size("pp_size", 1))
    stages = [
        [load_safetensors(tree.file(ranks.file(stage, rank))) for rank in range(ranks.tensor)]
        for stage in range(ranks.pipeline)
    ]
    if (
        spec.experts
        and (spec.experts.count,) != Module("transformer.layers.0.mlp.fc", stages[0][0]).peek("weight").shape[:1]
    ):
        raise CheckpointError(f"The weights do not hold the {spec.experts.count} experts of config.json.")

    tied = spec.tied_embeddings or "lm_head.weight" not in stages[-1][0]
    reader, weights = _Reader(ranks, scheme, weight_shapes(spec)), File()
    for place in ranks.places(family):
        if place.name == "lm_head" and tied:
            for file in stages[place.stage]:
                file.pop("lm_head.weight", None)
        elif place.members[0][0] in TABLES and not config.flag("use_parallel_embedding"):
            weights |= reader.gather(replace(place, axis=None), stages[place.stage])
        else:
            weights |= reader.gather(place, stages[place.stage])
    spec = replace(spec, tied_embeddings=tied, cache_scales=_cache_scales(ranks, stages) if cached else ())
    if unused := [name for files in stages for file in files for name in file]:
        raise CheckpointError(f"{path} holds {unused[0]}, which is no part of the model in its config.json.")

    nemo_tokenizer = None if "tokenizer.json" in tree else _nemo_tokenizer(tree)
    if nemo_tokenizer:
        spec, weights = _without_padding(spec, weights, nemo_tokenizer.vocab_size)
    given = supplied or nemo_tokenizer

    def tokenizer() -> Tokenizer:
        return given or _huggingface_tokenizer(tree)

    return Checkpoint(
        format="TensorRT-LLM",
        spec=spec,
        weights=modelopt.without_idle_smoothing(weights),
        load_tokenizer=tokenizer,
        tokenizer_description=given.kind if given else "Hugging Face" if "tokenizer.json" in tree else None,
        tensor_parallel=ranks.tensor,
        pipeline_parallel=ranks.pipeline,
        generation_config=read_generation_config(tree, config),
        provenance=read_provenance(tree),
    )


@dataclass(frozen=True)
class _Reader:
    ranks: Ranks
    scheme: Scheme | None
    shapes: dict[str, tuple[int, ...]]

    def gather(self, place: Place, files: list[File]) -> File:
        """Our tensors for one of TensorRT-LLM's layers, which is taken out of each rank's file."""
        modules = [Module(place.name, file) for file in files]
        by_rank = [_experts(module, len(place.members)) if place.stacked else [module] for module in modules]
        weights = File()
        for index, layers in enumerate(place.members):
            shards = [self._shard(place, layers, members[index], rank) for rank, members in enumerate(by_rank)]
            if len({tuple(shard) for shard in shards}) > 1:
                raise CheckpointError(f"The ranks do not hold the same tensors for {place.name}.")
            weights |= {name: self._whole(place, name, [shard[name] for shard in shards]) for name in shards[0]}
        if place.stacked and (unused := [name for members in by_rank for name in members[0].tensors]):
            raise CheckpointError(f"The weights hold {unused[0]}, which is no part of the model in config.json.")
        return weights

    def _shard(self, place: Place, layers: list[str], module: Module, rank: int) -> File:
        shapes = [list(self.shapes[layer]) for layer in layers]
        if place.axis is not None:
            for layer, shape in zip(layers, shapes, strict=True):
                shape[place.axis] = len(self.ranks.share(layer, shape[place.axis], rank))
        fused, stored = (sum(shape[0] for shape in shapes), *shapes[0][1:]), File()
        if self.scheme and layers[0] not in TABLES and modelopt.is_quantized(module, self.scheme, _NAMES):
            stored["weight"], smoothing = modelopt.decode_linear(module, self.scheme, _NAMES)
            if (found := stored["weight"].shape) != fused:
                raise CheckpointError(f"{module.name} is a matrix of {found}, but config.json implies {fused}.")
            if smoothing:
                stored["smoothing"] = smoothing
        else:
            stored["weight"] = module.take("weight", fused)
        if "bias" in module:
            stored["bias"] = module.take("bias", fused[:1])
        shard, start = File(), 0
        for layer, shape in zip(layers, shapes, strict=True):
            rows = range(start, start := start + shape[0])
            shard |= {f"{layer}.{kind}": t if kind == "smoothing" else take_rows(t, rows) for kind, t in stored.items()}
        return shard

    def _whole(self, place: Place, name: str, pieces: list[Tensor]) -> Tensor:
        layer, _, kind = name.rpartition(".")
        cuts = {"weight": place.axis, "bias": 0 if place.axis == 0 else None, "smoothing": 0 if place.axis else None}
        if (axis := cuts[kind]) is None:
            return pieces[0]
        size = self.shapes[layer][place.axis or 0]
        distinct = {self.ranks.share(layer, size, rank): piece for rank, piece in enumerate(pieces)}
        whole = join(list(distinct.values()), axis, place.name)
        return take_rows(whole, range(size)) if whole.shape[axis] > size else whole


def _experts(module: Module, count: int) -> list[Module]:
    """Each expert's part of the stacked tensors. A tensor with no axis of experts belongs to all of them."""
    names = [name for name in module.tensors if name.startswith(f"{module.name}.")]
    stacked = {name: module.tensors.pop(name) for name in names}

    def part(tensor: Tensor, expert: int) -> Tensor:
        if len(tensor.shape) < 2 or tensor.shape[0] != count:
            return tensor
        return Tensor(tensor.shape[1:], tensor.dtype, lambda: tensor.read()[expert])

    return [Module(module.name, {name: part(t, expert) for name, t in stacked.items()}) for expert in range(count)]


def _cache_scales(ranks: Ranks, stages: list[list[File]]) -> CacheScales:
    def read(attention: Module) -> tuple[float, float]:
        names = (f"{kind}_cache_scaling_factor" for kind in ("k", "v", "kv"))
        keys, values, both = (attention.scale(name) if name in attention else None for name in names)
        attention.tensors.pop(f"{attention.name}.kv_cache_rcp_scaling_factor", None)
        return keys or both or 1.0, values or both or 1.0

    scales = []
    for stage, index in map(ranks.block, range(ranks.spec.layers)):
        by_rank = [read(Module(f"transformer.layers.{index}.attention", file)) for file in stages[stage]]
        scales.append((max(keys for keys, _ in by_rank), max(values for _, values in by_rank)))
    return tuple(scales)


def _huggingface_tokenizer(tree: Tree) -> Tokenizer:
    names = [name for name in loading.HUGGINGFACE_FILES if name != "config.json" and name in tree]
    return loading.huggingface_tokenizer({name: tree.file(name).bytes() for name in names})


def _nemo_tokenizer(tree: Tree) -> Tokenizer | None:
    """From where NeMo 2 or NeMo 1 puts it. As in NeMo, it adds no special tokens."""
    for folder in map(tree.under, _NEMO_TOKENIZER_FOLDERS):
        names = folder.names()
        if "tokenizer.json" not in names and len(models := [name for name in names if name.endswith(".model")]) == 1:
            return loading.sentencepiece_tokenizer(folder.file(models[0]).bytes())
        if loading.has_tokenizer(names):
            return _huggingface_tokenizer(folder).replace(adds_special_tokens=False)
    return None


def _without_padding(spec: Spec, weights: File, vocab_size: int) -> tuple[Spec, File]:
    """NeMo counts Megatron's padding rows as part of the vocabulary."""
    rows = range(min(vocab_size, spec.vocab_size))
    names = [name for name in ("tokens.weight", "head.weight", "head.bias") if name in weights]
    return replace(spec, vocab_size=len(rows)), weights | {name: take_rows(weights[name], rows) for name in names}
