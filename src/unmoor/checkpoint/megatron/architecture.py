"""The spec that a checkpoint's options and tensor shapes describe."""

import math
from dataclasses import replace
from typing import Literal

from unmoor.checkpoint.megatron.gather import Tensors
from unmoor.checkpoint.megatron.names import Name
from unmoor.checkpoint.megatron.options import Options, unsupported
from unmoor.errors import CheckpointError
from unmoor.model.spec import Experts, Llama3Scaling, Rotary, Spec

# Each hands GELU to a kernel that approximates it.
_FUSIONS = ("bias_activation_fusion", "use_te_activation_func", "use_transformer_engine_op_fuser")
_POST_NORM = {"transformer_block_type": "post_ln", "bert_type": "huggingface"}
_NORMS: dict[str, Literal["layer", "rms"]] = {"": "layer", "layernorm": "layer", "rmsnorm": "rms"}


def build_spec(options: Options, tensors: Tensors, heads: int | None, vocab_size: int | None) -> Spec:
    """`heads` is the user's, and `vocab_size` the tokenizer's, where they are known."""

    def shape(role: str, layer: int | None = None, expert: int | None = None) -> tuple[int, ...]:
        name = Name(role, "weight", layer, expert)
        if name not in tensors or len(tensors[name].shape) != 2:
            raise CheckpointError(f"The checkpoint lacks the matrix {name}. It is incomplete, or only an adapter.")
        return tensors[name].shape

    roles = {name.role for name in tensors}
    table_rows, hidden = shape("tokens")
    if vocab_size and vocab_size > table_rows:
        raise CheckpointError(
            f"The tokenizer has {vocab_size} tokens, but the model has only {table_rows}. "
            "Pass the one that it was trained with as --tokenizer."
        )
    layers = len({name.layer for name in tensors} - {None})
    for option, found in (("num_layers", layers), ("hidden_size", hidden)):
        if (options.count(option) or found) != found:
            raise CheckpointError(f"The config gives {option} as {options[option]}, but the weights have {found}.")

    heads = _heads(options, heads, hidden)
    head_size = options.count("kv_channels") or hidden // heads
    rotary = _rotary(options, head_size) if options.get("position_embedding_type") == "rope" else None
    lengths = (options.count("max_position_embeddings") or 0, options.count("seq_length") or 0)
    if (norm := _NORMS.get(options.text("normalization").lower())) is None:
        raise unsupported("normalization", options["normalization"])
    activation = options["activation"]
    if activation == "gelu" and any(map(options.flag, _FUSIONS)):
        activation = "gelu_tanh"
    block = _block(options, tensors)
    encoder = options.flag("encoder")
    experts = _experts(options, shape("router", 0)[0]) if "router" in roles else None

    spec = Spec(
        family="",
        vocab_size=vocab_size or table_rows,
        context_length=max(lengths) if rotary else shape("positions")[0],
        hidden_size=hidden,
        layers=layers,
        heads=heads,
        kv_heads=options.count("num_query_groups") or heads,
        head_size=head_size,
        ffn_size=shape("down", 0, 0 if experts else None)[1],
        causal=not encoder,
        block=block,
        shared_norm=block == "parallel" and not options.flag("new_decoder_architecture"),
        norm=norm,
        norm_eps=options.number("layernorm_epsilon") or 1e-5,
        norm_plus_one=options.flag("layernorm_zero_centered_gamma"),
        qk_norm=options.flag("qk_layernorm"),
        rotary=rotary,
        windows=_windows(options, layers),
        attention_scale=options.number("softmax_scale"),
        activation=activation,
        gated=options.flag("gated_linear_unit"),
        experts=experts,
        embedding_scale=math.sqrt(hidden) if options.flag("apply_embedding_scaling") else 1.0,
        embedding_norm=block == "post_norm" and "embedding_norm" in roles,
        token_types=shape("token_types")[0] if "token_types" in roles else 0,
        head="lm" if not encoder else "masked_lm" if "head_dense" in roles else "none",
        head_activation="gelu_tanh" if encoder and options.get("head_activation") == "gelu_tanh" else "gelu",
        tied_embeddings=options.flag("share_embeddings_and_output_weights", Name("head", "weight") not in tensors),
    )
    return replace(spec, family=_family(spec, options, tensors))


