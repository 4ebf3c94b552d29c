"""The four ways to write a model's config, each translated to megatron-core's option names.

A few options have no name there: `activation` (one of the spec's), `encoder`, `llama3_scaling`,
`apply_embedding_scaling`, `falcon`, and `checkpoint_version` for the order of the QKV rows.
"""

import re
from typing import Any

from unmoor.checkpoint.megatron.options import Options, brief, unsupported
from unmoor.errors import CheckpointError
from unmoor.model.spec import Llama3Scaling

_NEMO1_ACTIVATIONS = {"gelu": "gelu", "geglu": "gelu", "reglu": "relu", "swiglu": "silu", "squared-relu": "relu2"}
# `name` picks the kind of layer. Any other value is only the name of the run, which old releases allowed.
_NEMO1_OTHER_LAYERS = re.compile("gemma2|hyena|mamba|griffin")
_NEMO1_CUSTOMIZATIONS = ("new_decoder_architecture", "parallel_attention", "window_size", "softmax_scale")
_NEMO1_GPT = re.compile(r"MegatronGPT(SFT|DPO|Actor|SPIN|KTO|RS|Reinforce)?Model|GPT(SFT|SteerLM)Model")
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")

_FUNCTIONS = {"gelu": "gelu", "erf_gelu": "gelu", "silu": "silu", "relu": "relu", "squared_relu": "relu2"}
_FUNCTIONS |= dict.fromkeys(("openai_gelu", "fast_gelu", "gelu_impl", "gelu_pytorch_tanh"), "gelu_tanh")
_FUNCTIONS["relu2"] = "relu2"
# The classes that add no arithmetic to their fields, other than what `from_class` adds.
_FAMILIES = (
    "(Bridge)?GPT|Llama(2|3|31|32)?|CodeLlama|MLPerfLoRALlama|LlamaNemotron|Llama31Nemotron(Nano8B|70B)"
    "|Mistral(NeMo(2407)?)?|Mixtral|Nemotron[34]?|Qwen(2|25|3|3MoE)|(Code)?Gemma|Starcoder2?|Phi3|ChatGLM[23]?"
    "|Baichuan2|(Megatron|HuggingFace)?Bert(Base|Large)?"
)
_CLASS = re.compile(
    rf"(nemo|megatron)\.[\w.]+\.(?P<family>{_FAMILIES})(Model|(Config|ModelConfig|(Model)?Provider)\w*)"
)
_LAYER_SPEC = re.compile(
    r"(nemo|megatron)\.[\w.]+\.((default|local|quantization|modelopt_transformer|transformer_engine(_full)?)_layer_spec"
    r"|get_(gpt|bert)_(decoder_block|layer_(local|modelopt|with_transformer_engine))_spec)"
)


def resolve_references(config: Options, *path: str) -> Options:
    """The section at `path`, with OmegaConf's `${key}` values looked up. One that leads nowhere stays as text."""

    def resolve(value: Any, at: tuple[str, ...]) -> Any:
        for _ in range(16):
            if not isinstance(value, str) or not (match := _REFERENCE.fullmatch(value)):
                break
            start = at[: len(at) + 1 - len(match[1])] if match[1] else ()
            keys = (*start, *match[2].removeprefix("model.").split("."))  # the file was the `model` section
            found: Any = config
            for key in keys:
                found = found.get(key, value) if isinstance(found, dict) else value
            value, at = found, keys[:-1]
        return value

    section = config
    for key in path:
        section = section.section(key)
    return Options({key: resolve(value, path) for key, value in section.items()})


def from_nemo1(config: Options) -> Options:
    """`model_config.yaml`. NeMo passes on any key that megatron-core knows, so only the others are translated."""
    target = config.text("target")
    name = target.rpartition(".")[2]
    if re.search(r"\.(asr|tts|audio|speechlm\d*|speech_llm)\.", target):
        raise CheckpointError(f"This .nemo holds a speech model ({name}). Unmoor opens language models only.")
    if name == "MegatronBertModel":
        return _nemo1_transformer(config, encoder=True, mcore=config.flag("mcore_bert"))
    if not name or _NEMO1_GPT.fullmatch(name):
        return _nemo1_transformer(config, encoder=False, mcore=config.flag("mcore_gpt"))
    if ".nlp." in target and "language_model" in config:
        return _nemo1_task_model(config)
    raise CheckpointError(f"This .nemo holds a {name}. Unmoor opens NeMo's Megatron GPT and BERT models.")


def _nemo1_task_model(config: Options) -> Options:
    """A classifier or tagger around a Megatron BERT."""
    encoder = config.section("language_model").section("config")
    options = config.plus({str(key).replace("-", "_"): value for key, value in encoder.items()})
    if not options.get("num_attention_heads"):
        raise CheckpointError(
            "This .nemo is a fine-tuned task model that records nothing of its encoder, so the order of its attention "
            "rows is unknown. Unpack it, and copy num_attention_heads and megatron_legacy into model_config.yaml "
            "from the model that it was tuned from."
        )
    return _nemo1_transformer(options, encoder=True, mcore=False)


