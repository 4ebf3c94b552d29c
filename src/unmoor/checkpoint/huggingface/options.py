"""The settings that need a rule of their own, each with its reading and its writing."""

import math

from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.huggingface.family import Fields, Option
from unmoor.model.spec import Experts, Spec


def _widest_window(spec: Spec) -> int | None:
    return max(filter(None, spec.windows), default=None)


def _read_window(config: Config, fields: Fields) -> Fields:
    if config.flag("layer_types"):
        return _windows_by_layer(config)
    return {"windows": (config.size("sliding_window"),) * fields["layers"]} if config.flag("sliding_window") else {}


def _windows_by_layer(config: Config) -> Fields:
    kinds = config.get("layer_types", list)
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types")
    windows = tuple(config.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds)
    return {"windows": windows if any(windows) else ()}


def _read_qwen_windows(config: Config, fields: Fields) -> Fields:
    if config.flag("layer_types"):
        return _windows_by_layer(config)
    first = config.get("max_window_layers", int, 28)
    if not (config.flag("use_sliding_window") and config.flag("sliding_window") and first < fields["layers"]):
        return {}
    return {"windows": tuple(config.size("sliding_window") if n >= first else None for n in range(fields["layers"]))}


def _write_qwen_windows(spec: Spec) -> Fields:
    if not _widest_window(spec):
        return {"use_sliding_window": False}
    kinds = ["sliding_attention" if window else "full_attention" for window in spec.windows]
    return {"use_sliding_window": True, "sliding_window": _widest_window(spec), "layer_types": kinds}


WINDOW = Option(_read_window, lambda spec: {"sliding_window": _widest_window(spec)})
QWEN_WINDOWS = Option(_read_qwen_windows, _write_qwen_windows)


def experts(count_key: str, renormalize_key: str | None = None) -> Option:
    """Without `renormalize_key`, the family always renormalizes."""

    def read(config: Config, _: Fields) -> Fields:
        count = config.size("num_local_experts" if config.flag("num_local_experts") else count_key)
        renormalize = renormalize_key is None or config.flag(renormalize_key)
        return {"experts": Experts(count, config.size("num_experts_per_tok", 2), renormalize)}

    def write(spec: Spec) -> Fields:
        mixture = spec.experts or Experts(1, 1, renormalize=True)
        values: Fields = {count_key: mixture.count, "num_experts_per_tok": mixture.active}
        return values | {renormalize_key: mixture.renormalize} if renormalize_key else values

    return Option(read, write)


def _read_gemma(config: Config, fields: Fields) -> Fields:
    # The first releases say "gelu" and mean its tanh approximation.
    activation = "gelu_tanh" if config.values["hidden_act"] == "gelu" else fields["activation"]
    return {"embedding_scale": math.sqrt(fields["hidden_size"]), "activation": activation}


def _read_llama(config: Config, fields: Fields) -> Fields:
    if fields["hidden_size"] % fields["heads"]:
        config.refuse("num_attention_heads", "Llama needs it to divide hidden_size.")
    return {}


GEMMA = Option(_read_gemma, lambda _: {})
EVEN_HEADS = Option(_read_llama, lambda _: {})
UNSCALED_ATTENTION = Option(
    lambda config, _: {} if config.flag("scale_attn_weights") else {"attention_scale": 1.0},
    lambda spec: {"scale_attn_weights": spec.attention_scale != 1},
)
OPT_NORMS = Option(
    lambda config, _: {"block": "pre_norm" if config.flag("do_layer_norm_before") else "post_norm"},
    lambda spec: {"do_layer_norm_before": spec.block != "post_norm"},
)


def _read_opt_projection(config: Config, fields: Fields) -> Fields:
    if config.size("word_embed_proj_dim", fields["hidden_size"]) != fields["hidden_size"]:
        config.refuse("word_embed_proj_dim", "It must equal hidden_size, as in every OPT but the 350m.")
    return {}


OPT_PROJECTION = Option(_read_opt_projection, lambda spec: {"word_embed_proj_dim": spec.hidden_size})


def _read_falcon(config: Config, fields: Fields) -> Fields:
    parallel = config.flag("parallel_attn")
    if not config.flag("new_decoder_architecture"):
        kv_heads = 1 if config.flag("multi_query") else fields["heads"]
        return {"kv_heads": kv_heads, "block": "parallel" if parallel else "pre_norm", "shared_norm": parallel}
    if not parallel:
        config.refuse("parallel_attn", "new_decoder_architecture needs it.")
    return {
        "kv_heads": config.size("num_kv_heads", fields["heads"]),
        "block": "parallel",
        "shared_norm": config.size("num_ln_in_parallel_attn", 2, limit=2) == 1,
    }


def _write_falcon(spec: Spec) -> Fields:
    parallel = spec.block == "parallel"
    new = parallel and not (spec.shared_norm and spec.kv_heads in (1, spec.heads))
    return {
        "parallel_attn": parallel,
        "new_decoder_architecture": new,
        "multi_query": spec.kv_heads == 1,
        "num_kv_heads": spec.kv_heads if new else spec.heads,
        "num_ln_in_parallel_attn": 2 - spec.shared_norm if new else None,
    }


FALCON = Option(_read_falcon, _write_falcon)
