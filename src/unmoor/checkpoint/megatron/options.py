"""A model's settings under megatron-core's names, and the ones that Unmoor refuses."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from unmoor.errors import CheckpointError

_OFF = (None, False)
# Options that change the arithmetic in a way that the graph cannot follow, with the values at which they do not.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "position_embedding_type": (None, "learned_absolute", "rope"),
    "transformer_block_type": (None, "pre_ln", "post_ln"),
    "attention_type": (None, "multihead"),
    "softmax_type": (None, "vanilla"),
    "bert_type": (None, "megatron", "huggingface"),
    "rotary_scaling_factor": (None, 1),
    "spec": (None, ["local"]),
    "transformations": (None, []),
    "drop_layers": (None, []),
} | dict.fromkeys(
    (
        "activation_func_clamp_value",
        "activation_func_tanh_clamp_scale",
        "activation_func_tanh_clamp_scale_linear",
        "apply_residual_connection_post_layernorm",
        "attention_output_gate",
        "attn_logit_softcapping",
        "enable_mhc_connections",
        "experimental_attention_variant",
        "final_logit_softcapping",
        "glu_linear_offset",
        "headscale",
        "heterogeneous_block_specs",
        "heterogeneous_layers_config_path",
        "hybrid_layer_pattern",
        "hybrid_override_pattern",
        "is_hybrid_model",
        "mrope_section",
        "multi_latent_attention",
        "multi_query_attention",
        "no_rope_freq",
        "qk_l2_norm",
        "query_pre_attn_scalar",
        "quick_geglu",
        "retro_add_retriever",
        "use_mup",
        "wide_residual",
    ),
    _OFF,
)
_NEUTRAL_WITH_EXPERTS: Mapping[str, tuple[Any, ...]] = {
    "moe_router_score_function": (None, "softmax"),
    "moe_router_topk_scaling_factor": (None, 1),
} | dict.fromkeys(
    (
        "moe_apply_probs_on_input",
        "moe_expert_capacity_factor",
        "moe_latent_size",
        "moe_mlp_glu_interleave_size",
        "moe_num_hash_layers",
        "moe_router_enable_expert_bias",
        "moe_router_force_biased",
        "moe_router_force_load_balancing",
        "moe_router_group_topk",
        "moe_router_topk_limited_devices",
        "moe_shared_expert_intermediate_size",
        "moe_shortcut_connection",
        "moe_token_dropping",
        "moe_use_norm_before_up_proj",
    ),
    _OFF,
)
# Balancing by a loss affects training alone. Several may be listed.
_BALANCING_LOSSES = (None, "none", "aux_loss", "seq_aux_loss", "global_aux_loss")
_REMEDIES = {
    "moe_expert_capacity_factor": "It drops tokens by what else is in the batch. To drop none, set it to null.",
}


def brief(value: object) -> str:
    """A value from a checkpoint, cut to fit in a message."""
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)


def unsupported(option: str, value: object) -> CheckpointError:
    refusal = f"The checkpoint sets {option} to {brief(value)}, which Unmoor does not implement."
    return CheckpointError(f"{refusal} {_REMEDIES.get(option, '')}".strip())


class Options(dict[str, Any]):
    """Settings from a file, so each is checked as it is read. A null counts as absent."""

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        if value not in (None, False, True):
            raise self._invalid(name, "true or false")
        return default if value is None else bool(value)

    def number(self, name: str) -> float | None:
        if (value := self.get(name)) is None:
            return None
        try:
            number = float(value)  # YAML takes 1e-5 for a string
        except (OverflowError, TypeError, ValueError):
            number = math.nan
        if not 0 < number < math.inf:
            raise self._invalid(name, "a positive number")
        return number

    def count(self, name: str) -> int | None:
        if (number := self.number(name)) is not None and not number.is_integer():
            raise self._invalid(name, "a whole number")
        return None if number is None else int(number)

    def text(self, name: str) -> str:
        if not isinstance(value := self.get(name) or "", str):
            raise self._invalid(name, "text")
        return value

    def section(self, name: str) -> "Options":
        if not isinstance(value := self.get(name) or {}, dict):
            raise self._invalid(name, "a mapping")
        return Options(value)

    def target(self, name: str) -> str:
        """The dotted name of the class or function that a setting stands for. It is matched, never imported."""
        return self.text(name) if isinstance(self.get(name), str) else self.section(name).text("_target_")

    def plus(self, *others: Mapping[str, Any], **changes: Any) -> "Options":
        """These options, overridden by the others' that are not null."""
        return Options(self | {k: v for other in (*others, changes) for k, v in other.items() if v is not None})

    def refuse_unsupported(self) -> None:
        neutral = dict(_NEUTRAL)
        if self.get("num_moe_experts"):
            neutral |= _NEUTRAL_WITH_EXPERTS
            neutral["moe_layer_freq"] = (None, 1, [1] * min(self.count("num_layers") or 0, 10_000))
            balancing = self.get("moe_router_load_balancing_type")
            if any(kind not in _BALANCING_LOSSES for kind in (balancing if type(balancing) is list else [balancing])):
                raise unsupported("moe_router_load_balancing_type", balancing)
        for name, values in neutral.items():
            if self.get(name) not in values:
                raise unsupported(name, self[name])

    def _invalid(self, name: str, kind: str) -> CheckpointError:
        return CheckpointError(f"The checkpoint's config gives {name} as {brief(self[name])}; it must be {kind}.")
