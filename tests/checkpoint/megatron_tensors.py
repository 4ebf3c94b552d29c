"""A graph's tensors as Megatron names, fuses and shards them.

It shares nothing with the reader: it fuses and splits whole arrays, where the reader picks rows.
"""

import json
import warnings
from itertools import product

import ml_dtypes
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner


def to_torch(array):
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _layer_names(layout):
    attention = "attention" if layout.names == "oldest" else "self_attention"
    if not layout.mcore:
        norm = "norm" if layout.names == "norm" else "layernorm"
        linears = (f"{attention}.query_key_value", f"{attention}.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
        return f"input_{norm}.", f"post_attention_{norm}.", *linears
    linears = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
    if layout.names == "local":
        return "input_layernorm.", "pre_mlp_layernorm.", *linears
    return f"{linears[0]}.layer_norm_", f"{linears[2]}.layer_norm_", *linears


def _fuse_qkv(parts, spec, layout):
    """One rank's queries, keys and values."""
    rest = parts[0].shape[1:]
    if layout.version == 0:
        return np.concatenate(parts)
    if layout.version == 1:
        return np.stack(parts, axis=1).reshape(-1, *rest)
    groups = spec.kv_heads // layout.tp
    return np.concatenate([part.reshape(groups, -1, *rest) for part in parts], axis=1).reshape(-1, *rest)


def _layer(graph, layout, layer):
    """Yields (key, expert, split axis, each rank's shard, whether that is a gate above an up)."""
    first_norm, second_norm, qkv, out, fc1, fc2 = _layer_names(layout)
    if graph.spec.block == "post_norm" and layout.mcore:
        first_norm, second_norm = "post_att_layernorm.", "post_mlp_layernorm."
    for kind in ("weight", "bias"):

        def shards(name, axis=None, kind=kind):
            if tensor := graph.weights.get(f"layers.{layer}.{name}.{kind}"):
                return [tensor.read()] * layout.tp if axis is None else np.split(tensor.read(), layout.tp, axis)
            return None

        whole = {"attention_norm": first_norm, "mlp_norm": second_norm, "router": "mlp.router."}
        whole |= {"q_norm": "self_attention.q_layernorm.", "k_norm": "self_attention.k_layernorm."}
        yield from ((key + kind, None, None, shards(name), False) for name, key in whole.items() if shards(name))
        columns = 1 if kind == "weight" else None
        if shards("q"):
            ranks = zip(*(shards(name, 0) for name in "qkv"), strict=True)
            yield f"{qkv}.{kind}", None, 0, [_fuse_qkv(parts, graph.spec, layout) for parts in ranks], False
        if shards("attention_out"):
            yield f"{out}.{kind}", None, columns, shards("attention_out", columns), False
        for expert in range(graph.spec.experts.count) if graph.spec.experts else [None]:
            at = "" if expert is None else f"experts.{expert}."
            gates, ups = shards(f"{at}gate", 0), shards(f"{at}up", 0)
            if gates and layout.separate_up:
                yield f"{fc1}.{kind}", expert, 0, gates, False
                yield f"{fc1}_2.{kind}", expert, 0, ups, False
            elif gates:
                yield f"{fc1}.{kind}", expert, 0, [np.concatenate(pair) for pair in zip(gates, ups, strict=True)], True
            elif ups:
                yield f"{fc1}.{kind}", expert, 0, ups, False
            if shards(f"{at}down"):
                yield f"{fc2}.{kind}", expert, columns, shards(f"{at}down", columns), False


def _stack_name(spec, layout):
    return "transformer" if layout.names == "oldest" else "decoder" if layout.mcore and spec.causal else "encoder"


def _ends(graph, layout):
    """Yields (key, whether the first pipeline stage holds it, split axis, each rank's shard)."""
    inner = "" if layout.mcore else "language_model."
    final = f"{inner}{_stack_name(graph.spec, layout)}.final_{'norm' if layout.names == 'norm' else 'layernorm'}"
    keys = {
        "tokens": f"{inner}embedding.word_embeddings",
        "positions": f"{inner}embedding.position_embeddings",
        "token_types": f"{inner}embedding.tokentype_embeddings",
        "embedding_norm": "encoder.initial_layernorm",
        "final_norm": final,
        "head": f"{inner}output_layer" if graph.spec.causal or layout.mcore else "lm_head",
        "head_dense": "lm_head.dense",
        "head_norm": "lm_head.layer_norm" if layout.mcore else "lm_head.layernorm",
    }
    for name, tensor in graph.weights.items():
        role, _, kind = name.rpartition(".")
        if role not in keys or (name == "head.weight" and graph.spec.tied_embeddings):
            continue
        key, array = f"{keys[role]}.{kind}", tensor.read()
        if role in ("tokens", "head"):
            padding = np.ones((-len(array) % (128 * layout.tp), *array.shape[1:]), array.dtype)
            yield key, role == "tokens", 0, np.split(np.concatenate([array, padding]), layout.tp)
        else:
            yield key, "embedding." in key, None, [array] * layout.tp


def rank_states(graph, layout, table_copy):
    """For each (tensor, pipeline, expert) rank, one flat state dict for each virtual chunk."""
    spec, stages = graph.spec, layout.pp * layout.virtual
    ranks = product(range(layout.tp), range(layout.pp), range(layout.ep))
    states = {rank: [{} for _ in range(layout.virtual)] for rank in ranks}

    def put(stage, key, shards, only_group=None):
        for (tensor, pipeline, group), chunks in states.items():
            if pipeline == stage % layout.pp and only_group in (None, group):
                chunks[stage // layout.pp][key] = shards and to_torch(shards[tensor])

    for key, first, _, shards in _ends(graph, layout):
        put(0 if first else stages - 1, key, shards)
        if "word_embeddings" in key and spec.tied_embeddings and layout.pp > 1:
            put(stages - 1, "output_layer.weight" if layout.mcore else table_copy, shards)
    for layer in range(spec.layers):
        stage, local = divmod(layer, spec.layers // stages)
        at = f"{'' if layout.mcore else 'language_model.'}{_stack_name(spec, layout)}.layers.{local}."
        put(stage, f"{at}mlp.linear_fc1._extra_state", [np.zeros(3, np.uint8)] * layout.tp if layer % 2 else None)
        for key, expert, _, shards, _ in _layer(graph, layout, layer):
            if expert is None:
                put(stage, at + key, shards)
            else:
                group, index = divmod(expert, spec.experts.count // layout.ep)
                inner = f"{key[4:]}{index}" if layout.grouped else f"local_experts.{index}.{key[4:]}"
                put(stage, f"{at}mlp.experts.{inner}", shards, group)
    return states


def chunks_of(graph, layout):
    """For each key of a distributed checkpoint, its chunks by their offsets."""
    chunks = {}

    def put(key, leading, axis, shards):
        for rank, shard in enumerate(shards[:1] if axis is None else shards):
            offsets = tuple(rank * size * (dimension == axis) for dimension, size in enumerate(shard.shape))
            chunks.setdefault(key, {})[(*leading, *offsets)] = shard.reshape((1,) * len(leading) + shard.shape)

    for key, _, axis, shards in _ends(graph, layout):
        put(key, (), axis, shards)
    stack = _stack_name(graph.spec, layout)
    for layer in range(graph.spec.layers):
        for key, expert, axis, shards, gated in _layer(graph, layout, layer):
            if expert is not None:
                key = f"mlp.experts.experts.{f'{expert}.' * layout.singleton}{key[4:]}"
            key = f"{stack}.layers.{f'{layer}.' * layout.singleton}{key}"
            leading = () if layout.singleton else (layer,) if expert is None else (layer, expert)
            gates, ups = zip(*(np.split(shard, 2) for shard in shards), strict=True) if gated else ((), ())
            if gated and layout.singleton:
                put(f"{key}_w", leading, axis, gates)
                put(f"{key}_v", leading, axis, ups)
            else:
                split = gated and not (layout.early_bias and key.endswith("bias"))
                put(key, leading, axis, gates + ups if split else shards)
    return chunks


def _whole_shape(chunks):
    return tuple(map(int, np.max([np.add(offsets, chunk.shape) for offsets, chunk in chunks.items()], axis=0)))


class _ChunkPlanner(dcp.DefaultSavePlanner):
    """Writes every rank's chunks from one process."""

    def __init__(self, chunks):
        super().__init__(flatten_state_dict=False)
        self.chunks = chunks

    def create_local_plan(self):
        items = []
        for key, chunks in self.chunks.items():
            size = torch.Size(_whole_shape(chunks))
            for offsets, chunk in chunks.items():
                box = metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(chunk.shape))
                data = planner.TensorWriteData(box, metadata.TensorProperties(getattr(torch, chunk.dtype.name)), size)
                items.append(
                    planner.WriteItem(
                        metadata.MetadataIndex(key, offsets), planner.WriteItemType.SHARD, tensor_data=data
                    )
                )
        return planner.SavePlan(items + super().create_local_plan().items)

    def resolve_data(self, item):
        if item.tensor_data is None:
            return super().resolve_data(item)
        return to_torch(self.chunks[item.index.fqn][tuple(item.index.offset)])


def save_distributed(folder, chunks, store, prefix="", common=None):
    """Without `common.pt` if the common state is a list, as from megatron-core 0.19 on."""
    folder.mkdir(parents=True)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": store}))
    chunks = {prefix + key: value for key, value in chunks.items()}
    objects = {f"{prefix}decoder.layers.mlp.linear_fc1._extra_state/shard_0_1": [None]}
    if isinstance(common, list):
        objects["common_state/shard_0_1"] = common
    else:
        torch.save(common or {}, folder / "common.pt")
    if store == "torch_dist":
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.save(objects, checkpoint_id=folder, planner=_ChunkPlanner(chunks), no_dist=True)
        return
    for key, value in objects.items():
        (folder / key).parent.mkdir()
        torch.save(value, folder / f"{key}.pt")
    for key, parts in chunks.items():
        (folder / key).mkdir()
        first = next(iter(parts.values()))
        dtype = "bfloat16" if first.dtype == ml_dtypes.bfloat16 else first.dtype.str
        header = {"shape": _whole_shape(parts), "chunks": first.shape, "dtype": dtype, "order": "C", "compressor": None}
        (folder / key / ".zarray").write_text(json.dumps(header))
        for offsets, chunk in parts.items():
            (folder / key / ".".join(map(str, np.floor_divide(offsets, first.shape)))).write_bytes(chunk.tobytes())
