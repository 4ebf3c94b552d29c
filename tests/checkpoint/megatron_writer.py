"""Saves a graph the way that NeMo and Megatron do, through PyTorch's own serializers."""

import argparse
import json
import shutil
import tarfile
from dataclasses import dataclass, field

import numpy as np
import torch
import yaml

from tests.checkpoint.megatron_tensors import chunks_of, rank_states, save_distributed
from tests.fixtures import CHECKPOINTS

SENTENCEPIECE, VOCAB_SIZE = CHECKPOINTS / "nemo2-mixtral/model/context/tokenizer.model", 400


@dataclass(frozen=True)
class Layout:
    store: str = "ranks"  # or zarr, torch_dist
    tp: int = 1
    pp: int = 1
    virtual: int = 1
    ep: int = 1
    names: str = "engine"  # Transformer Engine's; local: mcore without it; legacy; oldest; norm: late legacy
    version: float = 3.0
    singleton: bool = False  # numbered layers and experts, separate gate and up
    grouped: bool = False  # experts as weight0, weight1...
    separate_up: bool = False
    early_bias: bool = False  # megatron-core 0.5's gated bias
    pre_zip: bool = False
    changes: dict = field(default_factory=dict)  # to the config

    @property
    def mcore(self):
        return self.names in ("engine", "local")


def _shared_options(spec, layout):
    """Those that have one name in every dialect."""
    window = next(filter(None, spec.windows), None)
    return {
        "num_layers": spec.layers,
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": spec.ffn_size,
        "num_attention_heads": spec.heads,
        "num_query_groups": spec.kv_heads,
        "kv_channels": None if spec.head_size * spec.heads == spec.hidden_size else spec.head_size,
        "layernorm_epsilon": spec.norm_eps,
        "normalization": {"rms": "RMSNorm", "layer": "LayerNorm"}[spec.norm],
        "qk_layernorm": spec.qk_norm,
        "softmax_scale": spec.attention_scale,
        "window_size": window and [window - 1, 0],
        "window_attn_skip_freq": [int(bool(w)) for w in spec.windows] if None in spec.windows else None,
        "position_embedding_type": "rope" if spec.rotary else "learned_absolute",
        "rotary_base": spec.rotary.base if spec.rotary else 10000,
        "rotary_interleaved": bool(spec.rotary and spec.rotary.interleaved),
        "moe_router_topk": spec.experts.active if spec.experts else 2,
        "moe_router_pre_softmax": bool(spec.experts and not spec.experts.renormalize),
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
    }


def _rotary(spec):
    """The share of each head that turns, the divisor of positions, and Llama 3's scaling."""
    if not (rotary := spec.rotary):
        return 1.0, None, None
    return (
        rotary.channels / spec.head_size,
        rotary.position_divisor if rotary.position_divisor != 1 else None,
        rotary.llama3,
    )


def _scaling_fields(scaling):
    names = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
    return dict(zip(names, vars(scaling).values(), strict=True)) if scaling else {}


def _is_biased(graph):
    return "layers.0.attention_out.bias" in graph.weights