def _block(options: Options, tensors: Tensors) -> Literal["pre_norm", "post_norm", "parallel"]:
    for option, value in _POST_NORM.items():
        if options.get(option) == value:
            if Name("final_norm", "weight") in tensors:  # as in mcore's GPT, which does not read the option
                raise unsupported(f"{option}, in a model with a final norm,", value)
            return "post_norm"
    if not (options.flag("falcon") and any(map(options.flag, ("new_decoder_architecture", "parallel_attention")))):
        return "pre_norm"
    if Name("down", "bias", 0) in tensors:
        raise unsupported("bias, in a parallel Falcon layer,", True)
    return "parallel"


def _heads(options: Options, supplied: int | None, hidden: int) -> int:
    if recorded := options.count("num_attention_heads"):
        return recorded
    if supplied is None:
        raise CheckpointError(
            "The checkpoint does not record its number of attention heads, and the weights do not show it. "
            "Pass it as --heads (NVIDIA's 345m models have 16)."
        )
    if supplied < 1 or hidden % supplied:
        raise CheckpointError(f"--heads is {supplied}, which does not divide the hidden size, {hidden}.")
    return supplied


def _rotary(options: Options, head_size: int) -> Rotary:
    scaling = options.get("llama3_scaling")
    return Rotary(
        channels=int(head_size * min(options.number("rotary_percent") or 1, 1)),
        base=options.number("rotary_base") or 10000.0,
        interleaved=options.flag("rotary_interleaved"),
        position_divisor=options.number("seq_len_interpolation_factor") or 1.0,
        llama3=scaling if isinstance(scaling, Llama3Scaling) else None,
    )


def _experts(options: Options, count: int) -> Experts:
    if options.count("num_moe_experts") != count:
        raise CheckpointError(f"The weights have {count} experts, but the config does not say so.")
    # A softmax over the picked scores is the softmax over all of them, renormalized.
    return Experts(count, options.count("moe_router_topk") or 2, not options.flag("moe_router_pre_softmax"))


def _windows(options: Options, layers: int) -> tuple[int | None, ...]:
    match options.get("window_size"):
        case None | [-1, -1 | 0]:
            return ()
        case [int(before), 0] if not options.flag("encoder"):
            window = before + 1  # Transformer Engine does not count the token itself
        case other:
            raise unsupported("window_size", other)
    match options.get("window_attn_skip_freq"):
        case None:
            return (window,) * layers
        case int(period) if period > 0:
            return tuple(window if (layer + 1) % period else None for layer in range(layers))
        case [*pattern]:
            return tuple(window if windowed else None for windowed in pattern)
        case other:
            raise unsupported("window_attn_skip_freq", other)


def _family(spec: Spec, options: Options, tensors: Tensors) -> str:
    """The nearest well-known architecture. Megatron has one model class for them all."""
    llama_like = spec.rotary and spec.gated and spec.norm == "rms"
    traits = {
        "bert": not spec.causal,
        "falcon": options.flag("falcon"),
        "gemma": llama_like and spec.embedding_scale != 1,
        "qwen3": llama_like and spec.qk_norm,
        "mixtral": llama_like and spec.experts,
        "qwen2": llama_like and Name("qkv", "bias", 0) in tensors and Name("down", "bias", 0) not in tensors,
        "mistral": llama_like and spec.windows,
        "llama": llama_like,
        "nemotron": spec.activation == "relu2",
    }
    return next((family for family, present in traits.items() if present), "gpt")
