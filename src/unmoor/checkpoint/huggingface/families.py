"""The architectures of transformers that Unmoor opens and converts to. A new family is a new row."""

from dataclasses import replace

from unmoor.checkpoint.huggingface import options
from unmoor.checkpoint.huggingface.family import Family

QKV = ("q", "k", "v")
ATTENTION = (*QKV, "attention_out")
MLP = ("gate", "up", "down")

SIZES = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
}
LLAMA_SIZES = {**SIZES, "ffn_size": "intermediate_size", "kv_heads": "num_key_value_heads", "activation": "hidden_act"}

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    keys={
        "vocab_size": "vocab_size",
        "context_length": "n_positions",
        "hidden_size": "n_embd",
        "layers": "n_layer",
        "heads": "n_head",
        "ffn_size": "n_inner",
        "activation": "activation_function",
        "norm_eps": "layer_norm_epsilon",
    },
    defaults={
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    only={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    options=(options.UNSCALED_ATTENTION,),
    prefix="transformer.",
    layer="h",
    names={
        "attention_norm": "ln_1",
        **dict.fromkeys(QKV, "attn.c_attn"),
        "attention_out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    outer_names={"tokens": "wte", "positions": "wpe", "final_norm": "ln_f", "head": "/lm_head"},
    biases={None: ATTENTION + MLP},
    transposed=True,
)

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys={**LLAMA_SIZES, "head_size": "head_dim", "norm_eps": "rms_norm_eps"},
    defaults={"max_position_embeddings": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6},
    fixed={"norm": "rms", "gated": True},
    rotary="whole",
    options=(options.EVEN_HEADS,),
    prefix="model.",
    layer="layers",
    names={
        "attention_norm": "input_layernorm",
        **{role: f"self_attn.{role}_proj" for role in QKV},
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        **{role: f"mlp.{role}_proj" for role in MLP},
    },
    outer_names={"tokens": "embed_tokens", "final_norm": "norm", "head": "/lm_head"},
    biases={"attention_bias": ATTENTION, "mlp_bias": MLP},
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    options=(options.WINDOW,),
    biases={},
)

MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    options=(options.WINDOW, options.experts("num_local_experts")),
    names={
        **LLAMA.names,
        "router": "block_sparse_moe.gate",
        "gate": "block_sparse_moe.experts.{expert}.w1",
        "up": "block_sparse_moe.experts.{expert}.w3",
        "down": "block_sparse_moe.experts.{expert}.w2",
    },
)

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    options=(options.QWEN_WINDOWS,),
    biases={None: QKV},
    tokenizer_marks=(b'"NFC"', rb"\\p{L}+|\\p{N}| ?"),
)

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed={**LLAMA.fixed, "qk_norm": True},
    options=QWEN2.options,
    biases={"attention_bias": ATTENTION},
)

