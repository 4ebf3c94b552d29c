"""The JSON files of a Hugging Face folder, and the spellings that several families share."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from unmoor.checkpoint.containers.plain_json import load_json
from unmoor.checkpoint.containers.region import Region
from unmoor.checkpoint.containers.tree import Tree
from unmoor.errors import CheckpointError
from unmoor.model.spec import Activation, Llama3Scaling, Rotary

T = TypeVar("T")

# The first name of each function is the one that is written.
ACTIVATIONS: dict[Activation, tuple[str, ...]] = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "silu": ("silu", "swish"),
    "relu": ("relu",),
    "relu2": ("relu2",),
}


@dataclass(frozen=True)
class Config:
    """Settings whose types are checked as they are read."""

    values: Mapping[str, Any]
    file: str = "config.json"

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(load_json(Region.of(path), dict), path.name)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise CheckpointError(f"{self.file} lacks {key}.")
        if not isinstance(value, kind):
            raise CheckpointError(f"{self.file} gives {key} as {value!r}; it must be of type {kind.__name__}.")
        return value

    def part(self, key: str) -> "Config":
        """The settings nested under `key`; none if it is absent."""
        return Config(self.get(key, dict, {}), f"{self.file}: {key}")

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

    def size(self, key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
        if not 0 < (size := self.get(key, int, default)) <= limit:
            raise CheckpointError(f"{self.file} gives {key} as {size}; it must be from 1 to {limit}.")
        return size

    def number(self, key: str, default: float | None = None) -> float:
        number = self.get(key, object, default)
        if not isinstance(number, int | float) or not 0 < number < 1e300:
            raise CheckpointError(f"{self.file} gives {key} as {number!r}; it must be a positive number.")
        return float(number)

    def activation(self, key: str) -> Activation:
        name = self.get(key, str)
        return next((ours for ours, names in ACTIVATIONS.items() if name in names), None) or self.refuse(key)

    def refuse(self, key: str, remedy: str = "") -> NoReturn:
        value = json.dumps(self.values.get(key))[:200]
        raise CheckpointError(f"{self.file} sets {key} to {value}, which Unmoor does not implement. {remedy}".strip())


def read_generation_config(tree: Tree, config: Config) -> dict[str, Any]:
    ids = {key: config.values.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    name = "generation_config.json"
    values = ids | (load_json(tree.file(name), dict) if name in tree else {})
    ends = values["eos_token_id"]
    if ends is not None and not all(type(end) is int for end in (ends if isinstance(ends, list) else [ends])):
        raise CheckpointError(f"{tree.name} gives eos_token_id as {ends!r}; it must be a token id or a list of them.")
    return {key: value for key, value in values.items() if value is not None}


def read_rotary(config: Config, head_size: int, partial: bool) -> Rotary:
    """transformers 5 keeps everything in rope_parameters; 4 has rope_scaling, with the rest beside it."""
    nested = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    rope = Config({**config.values, "rope_type": nested.get("type", "default"), **nested})
    if any(isinstance(value, dict) for value in nested.values()):
        config.refuse("rope_parameters")
    fraction = rope.number("partial_rotary_factor", 1.0)
    if fraction != 1 and not partial:
        rope.refuse("partial_rotary_factor")
    channels, base = int(head_size * fraction), rope.number("rope_theta", 10000.0)
    kind = rope.get("rope_type", str, "default")
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context length
        return Rotary(channels, base)
    if kind == "linear":
        return Rotary(channels, base, position_divisor=rope.number("factor"))
    if kind != "llama3":
        rope.refuse("rope_type", "The known types are default, linear, dynamic and llama3.")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "It must be above low_freq_factor.")
    context = rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))
    return Rotary(channels, base, llama3=Llama3Scaling(rope.number("factor"), low, high, context))


def write_rotary(rotary: Rotary, head_size: int, partial: bool) -> dict[str, Any]:
    """The spelling of transformers 4, which 5 reads too."""
    values: dict[str, Any] = {"rope_theta": float(rotary.base)}
    if partial:
        fraction = rotary.channels / head_size
        rounds_down = int(head_size * fraction) < rotary.channels
        values["partial_rotary_factor"] = math.nextafter(fraction, 1) if rounds_down else fraction
    if rotary.llama3:
        values["rope_scaling"] = {
            "rope_type": "llama3",
            **{key: float(getattr(rotary.llama3, key)) for key in ("factor", "low_freq_factor", "high_freq_factor")},
            "original_max_position_embeddings": rotary.llama3.original_context,
        }
    elif rotary.position_divisor != 1:
        values["rope_scaling"] = {"rope_type": "linear", "factor": float(rotary.position_divisor)}
    return values
