"""The architectures of TensorRT-LLM, as rows like those of transformers."""

import math
from dataclasses import replace

from unmoor.checkpoint.huggingface import options
from unmoor.checkpoint.huggingface.config import ACTIVATIONS, Config, read_rotary, write_rotary
from unmoor.checkpoint.huggingface.families import ATTENTION, MLP, QKV, SIZES
from unmoor.checkpoint.huggingface.family import Family, Fields, Option
from unmoor.model.spec import Activation, Experts, Spec

_GATED: dict[str, Activation] = {"swiglu": "silu", "fast-swiglu": "silu", "geglu": "gelu"}
_RENORMALIZE = 1  # of moe.normalization_mode; 0 leaves the shares as they are


def _read_activation(config: Config, fields: Fields) -> Fields:
    """TensorRT-LLM has only the tanh approximation of GELU. `exact_gelu` is ours, and it pays it no heed."""
    name = config.get("hidden_act", str)
    activation = _GATED.get(name) or ("relu2" if name == "squared-relu" else config.activation("hidden_act"))
    if activation == "gelu" and not config.flag("exact_gelu"):
        activation = "gelu_tanh"
    return {"activation": activation, "gated": fields.get("gated", name in _GATED)}


def _write_activation(spec: Spec) -> Fields:
    name = {"gelu_tanh": "gelu", "relu2": "squared-relu"}.get(spec.activation, ACTIVATIONS[spec.activation][0])
    if spec.gated and (spec.norm == "layer" or spec.experts):  # elsewhere the architecture implies the gate
        name = {"silu": "swiglu", "gelu": "geglu"}.get(name, name)
    return {"hidden_act": name} | ({"exact_gelu": True} if spec.activation == "gelu" else {})


def _read_positions(config: Config, fields: Fields) -> Fields:
    kind, is_gpt = config.get("position_embedding_type", str), fields.get("norm") != "rms"
    if kind == "learned_absolute" and is_gpt:
        return {}
    if kind != "rope_gpt_neox":
        config.refuse("position_embedding_type")
    scaling = config.get("rotary_scaling", dict, {})
    if "llama3" in (scaling.get("type"), scaling.get("rope_type")):  # NeMo records nothing but the type
        defaults = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
        scaling = defaults | scaling
    rope = {
        "rope_theta": config.number("rotary_base", 10000.0),
        "partial_rotary_factor": config.number("rotary_pct", 1.0) if is_gpt else 1.0,
        "rope_scaling": scaling,
        "max_position_embeddings": fields["context_length"],
    }
    return {"rotary": read_rotary(Config(rope), fields["head_size"], is_gpt)}


def _write_positions(spec: Spec) -> Fields:
    if not spec.rotary:
        return {"position_embedding_type": "learned_absolute"}
    rope = write_rotary(spec.rotary, spec.head_size, partial=True)
    scaling = rope.get("rope_scaling")
    return {
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": rope["rope_theta"],
        "rotary_pct": rope["partial_rotary_factor"],
        "rotary_scaling": scaling and {"type": scaling["rope_type"], **scaling},
    }


def _read_experts(config: Config, _: Fields) -> Fields:
    if not (moe := config.part("moe")).flag("num_experts"):
        return {}
    if (mode := moe.get("normalization_mode", int, _RENORMALIZE)) not in (0, _RENORMALIZE):
        moe.refuse("normalization_mode")
    return {"experts": Experts(moe.size("num_experts"), moe.size("top_k"), mode == _RENORMALIZE)}


def _write_experts(spec: Spec) -> Fields:
    if not (experts := spec.experts):
        return {}
    mode = _RENORMALIZE if experts.renormalize else 0
    return {"moe": {"num_experts": experts.count, "top_k": experts.active, "normalization_mode": mode}}


def _read_scales(config: Config, fields: Fields) -> Fields:
    divisor = config.number("q_scaling", 1.0)
    return {
        "attention_scale": None if divisor == 1 else fields["head_size"] ** -0.5 / divisor,
        "embedding_scale": config.number("embedding_scale", 1.0),
    }


def _write_scales(spec: Spec) -> Fields:
    return {
        "q_scaling": spec.head_size**-0.5 / spec.attention_scale if spec.attention_scale else 1.0,
        "embedding_scale": None if spec.embedding_scale == 1 else spec.embedding_scale,
    }


def _qwen(kind: str) -> Option:
    return Option(lambda *_: {}, lambda spec: {"qwen_type": kind, "seq_length": spec.context_length})


_COMMON = (Option(_read_activation, _write_activation), Option(_read_positions, _write_positions), options.WINDOW)

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys={
        **SIZES,
        "kv_heads": "num_key_value_heads",
        "head_size": "head_size",
        "ffn_size": "intermediate_size",
        "norm_eps": "norm_epsilon",
    },
    defaults={"norm_epsilon": 1e-5, "hidden_act": "gelu", "position_embedding_type": "learned_absolute"},
    fixed={"norm": "rms", "gated": True},
    only={
        **dict.fromkeys(("residual_mlp", "qk_layernorm", "remove_duplicated_kv_heads"), False),
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier"), 1.0),
        "output_multiplier_scale": 1.0,
    },
    options=(*_COMMON, Option(_read_experts, _write_experts)),
    prefix="transformer.",
    layer="layers",
    names={
        "attention_norm": "input_layernorm",
        **dict.fromkeys(QKV, "attention.qkv"),
        "q_norm": "attention.q_layernorm",
        "k_norm": "attention.k_layernorm",
        "attention_out": "attention.dense",
        "mlp_norm": "post_layernorm",
        "router": "mlp.router",
        # The activation is applied to `fc`, so of a gated MLP's two matrices, its `gate` is the other one.
        "gate": "mlp.fc",
        "up": "mlp.gate",
        "down": "mlp.proj",
    },
    outer_names={
        "tokens": "vocab_embedding",
        "positions": "position_embedding",
        "final_norm": "ln_f",
        "head": "/lm_head",
    },
    biases={"attn_bias": ATTENTION, "mlp_bias": MLP},
)

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={**LLAMA.defaults, "attn_bias": True},
    options=(*_COMMON, _qwen("qwen2")),
    biases={"attn_bias": QKV},
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults=LLAMA.defaults,
    fixed={**LLAMA.fixed, "qk_norm": True},
    only={},
    options=(*_COMMON, _qwen("qwen3")),
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={**LLAMA.keys, "ffn_size": "moe_intermediate_size"},
    options=(*LLAMA.options, _qwen("qwen3_moe")),
)

GEMMA = replace(
    LLAMA,
    model_type="gemma",
    architecture="GemmaForCausalLM",
    options=(*_COMMON, Option(lambda _, fields: {"embedding_scale": math.sqrt(fields["hidden_size"])}, lambda _: {})),
)

# Everything with LayerNorm: GPT-2, GPT-3, Nemotron and NeMo's GPT-2B.
GPT = replace(
    LLAMA,
    model_type="gpt",
    architecture="GPTForCausalLM",
    defaults={**LLAMA.defaults, "bias": True},
    fixed={},
    only=dict.fromkeys(("qk_layernorm", "inner_layernorm"), False),
    options=(*_COMMON, Option(_read_scales, _write_scales)),
    biases={"bias": ATTENTION + MLP},
)

ARCHITECTURES = {family.architecture: family for family in (LLAMA, QWEN2, QWEN3, QWEN3_MOE, GEMMA, GPT)}
# Model Optimizer keeps the name that transformers has for a model.
OTHER_NAMES = {"MistralForCausalLM": LLAMA, "MixtralForCausalLM": LLAMA, "NemotronForCausalLM": GPT}
