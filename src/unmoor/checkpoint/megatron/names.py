"""Megatron's tensor names, old and new, as Unmoor's. `qkv` and `fc1` are still fused at this point."""

import re
from typing import NamedTuple

from unmoor.errors import CheckpointError

_PREFIX = re.compile(r"(?:(?:model|module|bert_model|language_model)\.)*")
_LAYER = re.compile(r"(?:encoder|decoder|transformer)\.layers\.(?:(\d{1,9})\.)?(.+)")
_EXPERT = re.compile(r"mlp\.experts\.(?:(?:local_)?experts\.)?(?:(\d{1,9})\.)?(linear_fc[12]\..*?)(\d{1,9})?")
# Training state, values that can be recomputed, and the last pipeline stage's copy of the token table.
_NOT_WEIGHTS = re.compile(
    r"^((chained_\d+\.)*optimizer|rng_state|rerun_state|common_state|modelopt_state)|_extra_state"
    r"|(^|\.)(rotary_pos_emb\.inv_freq|word_embeddings_for_head\.weight)$|^((model|module)\.)*(word_embeddings|mtp)\."
)

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": "tokens",
    "embedding.position_embeddings": "positions",
    "embedding.tokentype_embeddings": "token_types",
    "encoder.initial_layernorm": "embedding_norm",
    "output_layer": "head",
    "lm_head": "head",
    "lm_head.dense": "head_dense",
    "pooler.dense": "pooler",
    "binary_head": "binary_head",
}
_OUTSIDE_LAYERS |= {f"lm_head.{norm}": "head_norm" for norm in ("layernorm", "layer_norm", "norm")}
_OUTSIDE_LAYERS |= {
    f"{stack}.final_{norm}": "final_norm"
    for stack in ("encoder", "decoder", "transformer")
    for norm in ("layernorm", "norm")
}
_SPELLINGS = {
    "attention_norm": ("input_layernorm", "input_norm", "post_att_layernorm", "self_attention.linear_qkv.layer_norm"),
    "qkv": ("self_attention.linear_qkv", "self_attention.query_key_value", "attention.query_key_value"),
    "q_norm": ("self_attention.q_layernorm",),
    "k_norm": ("self_attention.k_layernorm",),
    "attention_out": ("self_attention.linear_proj", "self_attention.dense", "attention.dense"),
    "mlp_norm": (
        "post_attention_layernorm",
        "post_attention_norm",
        "post_self_attn_layernorm",
        "pre_mlp_layernorm",
        "post_mlp_layernorm",
        "mlp.linear_fc1.layer_norm",
    ),
    "fc1": ("mlp.linear_fc1", "mlp.dense_h_to_4h"),
    "up": ("mlp.dense_h_to_4h_2",),
    "down": ("mlp.linear_fc2", "mlp.dense_4h_to_h"),
    "router": ("mlp.router",),
}
_INSIDE_LAYERS = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_PARAMETER = re.compile(r"(.+?)[._](weight|bias|adapter\.linear_in\.weight|adapter\.linear_out\.weight)(_w|_v)?")
_LORA_PARAMETERS = {"adapter.linear_in.weight": "lora_in", "adapter.linear_out.weight": "lora_out"}

STACKED = -1  # in place of a layer's or expert's number: the tensor has an axis for them


class Name(NamedTuple):
    role: str
    parameter: str  # weight, bias, lora_in or lora_out
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return f"{layer}{expert}{self.role}.{self.parameter}"

    @property
    def split_axis(self) -> int | None:
        """The axis along which tensor parallelism cuts this tensor."""
        if self.role in ("tokens", "head", "qkv", "fc1", "up"):
            return 0
        return 1 if self.role in ("attention_out", "down") and self.parameter == "weight" else None


def is_weight(key: str) -> bool:
    return not _NOT_WEIGHTS.search(key)


def parse_name(key: str) -> Name:
    rest, layer, expert, roles = _PREFIX.sub("", key, count=1), None, None, _OUTSIDE_LAYERS
    if match := _LAYER.fullmatch(rest):
        layer, rest, roles = int(match[1] or STACKED), match[2], _INSIDE_LAYERS
        if match := _EXPERT.fullmatch(rest):
            expert, rest = int(match[1] or match[3] or STACKED), f"mlp.{match[2]}"
    if not (match := _PARAMETER.fullmatch(rest)) or not (role := roles.get(match[1])) or (match[3] and role != "fc1"):
        raise CheckpointError(
            f"The checkpoint has a tensor, {key[:200]}, from a kind of layer or adapter that Unmoor does not implement."
        )
    role = {"_w": "gate", "_v": "up"}.get(match[3], role)
    return Name(role, _LORA_PARAMETERS.get(match[2], match[2]), layer, expert)