def _nemo1_transformer(config: Options, encoder: bool, mcore: bool) -> Options:
    if _NEMO1_OTHER_LAYERS.search(config.text("name")):
        raise unsupported("name", config["name"])
    customized = config.section("mcore_customization_config")
    for key, value in customized.items():
        if key not in _NEMO1_CUSTOMIZATIONS and value is not None:
            raise unsupported(f"mcore_customization_config.{key}", value)

    named = config.text("activation") or "gelu"
    if (activation := _NEMO1_ACTIVATIONS.get(named.removeprefix("fast-"))) is None:
        raise unsupported("activation", named)
    fused = config.flag("bias_gelu_fusion" if encoder and not mcore else "bias_activation_fusion", True)
    if not mcore and fused and config.flag("bias", True) and activation != "gelu":
        raise unsupported(f"bias_activation_fusion (with which NeMo skips {named})", True)

    scale = None
    if not config.flag("normalize_attention_scores", True):
        # Layer scaling would then multiply the scores by the layer's number, with nothing to undo it.
        if mcore or config.flag("apply_query_key_layer_scaling", True):
            raise unsupported("normalize_attention_scores", False)
        scale = 1.0

    norm = config.text("normalization").lower()
    tanh_head = encoder and not mcore and config.flag("openai_gelu")
    return config.plus(
        customized,
        encoder=encoder,
        falcon=config.text("name") == "megatron_falcon_gpt",
        activation="gelu_tanh" if config.flag("openai_gelu") else activation,
        head_activation="gelu_tanh" if tanh_head else "gelu",
        gated_linear_unit=named.endswith("glu"),
        bias_activation_fusion=fused,
        add_bias_linear=config.get("bias"),
        add_qkv_bias=config.get("qkv_bias"),
        normalization="layernorm" if norm in ("layernorm1p", "low_precision_layernorm") else norm,
        layernorm_zero_centered_gamma=norm == "layernorm1p" or None,
        rotary_percent=config.get("rotary_percentage"),
        llama3_scaling=_llama3_scaling(config) if config.flag("scale_positional_embedding") else False,
        softmax_scale=scale,
        seq_length=config.get("encoder_seq_length"),
        checkpoint_version=0 if config.flag("megatron_legacy") else 3,
    )


def from_class(fields: Options, *classes: str) -> Options:
    """The `config` of NeMo 2's `model.yaml`, or the `model` of a `run_config.yaml`. Its classes imply some options."""
    families = []
    for name in classes:
        if not (match := _CLASS.fullmatch(name)):
            raise CheckpointError(f"The checkpoint's model class is {brief(name)}, which Unmoor does not implement.")
        families.append(match["family"])
    fields = fields.plus(fields.section("transformer"))
    if (layer := fields.target("transformer_layer_spec")) and not _LAYER_SPEC.fullmatch(layer):
        raise unsupported("transformer_layer_spec", layer)
    function = fields.target("activation_func") or "gelu"
    if (activation := _FUNCTIONS.get(function.rpartition(".")[2])) is None:
        raise unsupported("activation_func", function)
    if function.endswith(".gelu") and fields.section("activation_func").get("approximate") == "tanh":
        activation = "gelu_tanh"

    scaling: Llama3Scaling | bool = False
    if fields.flag("rope_scaling"):
        scaling = Llama3Scaling(fields.number("rope_scaling_factor") or 8.0)
    elif any(family.startswith(("Llama31", "Llama32")) for family in families):
        scaling = _llama3_scaling(fields, 32.0 if "Llama32" in families else 8.0)
    return fields.plus(
        activation=activation,
        encoder=any("Bert" in family for family in families),
        apply_embedding_scaling=any("Gemma" in family for family in families) or None,
        llama3_scaling=scaling,
    )


def from_args(args: Options, mcore: bool, encoder: bool) -> Options:
    """Megatron-LM's pickled command line, which the earliest files lack. Its names drift from release to release."""
    # megatron-core's own models never read --openai-gelu: it is not among the arguments that reach their config.
    tanh = args.flag("openai_gelu") and not mcore
    activation = "silu" if args.flag("swiglu") else "relu2" if args.flag("squared_relu") else "gelu"
    positions = "rope" if args.flag("use_rotary_position_embeddings") else args.get("position_embedding_type")
    untied = args.get("untie_embeddings_and_output_weights")
    options = args.plus(
        encoder=encoder,
        activation="gelu_tanh" if tanh else activation,
        head_activation="gelu_tanh" if tanh else "gelu",
        gated_linear_unit=args.flag("swiglu"),
        bias_activation_fusion=args.flag("bias_gelu_fusion", default=not encoder),
        layernorm_epsilon=args.get("norm_epsilon"),
        layernorm_zero_centered_gamma=args.get("apply_layernorm_1p"),
        tensor_model_parallel_size=args.get("tensor_model_parallel_size") or args.get("model_parallel_size"),
        share_embeddings_and_output_weights=None if untied is None else not untied,
        position_embedding_type=positions,
        rotary_base=args.get("rotary_base") or args.get("rope_theta"),
        seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
        llama3_scaling=args.flag("use_rope_scaling") and Llama3Scaling(args.number("rope_scaling_factor") or 8.0),
        num_moe_experts=args.get("num_experts"),
    )
    if not args.flag("group_query_attention"):
        options.pop("num_query_groups", None)  # it is 1 by default, and means nothing
    return options


def _llama3_scaling(config: Options, factor: float = 8.0) -> Llama3Scaling:
    scaling = Llama3Scaling(
        config.number("scale_factor") or factor,
        config.number("low_freq_factor") or 1.0,
        config.number("high_freq_factor") or 4.0,
        config.count("old_context_len") or 8192,
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise unsupported("high_freq_factor", scaling.high_freq_factor)
    return scaling