def save_nemo1(path, graph, layout, archive="w"):
    """A `.nemo` at `path`; `archive` is tarfile's mode, or None to leave it unpacked."""
    spec, folder = graph.spec, path.with_suffix(".unpacked") if archive else path
    percent, divisor, scaling = _rotary(spec)
    gated = {"silu": "swiglu", "relu": "reglu", "gelu": "geglu", "gelu_tanh": "geglu"}.get(spec.activation)
    plain = "squared-relu" if spec.activation == "relu2" else "gelu"
    config = _shared_options(spec, layout) | _scaling_fields(scaling)
    config |= {
        "target": f"nemo.collections.nlp.models.language_modeling.Megatron{'GPT' if spec.causal else 'Bert'}Model",
        "mcore_gpt" if spec.causal else "mcore_bert": layout.mcore,
        "megatron_legacy": layout.version == 0,
        "encoder_seq_length": spec.context_length,
        "max_position_embeddings": "${.encoder_seq_length}",
        "normalization": config["normalization"].lower() + "1p" * (spec.norm_plus_one and spec.norm == "layer"),
        "layernorm_zero_centered_gamma": spec.norm_plus_one and spec.norm == "rms",
        "activation": ("" if layout.separate_up else "fast-") + gated if spec.gated else plain,
        "bias_activation_fusion" if spec.causal or layout.mcore else "bias_gelu_fusion": spec.activation == "gelu_tanh",
        "bias": _is_biased(graph),
        "rotary_percentage": percent,
        "seq_len_interpolation_factor": divisor,
        "scale_positional_embedding": bool(scaling),
        "apply_embedding_scaling": spec.embedding_scale != 1,
        "share_embeddings_and_output_weights": spec.tied_embeddings,
        "num_moe_experts": spec.experts and spec.experts.count,
        "tokenizer": {"library": "sentencepiece", "model": f"nemo:{'0' * 32}_tokenizer.model"},
    }
    if spec.block == "parallel":
        falcon = {"parallel_attention": True, "new_decoder_architecture": not spec.shared_norm}
        config |= {"name": "megatron_falcon_gpt", "mcore_customization_config": falcon}
    folder.mkdir(parents=True)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config | layout.changes))
    shutil.copy(SENTENCEPIECE, folder / f"{'0' * 32}_tokenizer.model")
    if layout.store != "ranks":
        save_distributed(folder / "model_weights", chunks_of(graph, layout), layout.store, "model.")
    else:
        for (tensor, stage, _), (state,) in rank_states(graph, layout, "word_embeddings.weight").items():
            name = (
                f"tp_rank_{tensor:02}_pp_rank_{stage:03}" if layout.pp > 1 else f"mp_rank_{tensor:02}" * (layout.tp > 1)
            )
            (folder / name).mkdir(exist_ok=True)
            torch.save({f"model.{key}": value for key, value in state.items()}, folder / name / "model_weights.ckpt")
    if archive:
        with tarfile.open(path, archive) as tar:
            tar.add(folder, ".")
        shutil.rmtree(folder)
    return path


def _class_fields(graph, layout):
    spec = graph.spec
    percent, divisor, _ = _rotary(spec)
    functions = {"relu2": "megatron.core.activations.squared_relu", "gelu_tanh": "nemo.collections.llm.fn.openai_gelu"}
    function = functions.get(spec.activation, f"torch.nn.functional.{spec.activation}")
    return _shared_options(spec, layout) | {
        "activation_func": {"_target_": function, "_call_": False},
        "gated_linear_unit": spec.gated,
        "add_bias_linear": _is_biased(graph),
        "layernorm_zero_centered_gamma": spec.norm_plus_one,
        "rotary_percent": percent,
        "seq_len_interpolation_factor": divisor,
        "seq_length": spec.context_length,
        "share_embeddings_and_output_weights": spec.tied_embeddings,
        "num_moe_experts": spec.experts and spec.experts.count,
    }


def save_nemo2(path, graph, layout, lora=None):
    """With `lora`, a (chunks, alpha, rank, base model's path), only that adapter is saved."""
    scaling, package = _rotary(graph.spec)[2], "nemo.collections.llm"
    family = "Gemma" if graph.spec.embedding_scale != 1 else "GPT" if graph.spec.causal else "Bert"
    config = {"_target_": f"{package}.{'Llama31' if scaling else family}Config"}
    model = {
        "_target_": f"{package}.{family}Model",
        "config": config | _class_fields(graph, layout) | _scaling_fields(scaling) | layout.changes,
        "tokenizer": {"_target_": "nemo.collections.common.SentencePieceTokenizer", "model_path": "tokenizer.model"},
    }
    chunks, alpha, rank, base = lora or (chunks_of(graph, layout), None, None, None)
    optimizers = zip(("optimizer", "chained_1.optimizer"), chunks, strict=False)  # experts have one of their own
    moments = {f"{optimizer}.state.exp_avg.module.{key}": chunks[key] for optimizer, key in optimizers}
    save_distributed(path / "weights", {f"module.{key}": c for key, c in chunks.items()} | moments, layout.store)
    if lora:
        model["model_transform"] = {"_target_": f"{package}.peft.lora.LoRA", "alpha": alpha, "dim": rank}
        (path / "weights/adapter_metadata.json").write_text(json.dumps({"model_ckpt_path": str(base)}))
    (path / "context").mkdir()
    (path / "context/model.yaml").write_text(yaml.safe_dump(model))
    shutil.copy(SENTENCEPIECE, path / "context")
    return path


