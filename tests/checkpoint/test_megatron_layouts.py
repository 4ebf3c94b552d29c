"""A random model, saved in a random layout, opens as the same spec and the same weights."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.checkpoint import megatron_writer as writer
from tests.checkpoint.megatron_writer import Layout
from tests.tiny import LLAMA, random_graph
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.arrays import strips
from unmoor.errors import CheckpointError
from unmoor.model.spec import Experts, Llama3Scaling, Rotary, Spec
from unmoor.model.weights import Tensor

SAVERS = {
    "nemo1": writer.save_nemo1,
    "nemo2": writer.save_nemo2,
    "megatron": writer.save_megatron,
    "bridge": writer.save_bridge,
}
SMALL = replace(LLAMA, vocab_size=writer.VOCAB_SIZE)


def random_layout(rng, kind):
    pick, coin = rng.choice, lambda: rng.random() < 0.5
    store = pick(["zarr", "torch_dist", *["ranks"] * 4 * (kind in ("nemo1", "megatron"))])
    per_rank, megatron = store == "ranks", kind == "megatron"
    names = pick(["engine", "local", *["legacy", "oldest", "norm"] * per_rank])
    mcore, pp = names in ("engine", "local"), pick([1, 2, 3])
    return Layout(
        store,
        tp=pick([1, 2, 4]),
        pp=pp,
        virtual=pick([1, 2]) if megatron and pp > 1 else 1,
        ep=pick([1, 2]) if megatron and mcore else 1,
        names=names,
        version=3.0 if mcore else pick([0, 1.0, 2.0, 3.0] if megatron else [0, 3.0]),
        singleton=coin(),
        grouped=coin(),
        separate_up=kind == "nemo1" and not mcore and coin(),
        early_bias=coin(),
        pre_zip=coin(),
    )


def random_spec(rng, kind, layout):
    """One that this kind of config can describe."""
    pick, rarely = rng.choice, lambda: rng.random() < 0.25
    encoder = layout.ep == 1 and rarely()
    kv_heads, head_size = layout.tp * pick([1, 2]), pick([4, 8])
    heads, layers = kv_heads * (pick([1, 3]) if layout.mcore else 1), layout.pp * layout.virtual * pick([1, 2])
    gated = not encoder and not rarely()
    if encoder or not gated:
        activation = pick(["gelu", "gelu_tanh", *["relu2"] * (not encoder)])
    else:
        activation = "silu" if kind == "megatron" else pick(["silu", "relu", "gelu", "gelu_tanh"])
    scaling = Llama3Scaling(16.0, 2.0, 3.0, 100) if kind.startswith("nemo") else Llama3Scaling(16.0)
    rotary = Rotary(head_size // pick([1, 2]), pick([1e4, 5e5]), rarely(), pick([1.0, 2.0]), pick([None, scaling]))
    falcon = kind == "nemo1" and layout.names == "local" and not encoder and rng.random() < 0.5
    hidden = pick([heads * head_size, 20])
    return Spec(
        family="",
        vocab_size=writer.VOCAB_SIZE,
        context_length=pick([16, 40]),
        hidden_size=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        ffn_size=layout.tp * pick([3, 8]),
        causal=not encoder,
        block="parallel" if falcon else "pre_norm",
        shared_norm=falcon and pick([False, True]),
        norm=pick(["layer", "rms"]),
        norm_eps=pick([1e-5, 1e-6]),
        norm_plus_one=rarely(),
        qk_norm=layout.mcore and rarely(),
        rotary=None if encoder or rarely() else rotary,
        windows=(5, *(pick([5, None]) for _ in range(layers - 1))) if not encoder and rarely() else (),
        attention_scale=0.3 if rarely() else None,
        activation=activation,
        gated=gated,
        experts=Experts(4, pick([1, 2]), rarely()) if layout.ep > 1 or (layout.mcore and rarely()) else None,
        embedding_scale=hidden**0.5 if kind != "megatron" and not encoder and rarely() else 1.0,
        token_types=2 * encoder,
        head="masked_lm" if encoder else "lm",
        tied_embeddings=encoder or rarely(),
    )


def assert_same_weights(checkpoint, graph, tolerance=0):
    stored = graph.weights.keys() - ({"head.weight"} if graph.spec.tied_embeddings else set())
    assert checkpoint.weights.keys() == stored
    for name, tensor in checkpoint.weights.items():
        array, wanted = tensor.read(), graph.weights[name].read()
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype), name
        assert b"".join(part.tobytes() for part in strips(tensor)) == array.tobytes(), name
        assert np.abs(array.astype(float) - wanted.astype(float)).max() <= tolerance, name


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, seed) for kind, count in zip(SAVERS, (40, 10, 50, 10), strict=True) for seed in range(count)],
)
def test_a_saved_model_opens_unchanged(kind, seed, tmp_path):
    rng = random.Random(f"{kind} {seed}")
    layout = random_layout(rng, kind)
    spec = random_spec(rng, kind, layout)
    biases = spec.block != "parallel" and rng.random() < 0.5
    dtype = rng.choice([np.float32, np.float16, ml_dtypes.bfloat16])
    graph = random_graph(spec, biases=biases, dtype=dtype, seed=seed)
    packing = {"archive": rng.choice(["w", "w:gz", None])} if kind == "nemo1" else {}

    checkpoint = open_checkpoint(SAVERS[kind](tmp_path / "model.nemo", graph, layout, **packing))

    assert replace(checkpoint.spec, family="") == spec
    assert (checkpoint.tensor_parallel, checkpoint.pipeline_parallel) == (layout.tp, layout.pp)
    assert_same_weights(checkpoint, graph)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("nemo1", Layout(names="legacy", tp=2, changes={"transformer_block_type": "post_ln"})),
        ("nemo2", Layout("torch_dist", changes={"bert_type": "huggingface"})),
    ],
)
def test_a_post_norm_bert_opens_unchanged(kind, layout, tmp_path):
    encoder = {"family": "bert", "causal": False, "rotary": None, "head": "masked_lm", "token_types": 2}
    spec = replace(SMALL, **encoder, gated=False, activation="gelu", block="post_norm", embedding_norm=layout.mcore)
    spec = replace(spec, tied_embeddings=True)
    graph = random_graph(spec, biases=True)
    checkpoint = open_checkpoint(SAVERS[kind](tmp_path / "model.nemo", graph, layout))
    assert checkpoint.spec == spec
    assert_same_weights(checkpoint, graph)


def random_lora(graph, layout, rank, alpha):
    """An adapter's chunks, and the graph with it merged. `linear_out` is fused and split like a model's own rows."""
    rng, merged, outs, chunks = np.random.default_rng(0), dict(graph.weights), {}, {}
    linears = {
        "self_attention.linear_qkv": ("q", "k", "v"),
        "self_attention.linear_proj": ("attention_out",),
        "mlp.linear_fc1": ("gate", "up"),
        "mlp.linear_fc2": ("down",),
    }
    for layer in range(graph.spec.layers):
        for linear, roles in linears.items():
            names = [f"layers.{layer}.{role}.weight" for role in roles]
            down = rng.standard_normal((rank, merged[names[0]].shape[1]), np.float32)
            for index, part in enumerate(np.split(down, layout.tp)):
                key = f"decoder.layers.{linear}.adapter.linear_in.weight"
                chunks.setdefault(key, {})[layer, index * len(part), 0] = part[None]
            for name in names:
                up = rng.standard_normal((merged[name].shape[0], rank), np.float32)
                outs[name], merged[name] = Tensor.of(up), Tensor.of(merged[name].read() + alpha / rank * up @ down)
    for key, parts in writer.chunks_of(replace(graph, weights=outs), layout).items():
        chunks[key.replace(".weight", ".adapter.linear_out.weight")] = parts
    return chunks, replace(graph, weights=merged)


@pytest.mark.parametrize("base_kind", ["nemo1", "nemo2"])
def test_an_adapter_merges_into_a_base_of_any_layout(base_kind, tmp_path):
    graph, layout = random_graph(SMALL), Layout("torch_dist", tp=2)
    chunks, merged = random_lora(graph, layout, rank=4, alpha=6)
    base = SAVERS[base_kind](tmp_path / "base", graph, Layout(tp=2) if base_kind == "nemo1" else Layout("zarr"))
    adapter = writer.save_nemo2(tmp_path / "adapter", graph, layout, (chunks, 6, 4, "/cluster/gone"))

    assert_same_weights(open_checkpoint(base, adapter=adapter), merged, tolerance=1e-5)
    with pytest.raises(CheckpointError, match=r"/cluster/gone.*--adapter"):
        open_checkpoint(adapter)
    with pytest.raises(CheckpointError, match=r"not a NeMo 2 .* adapter"):
        open_checkpoint(base, adapter=base)


def test_an_early_adapter_keeps_its_gates_in_rank_order(tmp_path):
    graph, layout = random_graph(SMALL), Layout("torch_dist", tp=2)
    chunks, merged = random_lora(graph, layout, rank=4, alpha=4)
    key, half = "decoder.layers.mlp.linear_fc1.adapter.linear_out.weight", SMALL.ffn_size // 2
    chunks[key] = {
        (layer, 2 * row, 0): np.concatenate([gate, chunks[key][layer, row + 2 * half, 0]], axis=1)
        for (layer, row, _), gate in chunks[key].items()
        if row < 2 * half
    }
    writer.save_nemo2(tmp_path / "base", graph, layout)
    adapter = writer.save_nemo2(tmp_path / "adapter", graph, layout, (chunks, 4, 4, "/cluster/base"))
    assert_same_weights(open_checkpoint(adapter), merged, tolerance=1e-5)


def test_an_adapter_for_another_model_is_refused(tmp_path):
    graph, layout = random_graph(SMALL), Layout("zarr")
    adapter = writer.save_nemo2(tmp_path / "adapter", graph, layout, (random_lora(graph, layout, 4, 4)[0], 4, 4, "x"))
    other = writer.save_nemo2(tmp_path / "other", random_graph(replace(SMALL, hidden_size=48)), layout)
    with pytest.raises(CheckpointError, match="another model"):
        open_checkpoint(other, adapter=adapter)
