"""The models under test, and the work that a token costs each of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.serving.random_models import RANDOM_MODELS, random_model

SHORT_NAMES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
    "8B-shapes": "random/Llama-3-8B-2-layers",
    "experts": "random/Mixtral-8-experts",
}
WEIGHT_BITS = {"int8": 8, "int4": 4, "bf16": 16}


@dataclass(frozen=True)
class Shape:
    layer_weights: int
    head_weights: int
    cached_per_token: int
    context: int

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Shape":
        """Count the weights that one token passes through, in GPT-2 or a model laid out like Llama or Mixtral."""
        if config["model_type"] == "gpt2":
            hidden, layers = config["n_embd"], config["n_layer"]
            return cls(12 * hidden**2 * layers, config["vocab_size"] * hidden, 2 * hidden * layers, config["n_ctx"])
        hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        query, key = heads * head_size, config.get("num_key_value_heads", heads) * head_size
        inner = config["intermediate_size"] * config.get("num_experts_per_tok", 1)
        layer = hidden * (2 * query + 2 * key + 3 * inner)
        return cls(layer * layers, config["vocab_size"] * hidden, 2 * key * layers, config["max_position_embeddings"])

    def operations(self, input_tokens: int, output_tokens: int) -> int:
        """Multiplications and additions of one request in the weight matrices; attention is not counted."""
        return 2 * (self.layer_weights * (input_tokens + output_tokens - 1) + self.head_weights * output_tokens)

    def bytes_per_step(self, width: str, position: int) -> int:
        """Bytes that decoding reads: weights less their scales, a head of at least 8 bits, and a 16-bit cache."""
        bits = WEIGHT_BITS[width]
        weights = (self.layer_weights * bits + self.head_weights * max(bits, 8)) // 8
        return weights + 2 * self.cached_per_token * position


@dataclass(frozen=True)
class Model:
    full_name: str
    folder: Path
    shape: Shape

    @classmethod
    def download(cls, name: str) -> "Model":
        """Fetch or make a model, by its short name or its Hugging Face id."""
        full_name = SHORT_NAMES.get(name, name)
        if full_name in RANDOM_MODELS:
            folder = random_model(full_name, tokenizer_folder=cls.download("135M").folder)
        else:
            wanted = ["*.safetensors", "*.json", "*.jinja", "merges.txt"]
            folder = Path(snapshot_download(full_name, allow_patterns=wanted, ignore_patterns=["*/*"]))
        return cls(full_name, folder, Shape.from_config(json.loads((folder / "config.json").read_bytes())))

    @property
    def name(self) -> str:
        return self.full_name.rpartition("/")[2]

    @property
    def source(self) -> str:
        """As Unmoor takes it."""
        return str(self.folder) if self.full_name in RANDOM_MODELS else f"hf:{self.full_name}"