def _iteration(path):
    path.mkdir(parents=True)
    (path / "latest_checkpointed_iteration.txt").write_text("20\n")
    shutil.copy(SENTENCEPIECE, path)
    return path / "iter_0000020"


_MEGATRON_TOKENIZER = {"tokenizer_type": "GPTSentencePieceTokenizer", "tokenizer_model": "/cluster/tokenizer.model"}


def save_bridge(path, graph, layout):
    folder, scaling = _iteration(path), _rotary(graph.spec)[2]
    family = "Gemma" if graph.spec.embedding_scale != 1 else "GPT" if graph.spec.causal else "Bert"
    model = {"_target_": f"megatron.bridge.models.{family}ModelProvider"} | _class_fields(graph, layout)
    model |= {"rope_scaling": bool(scaling), "rope_scaling_factor": scaling.factor if scaling else 1.0}
    save_distributed(folder, chunks_of(graph, layout), layout.store)
    config = {"_target_": "megatron.bridge.training.ConfigContainer", "tokenizer": _MEGATRON_TOKENIZER}
    (folder / "run_config.yaml").write_text(yaml.safe_dump(config | {"model": model | layout.changes}))
    return path


def _nested(state):
    """Before mcore, each module above the layers had a dict of its own."""
    root = {}
    for key, value in state.items():
        *modules, leaf = key.split(".", 2 if ".layers." in key else -1)
        node = root
        for module in modules:
            node = node.setdefault(module, {})
        node[leaf] = value
    return root


def save_megatron(path, graph, layout):
    spec, folder = graph.spec, _iteration(path)
    percent, divisor, scaling = _rotary(spec)
    args = _shared_options(spec, layout) | _MEGATRON_TOKENIZER
    args |= {
        "group_query_attention": spec.kv_heads != spec.heads,
        "num_query_groups": spec.kv_heads if spec.kv_heads != spec.heads else 1,
        "max_position_embeddings": spec.context_length,
        "swiglu": spec.gated,
        "squared_relu": spec.activation == "relu2",
        "bias_gelu_fusion": spec.activation == "gelu_tanh",
        "add_bias_linear": _is_biased(graph),
        "layernorm_zero_centered_gamma" if layout.names == "engine" else "apply_layernorm_1p": spec.norm_plus_one,
        "rotary_percent": percent,
        "rotary_seq_len_interpolation_factor": divisor,
        "use_rope_scaling": bool(scaling),
        "rope_scaling_factor": scaling.factor if scaling else 8.0,
        "untie_embeddings_and_output_weights": not spec.tied_embeddings,
        "num_experts": spec.experts and spec.experts.count,
        "params_dtype": torch.bfloat16,
    }
    if layout.names == "norm":
        args["norm_epsilon"] = args.pop("layernorm_epsilon")
    if layout.names == "oldest":
        args["model_parallel_size"] = args.pop("tensor_model_parallel_size")
    common = {"args": argparse.Namespace(**args | layout.changes), "checkpoint_version": layout.version}
    if layout.store != "ranks":
        inside = layout.singleton and layout.store == "torch_dist"
        save_distributed(folder, chunks_of(graph, layout), layout.store, common=[common] if inside else common)
        return path
    for (tensor, stage, group), chunks in rank_states(graph, layout, "word_embeddings_for_head.weight").items():
        rank = folder / (f"mp_rank_{tensor:02}" + f"_{stage:03}" * (layout.pp > 1) + f"_{group:03}" * (layout.ep > 1))
        rank.mkdir(parents=True)
        models = {
            f"model{i if len(chunks) > 1 else ''}": c if layout.mcore else _nested(c) for i, c in enumerate(chunks)
        }
        training = {"optimizer": {"state": [torch.ones(3)]}, "np_rng_state": np.random.RandomState(0).get_state()}
        torch.save(
            common | models | training, rank / "model_optim_rng.pt", _use_new_zipfile_serialization=not layout.pre_zip
        )
    return path
