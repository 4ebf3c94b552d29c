"""What a row of the family table holds, and how it turns a config into a Spec and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unmoor.checkpoint.huggingface.config import ACTIVATIONS, Config, read_rotary, write_rotary
from unmoor.model.spec import Spec

Fields = dict[str, Any]

MAX_LAYERS = 4096


@dataclass(frozen=True)
class Option:
    """Config keys that do not map one to one onto fields of the Spec."""

    read: Callable[[Config, Fields], Fields]  # given the fields read so far
    write: Callable[[Spec], Fields]


@dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture of transformers."""

    model_type: str
    architecture: str  # the class with a language-model head

    keys: Mapping[str, str]  # field of the Spec -> config key
    defaults: Mapping[str, Any]  # what transformers assumes for an absent key
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields of the Spec that no key changes
    only: Mapping[str, Any] = field(default_factory=dict)  # keys of which one value is implemented
    rotary: Literal["whole", "partial"] | None = None
    options: tuple[Option, ...] = ()

    prefix: str  # of the tensors below the head; a model saved without its head leaves it out
    layer: str  # what stands before the layer number
    names: Mapping[str, str]  # our name -> theirs, within a layer; parts of a fused matrix share a name
    outer_names: Mapping[str, str]  # the same, outside the layers; a leading "/" means no prefix
    biases: Mapping[str | None, tuple[str, ...]] = field(default_factory=dict)  # config flag (None: always) -> layers
    transposed: bool = False  # a layer's matrices are [in, out]
    grouped_qkv: bool = False  # fused rows are q, k, v for each key-value head in turn
    position_offset: int = 0  # unused rows at the top of the table of positions
    # RoBERTa's way: the rows up to the padding token's id are unused, and max_position_embeddings counts them.
    positions_follow_padding: bool = False
    idle: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)  # add nothing; None is hidden_size

    # AutoTokenizer imposes this family's own rules on any vocabulary. A tokenizer.json with these texts has them too.
    tokenizer_marks: tuple[bytes, ...] = ()

    def keeps_tokenizer(self, tokenizer_json: bytes) -> bool:
        return all(mark in tokenizer_json for mark in self.tokenizer_marks)

    def read(self, values: Mapping[str, Any]) -> Spec:
        config = self.with_defaults(values)
        for key, value in self.only.items():
            if config.values.get(key) not in (None, value):
                config.refuse(key)
        hidden, heads = config.size(self.keys["hidden_size"]), config.size(self.keys["heads"])
        derived = {"kv_heads": heads, "head_size": hidden // heads, "ffn_size": 4 * hidden}
        fields: Fields = {"family": self.model_type, **derived, **self.fixed}
        for name, key in self.keys.items():
            match name:
                case "activation" | "head_activation":
                    fields[name] = config.activation(key)
                case "norm_eps":
                    fields[name] = config.number(key)
                case "layers":
                    fields[name] = config.size(key, limit=MAX_LAYERS)
                case _:
                    fields[name] = config.size(key, derived.get(name))
        fields["tied_embeddings"] = config.flag("tie_word_embeddings")
        if self.positions_follow_padding:
            fields["context_length"] -= self.skipped_positions(values)
        if self.rotary:
            fields["rotary"] = read_rotary(config, fields["head_size"], self.rotary == "partial")
        for option in self.options:
            fields |= option.read(config, fields)
        return Spec(**fields)

    def write(self, spec: Spec, token_ids: Fields) -> Fields:
        """The nearest config. Reading it back shows whether it is the same model."""
        values: Fields = {"architectures": [self.architecture], "model_type": self.model_type, **self.only}
        for name, key in self.keys.items():
            value = getattr(spec, name)
            # No size may be 0, not even that of the token types.
            values.setdefault(key, ACTIVATIONS[value][0] if name.endswith("activation") else value or 1)
        values["tie_word_embeddings"] = spec.tied_embeddings
        values |= token_ids
        if self.positions_follow_padding:
            values["max_position_embeddings"] += self.skipped_positions(values)
        if self.rotary and spec.rotary:
            values |= write_rotary(spec.rotary, spec.head_size, self.rotary == "partial")
        for option in self.options:
            values |= option.write(spec)
        return values

    def with_defaults(self, values: Mapping[str, Any]) -> Config:
        return Config({**self.defaults, **values})

    def skipped_positions(self, values: Mapping[str, Any]) -> int:
        if self.positions_follow_padding:
            return max(self.with_defaults(values).get("pad_token_id", int), 0) + 1
        return self.position_offset

    def biased(self, values: Mapping[str, Any]) -> set[str]:
        """The kinds of linear layer that have a bias."""
        config = self.with_defaults(values)
        return {role for flag, roles in self.biases.items() if flag is None or config.flag(flag) for role in roles}