GEMMA = replace(
    LLAMA,
    model_type="gemma",
    architecture="GemmaForCausalLM",
    defaults={
        "max_position_embeddings": 8192,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    fixed={**LLAMA.fixed, "norm_plus_one": True},
    only={"use_bidirectional_attention": False},
    options=(options.GEMMA,),
    biases={"attention_bias": ATTENTION},
)

NEMOTRON = replace(
    LLAMA,
    model_type="nemotron",
    architecture="NemotronForCausalLM",
    keys={**LLAMA.keys, "norm_eps": "norm_eps"},
    defaults={"max_position_embeddings": 4096, "hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    fixed={"norm_plus_one": True},
    rotary="partial",
    options=(),
)

OPT = Family(
    model_type="opt",
    architecture="OPTForCausalLM",
    keys={**SIZES, "ffn_size": "ffn_dim", "activation": "activation_function"},
    defaults={
        "max_position_embeddings": 2048,
        "activation_function": "relu",
        "do_layer_norm_before": True,
        "enable_bias": True,
        "tie_word_embeddings": True,
    },
    only={"_remove_final_layer_norm": False, "layer_norm_elementwise_affine": True},
    options=(options.OPT_PROJECTION, options.OPT_NORMS),
    prefix="model.",
    layer="decoder.layers",
    names={
        "attention_norm": "self_attn_layer_norm",
        **{role: f"self_attn.{role}_proj" for role in QKV},
        "attention_out": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
    },
    outer_names={
        "tokens": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "final_norm": "decoder.final_layer_norm",
        "head": "/lm_head",
    },
    biases={"enable_bias": ATTENTION + MLP},
    position_offset=2,
)

FALCON = Family(
    model_type="falcon",
    architecture="FalconForCausalLM",
    keys={**SIZES, "ffn_size": "ffn_hidden_size", "activation": "activation", "norm_eps": "layer_norm_epsilon"},
    defaults={
        "max_position_embeddings": 2048,
        "activation": "gelu",
        "layer_norm_epsilon": 1e-5,
        "multi_query": True,
        "parallel_attn": True,
        "tie_word_embeddings": True,
    },
    only={"alibi": False},
    rotary="whole",
    options=(options.FALCON,),
    prefix="transformer.",
    layer="h",
    names={
        "attention_norm": "input_layernorm",
        "parallel_attention_norm": "ln_attn",
        **dict.fromkeys(QKV, "self_attention.query_key_value"),
        "attention_out": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "parallel_mlp_norm": "ln_mlp",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    outer_names={"tokens": "word_embeddings", "final_norm": "ln_f", "head": "/lm_head"},
    biases={"bias": ATTENTION + MLP},
    grouped_qkv=True,
)

BERT = Family(
    model_type="bert",
    architecture="BertForMaskedLM",
    keys={
        **SIZES,
        "ffn_size": "intermediate_size",
        "activation": "hidden_act",
        "head_activation": "hidden_act",
        "norm_eps": "layer_norm_eps",
        "token_types": "type_vocab_size",
    },
    defaults={
        "max_position_embeddings": 512,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "tie_word_embeddings": True,
    },
    fixed={"causal": False, "block": "post_norm", "embedding_norm": True, "head": "masked_lm"},
    only={"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"},
    prefix="bert.",
    layer="encoder.layer",
    names={
        "q": "attention.self.query",
        "k": "attention.self.key",
        "v": "attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    outer_names={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "head_dense": "/cls.predictions.transform.dense",
        "head_norm": "/cls.predictions.transform.LayerNorm",
        "head": "/cls.predictions.decoder",
        "pooler": "pooler.dense",
        "binary_head": "/cls.seq_relationship",
    },
    biases={None: (*ATTENTION, *MLP, "head_dense", "head")},
)

MEGATRON_BERT = replace(
    BERT,
    model_type="megatron-bert",
    architecture="MegatronBertForMaskedLM",
    fixed={"causal": False, "head": "masked_lm"},
    names={**BERT.names, "attention_norm": "attention.ln", "mlp_norm": "ln"},
    outer_names={**BERT.outer_names, "final_norm": "encoder.ln"},
)

# The rows below are here because Megatron models that fit none of the above fit them.

# A gated MLP with LayerNorm, as in NeMo's GPT-2B.
STABLELM = replace(
    LLAMA,
    model_type="stablelm",
    architecture="StableLmForCausalLM",
    keys={**LLAMA_SIZES, "norm_eps": "layer_norm_eps"},
    defaults={
        "max_position_embeddings": 4096,
        "num_key_value_heads": 32,
        "hidden_act": "silu",
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
    },
    fixed={"gated": True},
    only={"qk_layernorm": False, "use_parallel_residual": False},
    rotary="partial",
    biases={"use_qkv_bias": QKV},
)

# Llama with rotary positions on a part of each head.
PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    defaults={"max_position_embeddings": 4096, "hidden_act": "silu", "rms_norm_eps": 1e-5},
    only={"rope_scaling": None},
    rotary="partial",
    names={
        **LLAMA.names,
        **dict.fromkeys(QKV, "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    },
)

# Llama without the gate.
ARCEE = replace(
    LLAMA,
    model_type="arcee",
    architecture="ArceeForCausalLM",
    defaults={"max_position_embeddings": 4096, "hidden_act": "relu2", "rms_norm_eps": 1e-5},
    fixed={"norm": "rms"},
)

# Mixtral with a router that need not renormalize, as NeMo 2 trains it.
QWEN2_MOE = replace(
    LLAMA,
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    keys={**LLAMA.keys, "ffn_size": "moe_intermediate_size"},
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "qkv_bias": True,
        "shared_expert_intermediate_size": 5632,
    },
    only={
        "shared_expert_intermediate_size": 0,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "use_sliding_window": False,
    },
    options=(options.experts("num_experts", "norm_topk_prob"),),
    names={**LLAMA.names, "router": "mlp.gate", **{role: f"mlp.experts.{{expert}}.{role}_proj" for role in MLP}},
    biases={"qkv_bias": QKV},
    idle={
        "mlp.shared_expert.gate_proj.weight": (0, None),
        "mlp.shared_expert.up_proj.weight": (0, None),
        "mlp.shared_expert.down_proj.weight": (None, 0),
        "mlp.shared_expert_gate.weight": (1, None),
    },
)

QWEN3_MOE = replace(
    QWEN2_MOE,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={**QWEN2.defaults, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    fixed=QWEN3.fixed,
    only={"decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": False},
    biases=QWEN3.biases,
    idle={},
)

# Megatron BERT whose layers use tanh GELU, while its head uses the exact one.
XLM_ROBERTA_XL = replace(
    MEGATRON_BERT,
    model_type="xlm-roberta-xl",
    architecture="XLMRobertaXLForMaskedLM",
    keys={name: key for name, key in BERT.keys.items() if name != "head_activation"},
    defaults={
        **BERT.defaults,
        "max_position_embeddings": 514,
        "layer_norm_eps": 1e-5,
        "type_vocab_size": 1,
        "pad_token_id": 1,
    },
    positions_follow_padding=True,
    prefix="roberta.",
    names={**BERT.names, "attention_norm": "attention.self_attn_layer_norm", "mlp_norm": "LayerNorm"},
    outer_names={
        **BERT.outer_names,
        "final_norm": "encoder.LayerNorm",
        "head_dense": "/lm_head.dense",
        "head_norm": "/lm_head.layer_norm",
        "head": "/lm_head.decoder",
    },
)

FAMILIES = {
    family.model_type: family
    for family in (
        *(GPT2, LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, GEMMA, NEMOTRON, OPT, FALCON, BERT, MEGATRON_BERT),
        *(STABLELM, PHI3, ARCEE, QWEN2_MOE, QWEN3_MOE, XLM_ROBERTA_XL),
    )
}
